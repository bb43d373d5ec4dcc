"""A fit as the tree that ArviZ reads."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from arviz_base import from_dict

from gpssm_ppl.data.series import Series
from gpssm_ppl.fitting.summaries import labels
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.prediction.outputs import output_draws

DIMS = {
    "x": ["time", "state"],
    "y": ["time", "output"],
    "u": ["time", "input"],
    "v": ["state", "inducing"],
    "emission_v": ["output", "inducing"],
}


def arviz_tree(backend: str, posterior: Posterior, data: Sequence[Series]) -> xr.DataTree:
    """A point estimate is repeated for each draw of the states, and has one chain."""
    shape, y = posterior.states.shape[:2], np.concatenate([series.y for series in data])
    sites, (_, drawn, densities) = jax.tree.map(
        lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), output_draws(posterior, data)
    )
    groups: dict[str, Any] = {
        "posterior": sites | {"x": posterior.states},
        "posterior_predictive": {"y": drawn},
        "log_likelihood": {"y": densities},
        "observed_data": {"y": y},
    }
    if data[0].input_names:
        groups["constant_data"] = {"u": np.concatenate([series.u for series in data])}
    if posterior.sample_stats:
        groups["sample_stats"] = posterior.sample_stats
    coords: dict[str, Any] = labels(posterior, data)
    if len(data) == 1:
        coords["time"] = data[0].index.to_numpy()
    dims = DIMS | {name: list(site.dims) for name, site in posterior.model.sites().items()}
    tree = from_dict(groups, dims=dims, coords=coords)
    rows = {
        "row_sequence": ("time", np.repeat(coords["sequence"], list(map(len, data)))),
        "row_time": ("time", np.concatenate([series.index.to_numpy() for series in data])),
    }
    for group in groups.keys() - {"sample_stats"} if len(data) > 1 else ():
        tree[group] = tree[group].to_dataset().assign_coords(rows)
    if np.isnan(y).any():
        # ArviZ cannot weigh a value that is missing, so this group holds the others in one list.
        time, output = (xr.DataArray(index, dims="value") for index in np.nonzero(~np.isnan(y)))
        tree["log_likelihood"] = tree["log_likelihood"].to_dataset().isel(time=time, output=output)
    tree["posterior"].attrs |= {"backend": backend, "converged": int(posterior.converged)}
    return tree
