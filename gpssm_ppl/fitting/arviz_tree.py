"""A fit as the tree that ArviZ reads."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from arviz_base import from_dict
from jax import Array

from gpssm_ppl.data.series import Series
from gpssm_ppl.fitting.summaries import labels
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Gaussian, log_normal
from gpssm_ppl.numerics.linalg import cholesky, matvec
from gpssm_ppl.numerics.runtime import compiled

DIMS = {
    "x": ["time", "state"],
    "y": ["time", "output"],
    "u": ["time", "input"],
    "v": ["state", "inducing"],
    "emission_v": ["output", "inducing"],
}


@compiled(static_argnames="noisy_v")
def _outputs(
    model: GPSSM, batch: Batch, sites: dict, paths: Array, keys: Array, noisy_v: bool
) -> tuple[Array, Array]:
    """Under each draw: new outputs, and the log density of each value given the rest of its row."""

    def one(draw: tuple[dict, Array, Array]) -> tuple[Array, Array]:
        values, path, key = draw
        system = model.state_space(values, noisy_v=noisy_v).given(values)
        mean, cov = system.emission.output(model.binding.scaling.x.standardise(path))
        signal, likelihood = mean + system.shift(batch), system.likelihood
        if likelihood:
            densities = likelihood.log_prob(signal, batch.y, batch.observed)
            return likelihood.sample(key, signal), densities
        row = jax.vmap(lambda seen: log_normal(batch.y, Gaussian(signal, cov), seen), out_axes=-1)
        without = batch.observed & ~jnp.eye(signal.shape[1], dtype=bool)[:, None]
        densities = row(batch.observed[None]) - row(without) - jnp.log(model.output_units.scale)
        drawn = signal + matvec(cholesky(cov), jax.random.normal(key, signal.shape))
        return model.output_units.restore(drawn), densities

    return jax.lax.map(one, (sites, paths, keys))


def output_draws(posterior: Posterior, data: Sequence[Series]) -> tuple[dict, Any, Any]:
    """For each draw of the states: the sites, new outputs, and log p(y | x, sites) by value."""
    paths, model = np.concatenate(posterior.states), posterior.model
    sites, batch = (
        posterior.draw_sites(len(paths), np.random.default_rng(0)),
        model.prepare(data)[1],
    )
    keys = jax.random.split(jax.random.key(0), len(paths))
    drawn, densities = jax.device_get(
        _outputs(model, batch, sites, paths, keys, posterior.redraw_f)
    )
    return sites, drawn, np.where(batch.observed, densities, 0.0)


def arviz_tree(backend: str, posterior: Posterior, data: Sequence[Series]) -> xr.DataTree:
    """A point estimate is repeated for each draw of the states, and has one chain."""
    shape, y = posterior.states.shape[:2], np.concatenate([series.y for series in data])
    sites, drawn, densities = jax.tree.map(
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
