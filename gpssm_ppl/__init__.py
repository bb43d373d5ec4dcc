"""Gaussian-process state-space models in NumPyro, with inference backends swapped by name.

Names load on first use, so that importing the package does not import JAX.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "Series": "data.series",
    "read_csv": "data.tables",
    "from_frame": "data.tables",
    "System": "data.simulation",
    "Simulation": "data.simulation",
    "simulate": "data.systems",
    "sunspots": "data.examples",
    "hare_lynx": "data.examples",
    "GPSSM": "models.gpssm",
    "enable_compilation_cache": "numerics.compilation_cache",
    "Posterior": "inference.posterior",
    "backends": "inference.registry",
    "register_backend": "inference.registry",
    "GaussianMarkovGuide": "fitting.guide",
    "ClosedFormELBO": "fitting.guide",
    "Forecast": "prediction.forecast",
    "CalibrationWarning": "prediction.recalibration",
    "ExtrapolationWarning": "prediction.extrapolation",
    "bind": "fitting.bind",
    "fit": "fitting.run",
    "Fit": "fitting.result",
    "load": "fitting.saving",
    "ConvergenceWarning": "fitting.run",
    "choose_state_dim": "fitting.state_count",
    "compare": "calibration.compare",
    "Comparison": "calibration.comparison",
    "calibration_levels": "calibration.levels",
    "distance_from_reference": "calibration.levels",
    "run_cells": "runner.cells",
    "run_study": "runner.study",
    "sbc": "runner.sbc",
}
__all__ = ["plots", "systems", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "systems":
        return import_module(f"{__name__}.data.systems")
    if name == "plots":
        return import_module(f"{__name__}.reporting.plots")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
