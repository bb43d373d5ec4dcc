"""Whether Markov chains have mixed: rank-normalised R-hat and bulk ESS (Vehtari et al. 2021)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import step_inputs

R_HAT = 1.05
PROBES = 8  # points along the start's path at which f is watched


def probe_points(batch: Batch, path: np.ndarray) -> np.ndarray:
    points = step_inputs(path, batch)[~batch.first]
    ordered = points[np.argsort(points[:, 0])]
    return ordered[((np.arange(PROBES) + 0.5) * len(points) / PROBES).astype(int)]


def watched(model: GPSSM, sites: dict[str, Array], probes: Array) -> dict[str, Array]:
    """What must mix: f, the noises, and the sites of the user's mean and of the likelihood.

    v itself changes basis with the kernel, and trades off against the linear mean.
    """
    f = model.state_space(sites).given(sites).transition.predict(probes)[0]
    return {
        name: jnp.ravel(sites[name])
        for name, site in model.hyperparameters().items()
        if site.is_free and site.role in ("noise", "mean", "likelihood")
    } | {"f": jnp.ravel(f)}


watched_in_chains = jax.jit(jax.vmap(jax.vmap(watched, (None, 0, None)), (None, 0, None)))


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


def describe(figures: dict[str, Any]) -> str:
    return f"R-hat {figures['r_hat']:.2f} and bulk ESS {figures['ess_bulk']:.0f}"
