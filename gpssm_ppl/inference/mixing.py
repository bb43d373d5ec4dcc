"""Whether Markov chains have mixed: rank-normalised R-hat and bulk ESS (Vehtari et al. 2021)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.inference.gaussian_filter import quadrature
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Gaussian, StateSpace, step_inputs
from gpssm_ppl.numerics.linalg import diagonal
from gpssm_ppl.numerics.runtime import compiled

R_HAT = 1.05
POINTS = 8  # along the start's path, at which f is watched
ORIGINS, HORIZON = 3, 10  # of the forecasts that are watched


class Probes(NamedTuple):
    points: Any
    origins: Any  # rows; the last is the end of the data
    drive: Any  # (origin, step, input); the last inputs are held


def probes(batch: Batch, path: np.ndarray) -> Probes:
    points = step_inputs(path, batch)[~batch.first]
    ordered = points[np.argsort(points[:, 0])]
    origins = np.linspace(0, batch.length - 1, ORIGINS + 1)[1:].astype(int)
    ahead = np.minimum(origins[:, None] + 1 + np.arange(HORIZON), batch.length - 1)
    spread = ((np.arange(POINTS) + 0.5) * len(points) / POINTS).astype(int)
    return Probes(ordered[spread], origins, batch.drive[ahead])


def _forecast(system: StateSpace, state: Array, drive: Array) -> tuple[Array, Array]:
    """The signal's mean and variance, at the first step and the last."""

    def step(state: Gaussian, drive: Array) -> tuple[Gaussian, tuple]:
        state = quadrature(system.transition, state, drive)[0]
        mean, cov = quadrature(system.emission, state, jnp.zeros(0))[0]
        return state, (mean, diagonal(cov))

    moments = jax.lax.scan(step, Gaussian(state, 0 * system.initial.cov), drive)[1]
    return jax.tree.map(lambda steps: jnp.stack([steps[0], steps[-1]]), moments)


def watched(model: GPSSM, sites: dict[str, Array], path: Array, at: Probes) -> dict[str, Array]:
    """What must mix: f, forecasts, the noises, and the sites of the user's mean and likelihood.

    v itself changes basis with the kernel, and trades off against the linear mean.
    """
    system = model.state_space(sites).given(sites)
    means, variances = jax.vmap(_forecast, (None, 0, 0))(system, path[at.origins], at.drive)
    quantities = {
        name: sites[name]
        for name, site in model.hyperparameters().items()
        if site.is_free and site.role in ("noise", "mean", "likelihood")
    }
    quantities |= {"f": system.transition.predict(at.points)[0]}
    quantities |= {"forecast_mean": means, "forecast_spread": variances}
    return jax.tree.map(jnp.ravel, quantities)


watched_in_chains = compiled(jax.vmap(jax.vmap(watched, (None, 0, 0, None)), (None, 0, 0, None)))


def diagnose(quantities: dict[str, np.ndarray], min_ess: float) -> tuple[bool, dict[str, Any]]:
    """Whether (chain, draw, entry) quantities have mixed, and the worst figures of each."""
    from arviz_stats.base import array_stats  # slow to import

    figures: dict[str, Any] = {}
    axes = {"chain_axis": 0, "draw_axis": 1}
    for name, draws in quantities.items():
        if len(draws) == 1:  # one chain is judged by its two halves
            draws = draws[0, : draws.shape[1] // 2 * 2].reshape(2, -1, draws.shape[-1])
        with np.errstate(invalid="ignore", divide="ignore"):  # chains that never moved
            r_hat = np.nan_to_num(array_stats.rhat(draws, **axes), nan=np.inf, posinf=np.inf)
            ess = np.nan_to_num(array_stats.ess(draws, method="bulk", **axes))
        figures |= {f"r_hat_{name}": float(r_hat.max()), f"ess_bulk_{name}": float(ess.min())}
    worst = {
        "r_hat": max(figures[f"r_hat_{name}"] for name in quantities),
        "ess_bulk": min(figures[f"ess_bulk_{name}"] for name in quantities),
    }
    return worst["r_hat"] < R_HAT and worst["ess_bulk"] > min_ess, worst | figures


def are_apart(quantities: dict[str, np.ndarray]) -> bool:
    """Whether, in some quantity, all but a few draws of one chain lie above those of another."""
    draws = np.concatenate(list(quantities.values()), -1)
    low, high = np.quantile(draws, [0.02, 0.98], axis=1)
    return bool((low.max(0) > high.min(0)).any())


def describe(figures: dict[str, Any]) -> str:
    return f"R-hat {figures['r_hat']:.2f} and bulk ESS {figures['ess_bulk']:.0f}"
