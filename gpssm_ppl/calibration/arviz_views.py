"""Held-out forecasts in ArviZ's terms. ArviZ takes seconds to import, so this loads late."""

import warnings
from dataclasses import dataclass

import numpy as np
import xarray as xr
from arviz_base import from_dict
from arviz_stats import compare
from arviz_stats.utils import ELPDData

from gpssm_ppl.calibration.scores import Scores
from gpssm_ppl.fitting.result import Fit

LOWEST_LOG_RATIO = -30.0  # keeps a mixture's density, which ArviZ divides by, above zero


@dataclass(kw_only=True)
class _HeldOut(ELPDData):
    """ArviZ reads precomputed pointwise scores only from a subclass that declares its kind."""

    kind: str = "loo"


def stacking_weights(scores: dict[str, Scores]) -> dict[str, float]:
    """The mixture of the methods' forecasts that has the best held-out log score."""
    if len(scores) < 2:
        return dict.fromkeys(scores, 1.0)
    densities = np.array([-s.nll[~np.isnan(s.y)] for s in scores.values()])
    # Taking each value's best score away changes no weight, and nothing underflows.
    densities = np.maximum(densities - densities.max(0), LOWEST_LOG_RATIO)
    unused: dict = {
        "se": 1.0,
        "p": 0.0,
        "n_samples": 1,
        "warning": False,
        "good_k": 0.7,
        "scale": "log",
    }
    held_out = {
        label: _HeldOut(elpd=row.sum(), elpd_i=xr.DataArray(row), n_data_points=len(row), **unused)
        for label, row in zip(scores, densities, strict=True)
    }
    # ArviZ 0.8 sorts its table in a way that pandas has deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return compare(held_out, method="stacking")["weight"].astype(float).to_dict()


def forecast_tree(fit: Fit, scores: Scores) -> xr.DataTree:
    """The fit's posterior, with one-step forecasts of the held-out values as its predictions.

    Only one-step errors are independent, as ArviZ's bands assume. Missing values are left out,
    because ArviZ would give each a PIT of 0.
    """
    origin, output = np.nonzero(~np.isnan(scores.y[:, 0]))
    groups = {
        "posterior_predictive": {"y": scores.first_step_draws[origin, :, output].T[None]},
        "observed_data": {"y": scores.y[origin, 0, output]},
    }
    held_out, tree = from_dict(groups, dims={"y": ["value"]}), fit.to_arviz()
    names = np.array(fit.data[0].output_names)[output]
    for group in groups:
        dataset = held_out[group].to_dataset()
        tree[group] = dataset.assign_coords(origin=("value", origin), output=("value", names))
    return tree
