"""A particle filter whose particles are a forecast's trajectories, Gaussians and all.

Each step moves them as a forecast would, weights each by its Gaussian's density of the row, updates
that Gaussian by the row, resamples, and draws a new value from it (a mixture Kalman filter: Chen
and Liu 2000). On a linear model it is the Kalman filter, and no small noise makes it degenerate.
"""

import jax
import jax.numpy as jnp
from jax import Array

from gpssm_ppl.inference.gaussian_filter import update
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.state_space import StateSpace
from gpssm_ppl.numerics.linalg import cholesky, matvec
from gpssm_ppl.prediction.trajectories import Paths, advance_samples


def assimilate(
    system: StateSpace, paths: Paths, row: Batch, noise: Array, redraw: Array, uniform: Array
) -> tuple[Paths, Array]:
    """The paths after one more row, and the estimate of that row's log-likelihood."""
    for_state, for_output = jnp.split(noise, [3 * system.state_dim], -1)
    moved = advance_samples(system.transition, paths, row.drive, for_state)[0]
    (_, output), state, cross_cov = advance_samples(
        system.emission, moved, jnp.zeros(0), for_output
    )
    state, log_weights = update(system, state, output, cross_cov, system.read(row))
    count, total = len(log_weights), jax.nn.logsumexp(log_weights)
    shares = jnp.cumsum(jnp.exp(log_weights - total))
    chosen = jnp.searchsorted(shares[:-1], (jnp.arange(count) + uniform) / count, method="scan")
    state = jax.tree.map(lambda leaf: leaf[chosen], state)
    return Paths(state.mean + matvec(cholesky(state.cov), redraw), state), total - jnp.log(count)
