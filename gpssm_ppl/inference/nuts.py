"""`nuts`: NumPyro's No-U-Turn sampler on the model itself, with f integrated out.

Hoffman and Gelman (2014). It is exact in the limit, but states, v and Q form a funnel that it
crosses slowly. It is here as the plain baseline for `pgas`: started from the shared start, with a
dense mass matrix over v and the hyperparameters, and a cautious target acceptance.
"""

from dataclasses import replace

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC, NUTS

from gpssm_ppl.data.series import Data
from gpssm_ppl.inference import mixing
from gpssm_ppl.inference.posterior import Posterior, draw_paths
from gpssm_ppl.inference.starting import regressed_v, starting_point
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.progress import report
from gpssm_ppl.numerics.runtime import compiled, host_rng


@compiled(static_argnames=("warmup", "draws", "max_tree_depth"))
def _chain(
    model: GPSSM,
    batch: Batch,
    first: dict[str, Array],
    seed: int,
    warmup: int,
    draws: int,
    target_accept: float,
    max_tree_depth: int,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """One chain's draws and statistics. Left to itself, `MCMC` would compile anew for each fit."""
    kernel = NUTS(
        model,
        dense_mass=[tuple(name for name in first if name != "x")],
        target_accept_prob=target_accept,
        max_tree_depth=max_tree_depth,
    )
    sampler = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
    fields = ("diverging", "energy", "potential_energy", "num_steps")
    key = jax.random.key(seed)
    sampler.run(key, batch, integrate_f=True, init_params=first, extra_fields=fields)
    return sampler.get_samples(), sampler.get_extra_fields()


def run(
    model: GPSSM,
    data: Data,
    key: Array,
    *,
    chains: int = 4,
    warmup: int = 500,
    draws: int = 500,
    target_accept: float = 0.9,
    max_tree_depth: int = 10,
    min_ess: float = 200.0,
) -> Posterior:
    """NumPyro's NUTS on the same model: the plain baseline among samplers.

    It has converged if no step diverged, and the noises and f have R-hat under 1.05 and bulk ESS
    over `min_ess`.
    """
    if not target_accept < 1:
        raise ValueError(f"nuts's target_accept must lie between 0 and 1, not {target_accept!r}.")
    batch = model.prepare(data)[1]
    padded = batch.padded()
    free, start = starting_point(model, padded)
    # NumPyro's unconstrained coordinates differ from ours on real sites, which it leaves unscaled.
    values = jax.device_get(model.values(free))
    parameters = {
        n: values[n] if n in ("emission_matrix", "emission_offset") else free[n] for n in free
    }
    rng, results = host_rng(key), []
    settings = warmup, draws, target_accept, max_tree_depth
    for chain, path in enumerate(draw_paths(start, padded, rng, chains, padded=True)):
        report(f"chain {chain + 1} of {chains}")
        first = parameters | regressed_v(model, free, padded, path)
        first["x"] = model.binding.scaling.x.restore(path[: batch.length])
        results.append(jax.device_get(_chain(model, batch, first, rng.integers(2**62), *settings)))
    samples, stats = jax.tree.map(lambda *leaves: np.stack(leaves), *results)
    stats["lp"], stats["n_steps"] = -stats.pop("potential_energy"), stats.pop("num_steps")

    end_to_end = jax.tree.map(np.concatenate, samples)
    posterior = Posterior.from_samples(model, end_to_end, chains=chains)
    probes = mixing.probe_points(padded, start.mean)
    watched = jax.device_get(mixing.watched_in_chains(model, posterior.sites, probes))
    mixed, figures = mixing.diagnose(watched, min_ess)
    divergences = int(stats["diverging"].sum())
    ending = f"it made its {draws} draws a chain, with {divergences} divergences, "
    return replace(
        posterior,
        smoother="particle",
        converged=mixed and not divergences,
        iterations=warmup + draws,
        objective_trace=stats["lp"].mean(0),
        diagnostics={"stopped": ending + mixing.describe(figures), "divergences": divergences}
        | figures,
        sample_stats=stats,
    )
