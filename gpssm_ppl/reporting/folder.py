"""The files of a report, written together or not at all. Nothing here imports JAX."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpssm_ppl.data.files import FilePath, check_writable, partial_folder

PAGE = "report.html"
TABLES = {
    "scores.csv": "table",
    "by_horizon.csv": "by_horizon",
    "by_output.csv": "by_output",
    "levels.csv": "levels",
    "distances.csv": "distances",
}


def fit_files(labels: Iterable[str]) -> dict[str, str]:
    """A plain file name for each label's fit, distinct even where letter case is ignored."""
    files: dict[str, str] = {}
    for label in labels:
        stem = re.sub(r"[^\w-]+", "_", label.lower()).strip("_-")[:50] or "fit"
        while f"{stem}.nc" in files.values():
            stem += "_"
        files[label] = f"{stem}.nc"
    return files


def comparison_files(labels: Iterable[str]) -> list[str]:
    """Every file that the report on methods with these labels may hold."""
    return [*fit_files(labels).values(), *TABLES, PAGE]


def check_files(folder: FilePath, files: list[str], overwrite: bool) -> list[Path]:
    """Raise now what writing `files` in `folder` would raise later. Return their paths."""
    target = Path(folder).expanduser().resolve()
    paths = [target / name for name in files]
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give the name of a folder.")
    if target.exists():
        for path in reversed(paths):
            check_writable(path, overwrite)
    else:
        check_writable(next(path for path in (target, *target.parents) if path.parent.exists()))
    return paths


@contextmanager
def staged(folder: FilePath, files: list[str], overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder whose contents replace `files` in `folder` if the block succeeds."""
    target = check_files(folder, files, overwrite)[0].parent
    nearest = next(path for path in (target, *target.parents) if path.exists())
    with partial_folder(nearest) as temporary:
        yield temporary
        paths = check_files(folder, files, overwrite)  # files may have appeared since
        target.mkdir(parents=True, exist_ok=True)
        for path in paths:
            if (written := temporary / path.name).exists():
                written.replace(path)
            else:
                path.unlink(missing_ok=True)  # an earlier report's, which would pass for this one's
