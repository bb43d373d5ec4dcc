"""Where a command's report goes. A folder is taken only when there is a report to put in it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from gpssm_ppl.cli.flags import flag
from gpssm_ppl.cli.terminal import say
from gpssm_ppl.reporting.folder import check_files

OUT = Path("out")
Folder = Annotated[
    Path | None,
    flag("Where the report goes. By default the first free of out, out-2, ...", "FOLDER"),
]


def check_folder(out: Path | None, files: list[str], overwrite: bool) -> None:
    """Raise before the work what `deliver` would raise after it."""
    if out or overwrite:
        check_files(out or OUT, files, overwrite)
    else:  # another run may fill this one at any moment, which is no fault
        check_files(next(name for name in _numbered(OUT) if not name.exists()), files, True)


def deliver(result: Any, out: Path | None, overwrite: bool) -> None:
    """Print `result` and save its report, whatever other runs have saved meanwhile."""
    print(result, flush=True)
    if out or overwrite:
        try:
            print(f"Report: {result.save_report(out or OUT, overwrite)}")
            return
        except FileExistsError:
            say(f"Warning: {out or OUT} was filled during the run, so the report goes beside it.")
    folder = next(filter(_taken, _numbered(out.expanduser().resolve() if out else OUT)))
    try:
        print(f"Report: {result.save_report(folder)}")
    finally:
        with suppress(OSError):
            folder.rmdir()  # only if it is still empty


def _numbered(first: Path) -> Iterator[Path]:
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in count(2))


def _taken(folder: Path) -> bool:
    """Whether this process made it. Of several that try at once, exactly one does."""
    with suppress(FileExistsError):
        folder.mkdir()
        return True
    return False
