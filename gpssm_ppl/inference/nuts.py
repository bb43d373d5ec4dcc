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
from gpssm_ppl.inference.progress import report
from gpssm_ppl.inference.starting import regressed_v, starting_point
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.runtime import host_rng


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
    batch = model.prepare(data)[1]
    padded = batch.padded()
    free, start = starting_point(model, padded)
    # NumPyro's unconstrained coordinates differ from ours on real sites, which it leaves unscaled.
    values = jax.device_get(model.values(free))
    parameters = {
        n: values[n] if n in ("emission_matrix", "emission_offset") else free[n] for n in free
    }
    starts = [
        parameters
        | regressed_v(model, free, padded, path)
        | {"x": model.binding.scaling.x.restore(path[: batch.length])}
        for path in draw_paths(start, padded, host_rng(key), chains, padded=True)
    ]
    first = jax.tree.map(lambda *leaves: np.stack(leaves), *starts) if chains > 1 else starts[0]
    kernel = NUTS(
        model,
        dense_mass=[(*free, *model.binding.inducing)],
        target_accept_prob=target_accept,
        max_tree_depth=max_tree_depth,
    )
    sampler = MCMC(
        kernel,
        num_warmup=warmup,
        num_samples=draws,
        num_chains=chains,
        chain_method="sequential",
        progress_bar=False,
    )
    report(f"{chains} chains of {warmup + draws} iterations")
    fields = ("diverging", "energy", "potential_energy", "num_steps")
    sampler.run(key, batch, integrate_f=True, init_params=first, extra_fields=fields)
    stats = jax.device_get(sampler.get_extra_fields(group_by_chain=True))
    stats["lp"], stats["n_steps"] = -stats.pop("potential_energy"), stats.pop("num_steps")

    posterior = Posterior.from_samples(model, sampler.get_samples(), chains=chains)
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
