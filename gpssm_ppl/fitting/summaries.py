"""Labelled views of a posterior: tables, and the tree that ArviZ reads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from gpssm_ppl.data.series import Series
from gpssm_ppl.inference.posterior import SYSTEMS, Posterior
from gpssm_ppl.numerics.kernels import KERNELS
from gpssm_ppl.prediction.functions import predict_all

if TYPE_CHECKING:
    import xarray as xr

DIMS = {
    "x": ["time", "state"],
    "y": ["time", "output"],
    "u": ["time", "input"],
    "v": ["state", "inducing"],
    "lengthscale": ["state", "argument"],
    "signal_sd": ["state"],
    "process_noise": ["state"],
    "observation_noise": ["output"],
    "observation_correlation": ["output", "other_output"],
    "emission_matrix": ["output", "state"],
    "emission_offset": ["output"],
    "emission_v": ["output", "inducing"],
    "emission_lengthscale": ["output", "state"],
    "emission_signal_sd": ["output"],
}


def labels(posterior: Posterior, data: Sequence[Series]) -> dict[str, list[str]]:
    """The names along each dimension."""
    model, like = posterior.model, data[0]
    states = [f"x{index}" for index in range(model.state_dim)]
    lags = [""] + [f"[-{lag}]" for lag in range(1, model.input_lags + 1)]
    return {
        "state": states,
        "output": list(like.output_names),
        "other_output": list(like.output_names),
        "input": list(like.input_names),
        "argument": states + [name + lag for lag in lags for name in like.input_names],
    }


def _visited(posterior: Posterior, data: Sequence[Series], most: int = 256) -> np.ndarray:
    """Standardised arguments of f along one draw of the training states."""
    batch = posterior.model.prepare(data)[1]
    states = posterior.model.binding.scaling.x.standardise(posterior.states[0, 0])
    points = np.hstack([np.roll(states, 1, 0), batch.drive])[~batch.first]
    return points[np.linspace(0, len(points) - 1, min(most, len(points))).astype(int)]


def noise_table(posterior: Posterior, data: Sequence[Series]) -> pd.DataFrame:
    """`sparse_residual` is the root mean of B along the training states. It adds to Q."""
    names, rows = labels(posterior, data), {}
    systems = posterior.systems(SYSTEMS, np.random.default_rng(0))
    residual = predict_all(systems.transition, _visited(posterior, data))[1].mean(1)
    columns = {
        "process_noise": posterior.sites["process_noise"],
        "sparse_residual": np.sqrt(residual) * posterior.model.binding.scaling.x.scale,
        "observation_noise": posterior.sites["observation_noise"],
    }
    for site, values in columns.items():
        along = names["output" if site == "observation_noise" else "state"]
        for name, draws in zip(along, values.reshape(-1, len(along)).T, strict=True):
            ends = np.quantile(draws, [0.05, 0.95]) if posterior.size > 1 else [np.nan] * 2
            rows[f"{site}[{name}]"] = [np.median(draws), *ends]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["sd", "5%", "95%"])
    return table.dropna(axis=1)


def dependency_table(posterior: Posterior, data: Sequence[Series]) -> pd.DataFrame:
    """Sds of next state for one sd of each argument, by the mean's matrix and by the GP.

    A GP of amplitude s and lengthscale l varies by s √(2 - 2 k(sd / l)) over that distance.
    """
    names, size = labels(posterior, data), posterior.model.state_dim
    transition = jax.device_get(posterior.marginal_systems(20).transition)
    spread = _visited(posterior, data).std(0)
    correlation = np.asarray(
        KERNELS[posterior.model.kernel]((spread / transition.gp.lengthscale) ** 2)
    )
    parts = {
        "linear": np.abs(transition.matrix[0]) * spread,
        "nonlinear": np.median(
            transition.gp.amplitude[..., None] * np.sqrt(2 - 2 * correlation), 0
        ),
    }
    frames = {
        kind: pd.DataFrame(
            values / (spread[:size, None] + 1e-300), names["state"], names["argument"]
        )
        for kind, values in parts.items()
    }
    return pd.concat(frames, names=["part", "next state"])


def arviz_tree(backend: str, posterior: Posterior, data: Sequence[Series]) -> "xr.DataTree":
    """A point estimate is repeated for each draw of the states, and has one chain."""
    from arviz_base import from_dict  # slow to import

    shape = posterior.states.shape[:2]
    sites = posterior.draw_sites(shape[0] * shape[1], np.random.default_rng(0))
    draws = {name: values.reshape(*shape, *values.shape[1:]) for name, values in sites.items()}
    groups: dict[str, Any] = {
        "posterior": draws | {"x": posterior.states},
        "observed_data": {"y": np.concatenate([series.y for series in data])},
    }
    if data[0].input_names:
        groups["constant_data"] = {"u": np.concatenate([series.u for series in data])}
    if posterior.sample_stats:
        groups["sample_stats"] = posterior.sample_stats
    coords: dict[str, Any] = labels(posterior, data)
    if len(data) == 1:
        coords["time"] = data[0].index.to_numpy()
    tree = from_dict(groups, dims=DIMS, coords=coords)
    tree["posterior"].attrs |= {"backend": backend, "converged": int(posterior.converged)}
    return tree
