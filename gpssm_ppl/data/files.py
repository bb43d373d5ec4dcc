"""Writing files whole or not at all, and never over another by accident."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import pandas as pd

FilePath = str | os.PathLike[str]
FORMULA_STARTS = ("=", "+", "-", "@")
# Its input ends when the process that started it does, however that comes about.
JANITOR = "import sys; sys.stdin.read(); import shutil; shutil.rmtree(sys.argv[1], True)"


def check_writable(path: FilePath, overwrite: bool = False) -> Path:
    """Raise now the error that writing `path` would raise later. Return it, with links followed."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"{path} is not a regular file. Choose another name.")
    if target.exists() and not overwrite:
        raise FileExistsError(
            f"{path} already exists. Choose another name, or replace it with overwrite=True."
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    if not all(os.access(part, os.W_OK) for part in (target.parent, target) if part.exists()):
        raise PermissionError(f"Cannot write {path}: it or its folder is read-only.")
    return target


@contextmanager
def partial_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty folder in `parent` that goes afterwards, even if this process is killed."""
    folder = parent / f".partial-{uuid4().hex}"
    command = [sys.executable, "-I", "-S", "-c", JANITOR, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as janitor:
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            janitor.kill()


@contextmanager
def atomic_path(path: FilePath, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, which becomes `path` only if the block succeeds."""
    target = check_writable(path, overwrite)
    with partial_folder(target.parent) as folder:
        yield (temporary := folder / f"new{target.suffix}")
        # The file may have appeared while the block ran.
        check_writable(path, overwrite)
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)


def write_table(frame: pd.DataFrame, path: FilePath, overwrite: bool = False) -> None:
    """Write `frame` as CSV, with its index first unless that only numbers the rows.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    if frame.index.name is not None or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    table = frame.apply(lambda column: column.map(_as_text) if column.dtype.kind == "O" else column)
    table = table.rename(columns=_as_text).rename_axis(columns=_as_text)
    with atomic_path(path, overwrite) as temporary:
        table.to_csv(temporary, index=False)


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
