"""A key that changes whenever a cell's result could: with its settings, data, code or library.

Keys are the same from one process to the next. The user's functions count by what they do, with
the constants and functions that they use; installed ones count by name.
"""

import copyreg
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gpssm_ppl import __version__
from gpssm_ppl.inference.registry import BACKENDS, Backend

PACKAGE = Path(__file__).parent.parent
NUMERICAL = (
    "data",
    "numerics",
    "models",
    "inference",
    "prediction",
    "starts",
    "fitting",
    "calibration",
    "runner",
)
INSTALLED = (PACKAGE, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)


def cell_key(*values: Any) -> str:
    """A digest of `values` and of the library."""
    return _digest((_library(), values), ())


def user_backends() -> dict[str, Backend]:
    """Those that a fresh process would not have."""
    return {name: backend for name, backend in BACKENDS.items() if not _is_shipped(name, backend)}


def _is_shipped(name: str, backend: Backend) -> bool:
    return getattr(backend.run, "__module__", None) == f"gpssm_ppl.inference.{name}"


@cache
def _library() -> str:
    """The source counts too, since a checkout changes between versions."""
    files = sorted(file for part in NUMERICAL for file in (PACKAGE / part).glob("*.py"))
    return _digest((__version__, files), ())


@cache
def _is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None:
        return module in sys.builtin_module_names
    return file.startswith(tuple(f"{folder}{os.sep}" for folder in INSTALLED))


def _digest(value: Any, parents: tuple[int, ...]) -> str:
    if id(value) in parents:
        return "cycle"
    content = value
    if not isinstance(value, bytes):
        content = "".join(_digest(part, (*parents, id(value))) for part in _parts(value)).encode()
    return hashlib.sha256(type(value).__qualname__.encode() + b":" + content).hexdigest()


def _parts(value: Any) -> Iterator[Any]:
    """What makes `value` what it is."""
    if value is None or isinstance(value, int | float | complex | str):
        yield repr(value).encode()
        if isinstance(value, str) and value in user_backends():
            yield BACKENDS[value].run
    elif isinstance(value, Path):
        yield value.read_bytes() if value.is_file() else str(value)
    elif isinstance(value, Mapping):
        yield from sorted(value.items(), key=lambda item: repr(item[0]))
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, type):
        yield value.__module__, value.__qualname__
        if not _is_installed(value.__module__):
            yield value.__bases__, {n: a for n, a in vars(value).items() if n[:2] != "__"}
            yield [vars(value).get(name) for name in ("__init__", "__post_init__", "__call__")]
    elif isinstance(value, property):
        yield value.fget
    elif callable(value) and hasattr(value, "__wrapped__"):  # such as a compiled function
        yield value.__wrapped__
    else:
        yield _reduced(value)


def _reduced(value: Any) -> Any:
    """The pieces from which Python would copy an object. Open files and locks have none."""
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        pieces = reducer(value) if reducer else value.__reduce_ex__(4)
    except TypeError:
        return None
    return [list(piece) if isinstance(piece, Iterator) else piece for piece in pieces]


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield function.__qualname__
    if _is_installed(function.__globals__.get("__name__")):
        yield function.__module__, getattr(function, "__wrapped__", None)
        if not hasattr(function, "__wrapped__"):
            yield [cell.cell_contents for cell in function.__closure__ or ()]
        return
    names = set(_names(function.__code__))
    used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    yield function.__code__, function.__defaults__, function.__kwdefaults__, used
    yield [cell.cell_contents for cell in function.__closure__ or ()]
    for _, module in sorted(used.items()):
        if isinstance(module, ModuleType) and not _is_installed(module.__name__):
            yield {name: vars(module)[name] for name in names & vars(module).keys()}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
