"""The posterior over f and g at given points."""

import jax
import numpy as np
from jax import Array

from gpssm_ppl.data.limits import check_count, check_memory
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.models.sites import input_units
from gpssm_ppl.models.state_space import Conditional
from gpssm_ppl.numerics.runtime import compiled

POINTS = 64  # evaluated by one call, so that one compilation serves any number


@compiled
def _predict(parts: Conditional, points: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda part: part.predict(points))(parts)


def predict_all(parts: Conditional, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each system's mean and variance at standardised points, as (system, point, output)."""
    padded = np.pad(points, [(0, -len(points) % POINTS), (0, 0)])
    pieces = [_predict(parts, chunk) for chunk in padded.reshape(-1, POINTS, points.shape[1])]
    mean, variance = (
        np.concatenate(side, 1)[:, : len(points)] for side in zip(*pieces, strict=True)
    )
    return mean, variance


def function_draws(
    posterior: Posterior, part: str, x: np.ndarray, u: np.ndarray | None, draws: int, seed: int
) -> np.ndarray:
    """(draw, point, output) draws of the "transition" or the "emission", in the data's units.

    As in the sparse model, the residual of variance B is independent from point to point.
    """
    scaling = posterior.model.binding.scaling
    entries = check_count("draws", draws) * x.size
    check_memory(f"{draws:,} draws at {len(x):,} points", 40 * entries)
    points = scaling.x.standardise(x)
    if u is not None:
        points = np.hstack(
            [points, input_units(scaling, posterior.model.input_lags).standardise(u)]
        )
    rng = np.random.default_rng(seed)
    blocks = [
        predict_all(getattr(systems, part), points)
        for systems in posterior.system_blocks(draws, rng)
    ]
    mean, variance = (np.concatenate(side) for side in zip(*blocks, strict=True))
    owner = np.arange(draws) % len(mean)
    values = mean[owner] + np.sqrt(variance[owner]) * rng.standard_normal((draws, *mean.shape[1:]))
    return (scaling.x if part == "transition" else scaling.y).restore(values)
