"""What each draw of a posterior says about the training outputs themselves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.data.series import Series
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Gaussian, log_normal
from gpssm_ppl.numerics.linalg import cholesky, matvec
from gpssm_ppl.numerics.runtime import compiled, in_float64
from gpssm_ppl.prediction.sampling import draw_outputs


class OutputDraws(NamedTuple):
    """(draw, time, output) arrays in the data's units, one for each draw of the states."""

    signal: Any  # before the likelihood's noise
    replicated: Any  # new outputs
    log_likelihood: Any  # of each value given the rest of its row; zero where it is missing


@compiled(static_argnames="noisy_v")
def _draws(
    model: GPSSM, batch: Batch, sites: dict, paths: Array, keys: Array, noisy_v: bool
) -> tuple[OutputDraws, Any]:
    """Any other likelihood than the Gaussian comes back too, with its signals for outputs."""
    scaling = model.binding.scaling

    def one(draw: tuple[dict, Array, Array]) -> tuple[OutputDraws, Any]:
        values, path, key = draw
        system = model.state_space(values, noisy_v=noisy_v).given(values)
        mean, variance = system.emission.predict(scaling.x.standardise(path))
        mean += system.shift(batch)
        if likelihood := system.likelihood:
            densities = likelihood.log_prob(mean, batch.y, batch.observed)
            return OutputDraws(scaling.y.restore(mean), mean, densities), likelihood
        residual, noise = jax.random.normal(key, (2, *mean.shape))
        signal = mean + jnp.sqrt(variance) * residual
        replicated = signal + matvec(cholesky(system.emission.noise_cov), noise)
        row = Gaussian(mean, system.emission.output(scaling.x.standardise(path)).cov)
        others = batch.observed & ~jnp.eye(mean.shape[1], dtype=bool)[:, None]
        densities = log_normal(batch.y, row, batch.observed) - log_normal(batch.y, row, others)
        densities = (densities.T - jnp.log(scaling.y.scale)) * batch.observed
        return OutputDraws(
            scaling.y.restore(signal), scaling.y.restore(replicated), densities
        ), None

    return jax.lax.map(one, (sites, paths, keys))


@in_float64
def output_draws(posterior: Posterior, data: Sequence[Series]) -> tuple[dict, OutputDraws]:
    """Each path goes through its own draw of the sites, which come first in the result."""
    paths, batch = np.concatenate(posterior.states), posterior.model.prepare(data)[1]
    sites = posterior.draw_sites(len(paths), rng := np.random.default_rng(0))
    keys = jax.random.split(jax.random.key(0), len(paths))
    found, likelihoods = jax.device_get(
        _draws(posterior.model, batch, sites, paths, keys, posterior.redraw_f)
    )
    return sites, found._replace(replicated=draw_outputs(likelihoods, found.replicated, rng))
