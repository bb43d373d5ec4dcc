"""What a cell uses as it runs: the files that it opens, the folders that it lists, its modules.

Python reports every `open` to an audit hook, and lists every module in `sys.modules`, so nothing
has to be inferred from the cell's code.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from inspect import getattr_static
from pathlib import Path
from threading import local
from typing import Any

from gpssm_ppl.numerics.compilation_cache import compilation_folder
from gpssm_ppl.runner.keys import is_installed

ABSENT = "absent"
SYSTEM = ("/proc/", "/sys/", "/dev/")
# These open source files and list the import path, which is no use of the cell's own.
MACHINERY = ("importlib", "_frozen_importlib", "zipimport", "pkgutil", "tokenize", "linecache")


@dataclass
class Used:
    read: dict[str, str] = field(default_factory=dict)  # each path's fingerprint
    written: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)  # installed ones, by the name that is imported


_watchers: dict[int, Used] = {}
_imported: dict[int, tuple[Any, str]] = {}  # by the id of a module's spec, which a reload replaces
_thread = local()


def fingerprint(path: str) -> str:
    """A digest of a file's contents, or of the names in a folder."""
    with suppress(OSError, ValueError):
        if (target := Path(path)).is_dir():
            return hashlib.sha256(ascii(sorted(target.iterdir())).encode()).hexdigest()
        if target.is_file():
            status = target.stat()
            # A file that changed just now may change again within one tick of its clock.
            settled = time.time() - status.st_ctime > 2
            digest = _contents if settled else _contents.__wrapped__
            return digest(target.absolute(), status.st_ctime_ns, status.st_mtime_ns, status.st_size)
    return ABSENT


@lru_cache(10_000)
def _contents(path: Path, *status: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def watching() -> Iterator[Used]:
    """Yield a record, complete when the block ends, of what all threads used inside it."""
    _add_hook()
    used = Used()
    _watchers[id(used)] = used
    try:
        yield used
    finally:
        del _watchers[id(used)]
        # A file that was open for writing, and is as it was, has only been read.
        used.written = {path for path in used.written if used.read.get(path) != fingerprint(path)}
        _note_modules(used)


@cache
def _add_hook() -> None:
    sys.addaudithook(_note_event)  # it cannot be removed, so it is added only when needed


def _note_event(event: str, arguments: tuple) -> None:
    if not _watchers or event not in ("open", "os.listdir", "os.scandir"):
        return
    caller = sys._getframe().f_back
    if isinstance(arguments[0], int) or getattr(_thread, "busy", False):
        return
    if caller and caller.f_globals.get("__name__", "").startswith(MACHINERY):
        return
    path = str(Path(os.fsdecode(arguments[0] or ".")))
    if is_installed(path) or path.startswith(SYSTEM) or _is_compiled_code(Path(path)):
        return
    _thread.busy = True  # a fingerprint opens the file too
    try:
        for used in list(_watchers.values()):
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                used.written.add(path)
            if path not in used.read and not (event == "open" and arguments[2] & os.O_WRONLY):
                used.read[path] = fingerprint(path)
    finally:
        _thread.busy = False


def _is_compiled_code(path: Path) -> bool:
    return bool(folder := compilation_folder()) and path.is_relative_to(folder)


def _note_modules(used: Used) -> None:
    """All that are loaded, since a module that an earlier cell imported is not opened again."""
    for name, module in list(sys.modules.items()):
        spec = getattr_static(module, "__spec__", None)  # a lazy module stays unloaded
        if not getattr(spec, "has_location", False) or module is sys.modules["__main__"]:
            continue
        if is_installed(spec.origin):
            used.packages.add(name.partition(".")[0])
            continue
        # The file may be edited while the module, as it was, stays in use.
        if id(spec) not in _imported:
            _imported[id(spec)] = spec, fingerprint(spec.origin)
        used.read[spec.origin] = _imported[id(spec)][1]
