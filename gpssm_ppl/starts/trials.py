"""Choosing among starts: short variational fits, scored by forecasts of the training data.

The bound rewards one-step prediction, and among starts the highest bound often forecasts worst. It
only screens them: on a chaotic system, a start that calls everything noise has good long forecasts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.inference import variational
from gpssm_ppl.inference.gaussian_filter import quadrature, run_filter
from gpssm_ppl.inference.starting import start_path, system_along
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import step_inputs
from gpssm_ppl.numerics.linalg import gram
from gpssm_ppl.numerics.progress import listening_as
from gpssm_ppl.numerics.runtime import compiled

HORIZON = 30
ORIGINS = 64
TRIAL_ITERATIONS, WINNER_ITERATIONS = 60, 300
SCREEN = 0.3  # nats an observed value, by which a start's bound may trail the highest


class Trial(NamedTuple):
    model: GPSSM  # which starts where the trial ended
    bound: float
    error: float


@compiled
def _errors(
    model: GPSSM, sites: dict, factors: dict, batch: Batch, origins: Array
) -> tuple[Array, Array]:
    """The summed squared errors of Gaussian forecasts at each horizon, and their number."""
    system = model.state_space(sites).given(sites, jax.tree.map(gram, factors))
    states = run_filter(quadrature, system, batch).state

    def squares(origin: Array) -> tuple[Array, Array]:
        rows = batch.rows((origin + jnp.arange(HORIZON)) % len(batch.y))
        blind = rows._replace(observed=jnp.zeros_like(rows.observed))
        before = jax.tree.map(lambda leaf: leaf[origin - 1], states)
        forecast = run_filter(quadrature, system, blind, before).output.mean
        counted = rows.observed & (jnp.cumsum(rows.first) == 0)[:, None]
        return jnp.where(counted, (rows.y - forecast) ** 2, 0.0).sum(-1), counted.sum(-1)

    total, count = jax.vmap(squares)(origins)
    return total.sum(0), count.sum(0)


@compiled
def _step_error(model: GPSSM, sites: dict, batch: Batch, path: Array) -> Array:
    transition = system_along(model, model.unconstrain(sites), batch, path).transition
    errors = transition.predict(step_inputs(path, batch))[0] - path
    return (~batch.first @ errors**2).sum()


def step_error(model: GPSSM, batch: Batch) -> float:
    """The squared error of a GP regression of the start's states on those before them."""
    assert model.start
    padded = batch.padded()
    path = start_path(model, model.start, padded)
    return float(_step_error(model, model.start.sites, padded, path))


def typical_error(squares: np.ndarray) -> float:
    """The geometric mean of the RMSE by horizon, in which a chaotic system's first steps count."""
    return float(np.exp(np.log(squares + 1e-300).mean() / 2))


def refined(model: GPSSM, batch: Batch, iterations: int) -> Trial:
    """The outcome of some variational steps from the model's start."""
    assert model.start
    padded = batch.padded()
    try:
        best = variational.optimise(model, padded, iterations, variational.TOLERANCE * batch.length)
    except FloatingPointError:
        return Trial(model, -np.inf, np.inf)
    found = best.extra
    start = model.start._replace(states=found["chain"].mean[: batch.length], sites=found["sites"])
    model = model.with_inducing(best.position.inducing).replace(start=start)
    later = np.flatnonzero(~batch.first)
    origins = later[np.linspace(len(later) // 20, len(later) - 1, ORIGINS).astype(int)]
    total, count = jax.device_get(_errors(model, found["sites"], found["factors"], padded, origins))
    error = typical_error(total[count > 0] / count[count > 0]) if count.any() else 0.0
    return Trial(model, float(found["bound"]), error if np.isfinite(error) else np.inf)


def best_start(entrants: list[GPSSM], batch: Batch) -> GPSSM:
    """The best of one model's several starts, which come in order of preference, refined."""
    trials = []
    for number, model in enumerate(entrants):
        with listening_as(f"trying start {number + 1} of {len(entrants)}"):
            trials.append(refined(model, batch, TRIAL_ITERATIONS))
    lowest = max(trial.bound for trial in trials) - SCREEN * batch.observed.sum()
    best, *rivals = (trial for trial in trials if trial.bound >= lowest)
    # Errors on the training rows flatter a fit by about 2 × parameters / rows.
    margin = 1 + min(2 * model.state_dim * model.num_inducing / batch.length, 0.5)
    for rival in rivals:
        best = rival if margin * rival.error < best.error else best
    with listening_as("refining the best start"):
        return refined(best.model, batch, WINNER_ITERATIONS).model
