"""The response of the outputs to a step in each input, which no choice of hidden states changes.

From the last training state, and without noise, the inputs are held at their training means. In a
second run, one of them is a training standard deviation higher from row 1 on. The response is the
gap between the two runs' signals.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.data.series import Series
from gpssm_ppl.data.simulation import Simulation
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import with_inputs
from gpssm_ppl.numerics.runtime import compiled, in_float64

STEPS = 20


def _inputs(data: Sequence[Series]) -> np.ndarray:
    """(run, row, input): the level run, and one for each input that varies."""
    u = np.concatenate([series.u for series in data])
    steps = np.vstack([0 * u[:1], np.diag(u.std(0))[np.ptp(u, 0) > 0]])
    return u.mean(0) + steps[:, None] * (np.arange(STEPS + 2) > 0)[:, None]


def _gaps(signals: np.ndarray) -> np.ndarray:
    """From (..., run, row, output) signals of rows 1 on. Only feedthrough could move the first."""
    return signals[..., 1:, 1:, :] - signals[..., :1, 1:, :]


@compiled(static_argnames="noisy_v")
def _signals(model: GPSSM, runs: Batch, sites: dict, states: Array, noisy_v: bool) -> Array:
    def one(draw: tuple[dict, Array]) -> Array:
        system = model.state_space(draw[0], noisy_v=noisy_v).given(draw[0])

        def step(states: Array, rows: Batch) -> tuple[Array, Array]:
            states = system.transition.predict(with_inputs(states, rows.drive))[0]
            return states, system.emission.predict(states)[0] + system.shift(rows)

        first = jnp.tile(model.binding.scaling.x.standardise(draw[1]), (runs.y.shape[1], 1))
        return jnp.swapaxes(jax.lax.scan(step, first, runs)[1], 0, 1)

    return model.binding.scaling.y.restore(jax.lax.map(one, (sites, states)))


@in_float64
def response_draws(posterior: Posterior, data: Sequence[Series]) -> np.ndarray:
    """(draw, input, step, output) responses, in the units of the signal."""
    model, states = posterior.model, np.concatenate(posterior.states)[:, -1]
    unseen = np.full((STEPS + 2, data[0].y.shape[1]), np.nan)
    runs = [model.prepare(Series(unseen, u))[1].rows(slice(1, None)) for u in _inputs(data)]
    rows = jax.tree.map(lambda *leaves: np.stack(leaves, 1), *runs)
    sites = posterior.draw_sites(len(states), np.random.default_rng(0))
    return _gaps(np.asarray(_signals(model, rows, sites, states, posterior.redraw_f)))


def true_response(runs: Sequence[Simulation]) -> np.ndarray:
    system, inputs = runs[-1].system, _inputs([run.data for run in runs])
    states, signals = np.tile(runs[-1].states[-1], (len(inputs), 1)), []
    for row in range(STEPS + 1):
        states = system.transition(states, inputs[:, row])
        signals.append(system.observe(states))
    return _gaps(np.stack(signals, 1))
