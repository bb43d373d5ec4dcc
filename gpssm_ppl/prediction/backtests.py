"""Plain simulations from many origins at once, by which starts are ranked and intervals checked."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.state_space import Gaussian, StateSpace, with_inputs
from gpssm_ppl.numerics.linalg import cholesky, diagonal, matvec
from gpssm_ppl.numerics.runtime import compiled
from gpssm_ppl.prediction.filtering import square_root
from gpssm_ppl.prediction.sampling import draw_outputs

ORIGINS = 48  # that one call simulates from; fewer are padded, so that it is compiled once
DRAWS = 120


@compiled
def _step(systems: StateSpace, states: Array, rows: Batch, noise: Array) -> tuple[Array, Array]:
    def one(system: StateSpace, states: Array, noise: Array) -> tuple[Array, Array]:
        for_state, for_output = jnp.split(noise, [system.state_dim], -1)
        mean, variance = system.transition.predict(with_inputs(states, rows.drive))
        states = mean + jnp.sqrt(variance + diagonal(system.transition.noise_cov)) * for_state
        mean, cov = system.emission.output(states)
        return states, mean + system.shift(rows) + matvec(cholesky(cov), for_output)

    return jax.vmap(one)(systems, states, noise)


def simulate_from(
    systems: StateSpace,
    states: Gaussian,
    batch: Batch,
    origins: np.ndarray,
    horizon: int,
    rng: np.random.Generator,
    draws: int,
) -> tuple[np.ndarray, np.ndarray]:
    """(draw, origin, step, output) forecasts, and what followed, in the units of the batch.

    `states` are those before each origin, as (system, origin). An outcome is NaN where it is
    missing, or past the end of its sequence.
    """
    count, size, outputs = len(states.mean), systems.state_dim, batch.y.shape[1]
    repeats = -(-draws // count)
    lanes = np.tile(np.arange(ORIGINS) % len(origins), repeats)
    shocks = rng.standard_normal((count, repeats, ORIGINS, size))
    mean, root = (part[:, lanes[:ORIGINS]] for part in (states.mean, square_root(states.cov)))
    x = (mean[:, None] + np.einsum("soij,sroj->sroi", root, shocks)).reshape(count, -1, size)
    times, signals = origins[:, None] + np.arange(horizon), []
    rows = batch.rows(np.minimum(times, len(batch.y) - 1))
    for step in range(horizon):
        noise = rng.standard_normal((count, len(lanes), size + outputs))
        x, y = _step(systems, x, rows.rows((lanes, step)), noise)
        signals.append(y)
    samples = draw_outputs(systems.likelihood, np.stack(signals, 2), rng)
    samples = samples.reshape(-1, ORIGINS, horizon, outputs)[:, : len(origins)]
    same = (times < len(batch.y)) & (np.cumsum(rows.first, 1) == 0)
    return samples, np.where(rows.observed & same[..., None], rows.y, np.nan)


def crps(samples: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of draws along the first axis."""
    levels = ((np.arange(len(samples)) + 0.5) / len(samples)).reshape(-1, *[1] * y.ndim)
    errors = np.sort(samples, 0) - y
    return 2 * (errors * ((errors > 0) - levels)).mean(0)
