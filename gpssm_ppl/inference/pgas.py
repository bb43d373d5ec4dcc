"""`pgas`: particle Gibbs with ancestor sampling, exact for the sparse model.

Frigola, Lindsten, Schön and Rasmussen (2013), *Bayesian inference and learning in Gaussian process
state-space models with particle MCMC*. With f integrated out a step is N(mean + A v, B + Q), and
one iteration makes four moves, each of which leaves p(x, v, θ | y) invariant:

1. x | v, θ, by conditional SMC with ancestor sampling (`csmc`);
2. θ | x, by HMC with v integrated out;
3. v | x, θ, which is Gaussian;
4. x, v and the noises together (`joint_move`), which frees a small process noise.

Step sizes and masses adapt during warm-up only. It gives up nothing but time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from gpssm_ppl.data.series import Data
from gpssm_ppl.inference import csmc, joint_move, mixing
from gpssm_ppl.inference.joint_move import Draw, noises_of
from gpssm_ppl.inference.posterior import Posterior, draw_paths, state_draws
from gpssm_ppl.inference.starting import regressed_v, starting_point
from gpssm_ppl.inference.step_sizes import hyperparameter_steps
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import collapse, log_joint, path_evidence
from gpssm_ppl.numerics import hmc
from gpssm_ppl.numerics.progress import report
from gpssm_ppl.numerics.runtime import compiled, host_rng

HYPER_STEPS = 4
JOINT_MOVES = 2
FIRST_CHECK = 100  # draws of each chain before R-hat is first computed


class Tunings(NamedTuple):
    hyper: hmc.Tuning
    joint: hmc.Tuning
    typical_noises: dict[str, Any]


class Randomness(NamedTuple):
    sweep: csmc.Randomness
    hyper: hmc.Randomness
    joint: hmc.Randomness


def draw_parameters(
    model: GPSSM, batch: Batch, draw: Draw, tuning: hmc.Tuning, random: hmc.Randomness
) -> tuple[Draw, Array, Array]:
    """Moves 2 and 3. Returns the draw, the acceptance probability and the gradient in θ."""
    flat, unravel = ravel_pytree(draw.free)
    whitener = tuning.whitener()

    def log_density(step: Array) -> tuple[Array, tuple]:
        free = unravel(flat + whitener @ step)
        values, log_prior = model.constrain(free)
        evidence, rest = path_evidence(model.state_space(values), batch, draw.path, exact=True)
        log_marginal, means, factors = collapse(evidence)
        return log_marginal + rest + log_prior, (free, means, factors)

    momentum, noise = jnp.split(random.normals, [len(flat)])
    step_size, as_v = jnp.exp(tuning.log_step), ravel_pytree(draw.v)[1]
    result = hmc.transition(
        log_density, 0 * flat, momentum, random.uniforms, step_size, HYPER_STEPS
    )
    free, means, factors = result.extra
    v = jax.tree.map(
        lambda m, f, e: m + jnp.einsum("oij,oj->oi", f, e), means, factors, as_v(noise)
    )
    return Draw(draw.path, v, free), result.acceptance, tuning.unwhitened(result.gradient)


def randomness(rng: np.random.Generator, batch: Batch, draws: Draw, particles: int) -> Randomness:
    """For one iteration of a stack of chains."""
    chains, _, state_dim = draws.path.shape

    def size(*parts: Any) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(parts)) // chains

    moving = size(draws.path, draws.path, draws.v["v"], noises_of(draws.free))
    return Randomness(
        csmc.randomness(rng, (chains, *batch.y.shape), state_dim, particles),
        hmc.randomness(rng, (chains,), size(draws.free, draws.v)),
        hmc.randomness(rng, (chains, JOINT_MOVES), moving),
    )


def iterate(
    model: GPSSM, batch: Batch, draw: Draw, tunings: Tunings, random: Randomness, rate: float
) -> tuple[Draw, Tunings, dict[str, Array]]:
    """One iteration of one chain. It adapts at `rate`, and is exact when that is zero."""
    system = model.state_space(model.values(draw.free)).given(draw.v)
    path = csmc.sweep(system, batch, draw.path, random.sweep, exact=True)
    stats = {
        "states_renewed": ((path != draw.path).any(-1) & batch.real).sum() / batch.real.sum(),
        "lp": (log_joint(system, batch, path) * batch.real).sum(),
    }
    draw, acceptance, gradient = draw_parameters(
        model, batch, draw._replace(path=path), tunings.hyper, random.hyper
    )

    def joint(carry: tuple[Draw, hmc.Tuning], random: hmc.Randomness) -> tuple[tuple, Array]:
        draw, tuning = carry
        draw, acceptance, gradient = joint_move.move(
            model, batch, draw, tunings.typical_noises, tuning, random
        )
        return (draw, tuning.adapted(acceptance, gradient, rate)), acceptance

    (draw, joint_tuning), acceptances = jax.lax.scan(joint, (draw, tunings.joint), random.joint)
    typical = {n: old + rate * (draw.free[n] - old) for n, old in tunings.typical_noises.items()}
    stats |= {"hyper_acceptance": acceptance, "joint_acceptance": acceptances.mean()}
    hyper_tuning = tunings.hyper.adapted(acceptance, gradient, rate)
    return draw, Tunings(hyper_tuning, joint_tuning, typical), stats


@compiled
def _iterate_chains(
    model: GPSSM, batch: Batch, probes: Array, chains: tuple, random: Randomness, rate: float
) -> tuple[tuple, dict[str, Any]]:
    def one(draw: Draw, tunings: Tunings, random: Randomness) -> tuple[tuple, dict[str, Any]]:
        draw, tunings, stats = iterate(model, batch, draw, tunings, random, rate)
        sites = model.values(draw.free) | draw.v
        record = {"sites": sites, "stats": stats, "watched": mixing.watched(model, sites, probes)}
        return (draw, tunings), record

    return jax.vmap(one)(chains[0], chains[1], random)


def first_tunings(model: GPSSM, batch: Batch, free: dict[str, Any]) -> Tunings:
    steps = hyperparameter_steps(model, batch, jax.device_get(model.values(free)))
    curvature = {name: np.ones_like(value) / steps[name] for name, value in free.items()}

    def tuning(entries: dict[str, Any]) -> hmc.Tuning:
        flat = np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(entries))])
        return hmc.Tuning(np.log(0.25), np.diag(flat))

    return Tunings(tuning(curvature), tuning(noises_of(curvature)), noises_of(free))


def _dispersed(
    model: GPSSM, batch: Batch, count: int, rng: np.random.Generator
) -> tuple[tuple, np.ndarray]:
    """Chains that begin apart, above all in how they split the noise between Q and R."""
    free, start = starting_point(model, batch)
    paths, chains = draw_paths(start, batch, rng, count, padded=True), []
    for path, shift in zip(paths, np.linspace(-1.5, 0.5, count), strict=True):
        moved = {
            n: a + 0.3 * rng.standard_normal(a.shape) * ("scale" in n or "sd" in n)
            for n, a in free.items()
        }
        for name, share in zip(joint_move.NOISES, (1.0, -0.3), strict=True):
            if name in moved:
                moved[name] = moved[name] + share * shift
        draw = Draw(path, regressed_v(model, moved, batch, path), moved)
        chains.append((draw, first_tunings(model, batch, moved)))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *chains)
    return stacked, mixing.probe_points(batch, start.mean)


def default_budget(model: GPSSM, batch: Batch) -> int:
    """Draws for each chain: fewer as iterations cost more, so that a default run stays short."""
    work = len(batch.y) * model.state_dim**2.5 * model.num_inducing
    return int(np.clip(3e7 / work, 200, 2000))


def run(
    model: GPSSM,
    data: Data,
    key: Array,
    *,
    chains: int = 4,
    particles: int = 24,
    warmup: int = 150,
    max_draws: int | None = None,
    min_ess: float = 200.0,
) -> Posterior:
    """Particle Gibbs with ancestor sampling: the exact reference.

    It stops once the noises and f have R-hat under 1.05 and bulk ESS over `min_ess`, or else at
    `max_draws` for each chain, which by default falls from 2,000 to 200 as the problem grows.
    """
    batch = model.prepare(data)[1].padded()
    budget = default_budget(model, batch) if max_draws is None else max_draws
    if not isinstance(budget, int) or budget < 8:
        raise ValueError(f"pgas's max_draws must be a whole number from 8 up, not {max_draws!r}.")
    rng = host_rng(key)
    state, probes = _dispersed(model, batch, chains, rng)
    constants = jax.device_put((model, batch, probes))

    def advance(state: tuple, rate: float) -> tuple[tuple, dict[str, Any]]:
        return _iterate_chains(*constants, state, randomness(rng, batch, state[0], particles), rate)

    for iteration in range(warmup):
        state, _ = jax.block_until_ready(advance(state, 0.1 - 0.085 * iteration / warmup))
        report(f"warm-up {iteration + 1} of {warmup}")

    most_kept = max(state_draws(batch, model.state_dim, 4000) // chains, 4)
    records: list[dict] = []
    paths, thinning, check = [], 1, min(FIRST_CHECK, budget)
    while True:
        state, record = advance(state, 0.0)
        if len(records) % thinning == 0:
            paths.append(np.asarray(state[0].path)[:, : batch.length])
        if len(paths) > most_kept:
            paths, thinning = paths[::2], 2 * thinning
        records.append(jax.device_get(record))
        report(f"draw {len(records)} of at most {budget}")
        if len(records) == check:
            draws = jax.tree.map(lambda *leaves: np.stack(leaves, 1), *records)
            converged, figures = mixing.diagnose(draws["watched"], min_ess)
            if converged or check == budget:
                break
            check = min(check * 4 // 3, budget)

    ending = "it had mixed" if converged else f"its budget of {budget} draws a chain ran out"
    means = {name: float(values.mean()) for name, values in draws["stats"].items() if name != "lp"}
    kept = jax.tree.map(lambda values: values[:, ::thinning], draws)
    return Posterior(
        model,
        kept["sites"],
        model.binding.scaling.x.restore(np.stack(paths, 1)),
        smoother="particle",
        converged=converged,
        iterations=warmup + len(records),
        objective_trace=draws["stats"]["lp"].mean(0),
        diagnostics={"stopped": f"{ending}, with {mixing.describe(figures)}"} | figures | means,
        sample_stats=kept["stats"],
    )
