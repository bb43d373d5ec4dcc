"""`nuts`: NumPyro's No-U-Turn sampler on the model itself, with f integrated out.

Hoffman and Gelman (2014). It is exact in the limit, but states, v and Q form a funnel that it
crosses slowly. It is here as the plain baseline for `pgas`: started from the shared start, with a
mass matrix that is dense over v and the hyperparameters and diagonal over x, and a cautious
target acceptance.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.distributions import biject_to
from numpyro.infer import MCMC, NUTS

from gpssm_ppl.inference import mixing
from gpssm_ppl.inference.driver import Problem, Progress
from gpssm_ppl.inference.posterior import Posterior, draw_paths
from gpssm_ppl.inference.starting import regressed_v
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.runtime import NUMPYRO_LOCK, compiled


class Options(NamedTuple):
    """NumPyro's NUTS on the same model: the plain baseline among samplers.

    It has converged if no step diverged, and all that `pgas` watches has R-hat under 1.05 and bulk
    ESS over `min_ess`.
    """

    chains: int = 4
    warmup: int = 500
    draws: int = 500
    target_accept: float = 0.9
    max_tree_depth: int = 10
    min_ess: float = 200.0


class State(NamedTuple):
    chains: tuple[tuple[dict, dict], ...] = ()  # the draws and statistics of those that are done
    progress: Progress = Progress()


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
    first, values = dict(first), {}
    for name, site in model.hyperparameters().items():  # NumPyro's own unconstrained coordinates
        values[name] = value = first.pop(name)
        if site.is_free:
            first[name] = biject_to(site.given(values).prior.support).inv(value)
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


def init(rng: np.random.Generator, problem: Problem) -> State:
    if not (target := problem.options.target_accept) < 1:
        raise ValueError(f"nuts's target_accept must lie between 0 and 1, not {target!r}.")
    return State()


def step(rng: np.random.Generator, state: State, problem: Problem) -> State:
    """One whole chain."""
    model, padded, free, options = problem.model, problem.batch, problem.free, problem.options
    (path,) = draw_paths(problem.chain, padded, rng, 1, padded=True)
    first = model.values(free) | regressed_v(model, free, padded, path)
    first["x"] = model.binding.scaling.x.restore(path[: padded.length])
    with NUMPYRO_LOCK:
        chain = _chain(model, padded.rows(padded.real), first, rng.integers(2**62), *options[1:5])
    chains = (*state.chains, jax.device_get(chain))
    note = f"chain {len(chains)} of {options.chains}"
    return State(chains, Progress(note, len(chains) == options.chains))


def finish(rng: np.random.Generator, state: State, problem: Problem) -> Posterior:
    model, options = problem.model, problem.options
    samples, stats = jax.tree.map(lambda *leaves: np.stack(leaves), *state.chains)
    stats["lp"], stats["n_steps"] = -stats.pop("potential_energy"), stats.pop("num_steps")
    end_to_end = jax.tree.map(np.concatenate, samples)
    posterior = Posterior.from_samples(model, end_to_end, chains=options.chains)
    probes = mixing.probes(problem.batch, problem.chain.mean)
    paths = model.binding.scaling.x.standardise(posterior.states)
    watched = jax.device_get(mixing.watched_in_chains(model, posterior.sites, paths, probes))
    mixed, figures = mixing.diagnose(watched, options.min_ess)
    divergences = int(stats["diverging"].sum())
    ending = f"it made its {options.draws} draws a chain, with {divergences} divergences, "
    return replace(
        posterior,
        smoother="particle",
        converged=mixed and not divergences,
        iterations=options.warmup + options.draws,
        objective_trace=stats["lp"].mean(0),
        diagnostics={"stopped": ending + mixing.describe(figures), "divergences": divergences}
        | figures,
        sample_stats=stats,
    )
