"""The table of backends."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from gpssm_ppl.inference import frigola, gpil, marginal, nuts, pgas, variational
from gpssm_ppl.inference.driver import as_function
from gpssm_ppl.inference.posterior import Posterior


class Backend(NamedTuple):
    """`run(model, data, key, **options)` takes a bound model and a list of Series."""

    run: Callable[..., Posterior]
    pools: bool = False  # whether it runs from every start unless told otherwise
    # Those that differ when it runs from several starts, or goes on from an earlier fit.
    defaults: Callable[[bool, bool], dict[str, Any]] = lambda pooled, resumed: {}
    at_least: Mapping[str, int] = {}  # for options where being positive is not enough

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.run) or "").partition("\n")[0]

    @property
    def options(self) -> dict[str, Any]:
        """Each option's default."""
        parameters = list(inspect.signature(self.run).parameters.values())[3:]
        return {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}

    def check_options(self, name: str, options: Mapping[str, Any]) -> None:
        """Refuse unknown options, and values of another kind than their defaults."""
        parameters = inspect.signature(self.run).parameters.values()
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for option, value in options.items():
            if option not in self.options and not takes_any:
                known = ", ".join(self.options) or "none"
                raise ValueError(f"{name} has no option {option!r}. Its options: {known}.")
            default = self.options.get(option)
            if type(default) not in (int, float) or not default > 0:  # type: ignore[operator]
                continue
            kind, noun = (Integral, "whole number") if type(default) is int else (Real, "number")
            if isinstance(value, bool) or not isinstance(value, kind) or not float(value) > 0:
                raise ValueError(f"{name}'s {option} must be a positive {noun}, not {value!r}.")
            if value < (least := self.at_least.get(option, 0)):
                raise ValueError(f"{name}'s {option} must be at least {least}, not {value!r}.")


BACKENDS = {
    "marginal": Backend(as_function(marginal), pools=True, defaults=marginal.defaults),
    "variational": Backend(as_function(variational), pools=True, defaults=variational.defaults),
    "frigola": Backend(as_function(frigola), pools=True, at_least={"particles": 2}),
    "gpil": Backend(as_function(gpil), pools=True),
    "pgas": Backend(as_function(pgas), at_least={"particles": 2}),
    "nuts": Backend(as_function(nuts), at_least={"draws": 8}),
}
DEFAULT = "marginal"
BASELINE_NAMES = ("constant", "linear", "gp-narx")


def register_backend(name: str, run: Callable[..., Posterior], *, replace: bool = False) -> None:
    """Make `run(model, data, key, **options) -> Posterior` available by name."""
    if not isinstance(name, str) or not name or not callable(run):
        raise ValueError("register_backend takes a name and then a function.")
    if name in BASELINE_NAMES:
        raise ValueError(f"{name!r} is the name of a baseline.")
    if name in BACKENDS and not replace:
        raise ValueError(f"There is already a backend {name!r}. Pass replace=True to replace it.")
    BACKENDS[name] = Backend(run)


def backends() -> dict[str, str]:
    """Each backend's name and a line on what it is."""
    return {name: backend.summary for name, backend in BACKENDS.items()}
