"""The names of the methods in a comparison. The command line reads them without importing JAX."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

DEFAULT_BACKENDS = ("marginal", "variational", "frigola", "gpil", "pgas")
BASELINES = ("constant", "linear", "gp-narx")
BUILT_IN = (*DEFAULT_BACKENDS, "nuts", *BASELINES)
POOLED = "pooled"  # the default fit: the first backend, from every start
DEFAULT_ROWS = (POOLED, *DEFAULT_BACKENDS)
REFERENCE = "pgas"

Backends = str | Iterable[str] | Mapping[str, str | tuple[str, Mapping[str, Any]]]


class Method(NamedTuple):
    """A backend with its options, and the way to forecast from its fit."""

    backend: str
    options: dict[str, Any]
    forecast: str


def labelled_methods(backends: Backends, baselines: bool) -> dict[str, Method]:
    """Each row of the table, by its label."""
    if not isinstance(backends, Mapping):
        single = isinstance(backends, str) or not isinstance(backends, Iterable)
        names: list[Any] = [backends] if single else list(backends)
        if not all(isinstance(name, str) for name in names):
            raise ValueError("backends must be a list of names, or {label: (name, options)}.")
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"The backend {twice[0]!r} is named twice.")
        backends = {name: name for name in names}
    methods = {label: _method(label, entry) for label, entry in backends.items()}
    for name in BASELINES if baselines else ():
        if methods.setdefault(name, _method(name, name)).backend != name:
            raise ValueError(f"The label {name!r} belongs to a baseline. Choose another.")
    if not methods:
        raise ValueError("There is nothing to compare: name at least one backend.")
    return methods


def _method(label: object, entry: object) -> Method:
    if not isinstance(label, str) or not label.strip():
        raise ValueError(f"A backend's label must be some text, not {label!r}.")
    match (entry, {}) if isinstance(entry, str) else entry:
        case (str() as name, Mapping() as options):
            # Other rows run from the lead start alone, so that they differ only in their method.
            rest: dict[str, Any] = (
                {} if name in BASELINES else {"starts": None if name == POOLED else 1}
            ) | dict(options)
            name = DEFAULT_BACKENDS[0] if name == POOLED else name
            return Method(name, rest, rest.pop("method", "sample"))
    raise ValueError(f"backends[{label!r}] must be a name or (name, options), not {entry!r}.")
