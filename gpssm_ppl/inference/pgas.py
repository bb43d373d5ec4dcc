"""`pgas`: particle Gibbs with ancestor sampling, exact for the sparse model.

Frigola, Lindsten, Schön and Rasmussen (2013), *Bayesian inference and learning in Gaussian process
state-space models with particle MCMC*. With f integrated out a step is N(mean + A v, B + Q), and
one iteration makes four moves, each of which leaves p(x, v, θ | y) invariant:

1. x | v, θ, by conditional SMC with ancestor sampling (`csmc`);
2. θ | x, by HMC with v integrated out;
3. v | x, θ, which is Gaussian;
4. x, v and all of θ but the kernels together (`joint_move`), which frees a small process noise.

Step sizes and masses adapt during warm-up only. It gives up nothing but time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from gpssm_ppl.inference import csmc, joint_move, mixing
from gpssm_ppl.inference.driver import Problem, Progress
from gpssm_ppl.inference.joint_move import Draw, split
from gpssm_ppl.inference.posterior import Posterior, draw_paths, state_draws
from gpssm_ppl.inference.starting import regressed_v
from gpssm_ppl.inference.step_sizes import StepSizes
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import collapse, log_joint, path_evidence
from gpssm_ppl.numerics import hmc
from gpssm_ppl.numerics.optimise import flatten
from gpssm_ppl.numerics.runtime import compiled

HYPER_STEPS = 4
JOINT_MOVES = 2
FIRST_CHECK = 100  # draws of each chain before R-hat is first computed


class Options(NamedTuple):
    """Particle Gibbs with ancestor sampling: the exact reference.

    It stops once all that it watches has R-hat under 1.05 and bulk ESS over `min_ess`, or else at
    `max_draws` for each chain, which by default falls from 2,000 to 200 as the problem grows.
    """

    chains: int = 4
    particles: int = 24
    warmup: int = 150
    max_draws: int | None = None
    min_ess: float = 200.0


class Tunings(NamedTuple):
    hyper: hmc.Tuning
    joint: hmc.Tuning
    typical: dict[str, Any]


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


def randomness(
    rng: np.random.Generator, sites: dict, batch: Batch, draws: Draw, particles: int
) -> Randomness:
    """For one iteration of a stack of chains."""
    chains, _, state_dim = draws.path.shape

    def size(*parts: Any) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(parts)) // chains

    moving = size(draws.path, draws.path, draws.v["v"], split(sites, draws.free))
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
            model, batch, draw, tunings.typical, tuning, random
        )
        return (draw, tuning.adapted(acceptance, gradient, rate)), acceptance

    (draw, joint_tuning), acceptances = jax.lax.scan(joint, (draw, tunings.joint), random.joint)
    typical = {n: old + rate * (draw.free[n] - old) for n, old in tunings.typical.items()}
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


def first_tunings(steps: StepSizes, free: dict[str, Any]) -> Tunings:
    variances = steps(jax.device_get(steps.model.values(free)))
    curvature = {name: np.ones_like(value) / variances[name] for name, value in free.items()}
    hyper, joint = (
        hmc.Tuning(np.log(0.25), np.diag(flatten(entries)))
        for entries in (curvature, split(steps.sites, curvature)[1])
    )
    return Tunings(hyper, joint, free)


def _dispersed(rng: np.random.Generator, problem: Problem) -> tuple[Draw, Tunings]:
    """Chains that begin apart, above all in how they split the noise between Q and R."""
    model, batch, count, chains = problem.model, problem.batch, problem.options.chains, []
    paths = draw_paths(problem.chain, batch, rng, count, padded=True)
    for path, shift in zip(paths, np.linspace(-1.5, 0.5, count), strict=True):
        moved = {
            name: a
            + 0.3 * rng.standard_normal(a.shape) * (problem.steps.sites[name].role == "kernel")
            for name, a in problem.free.items()
        }
        for name, share in (("process_noise", 1.0), ("observation_noise", -0.3)):
            if name in moved:
                moved[name] = moved[name] + share * shift
        draw = Draw(path, regressed_v(model, moved, batch, path), moved)
        chains.append((draw, first_tunings(problem.steps, moved)))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *chains)


def default_budget(model: GPSSM, batch: Batch) -> int:
    """Draws for each chain: fewer as iterations cost more, so that a default run stays short."""
    work = len(batch.y) * model.state_dim**2.5 * model.num_inducing
    return int(np.clip(3e7 / work, 200, 2000))


class State(NamedTuple):
    chains: tuple[Draw, Tunings]  # stacked
    probes: np.ndarray
    budget: int
    check: int  # the number of draws at which mixing is next judged
    warmed: int = 0
    records: tuple[dict, ...] = ()
    paths: tuple[np.ndarray, ...] = ()  # of every `thinning`th draw
    thinning: int = 1
    converged: bool = False
    figures: dict[str, Any] | None = None
    progress: Progress = Progress()


def init(rng: np.random.Generator, problem: Problem) -> State:
    given = problem.options.max_draws
    budget = default_budget(problem.model, problem.batch) if given is None else given
    if not isinstance(budget, int) or budget < 8:
        raise ValueError(f"pgas's max_draws must be a whole number from 8 up, not {given!r}.")
    probes = mixing.probe_points(problem.batch, problem.chain.mean)
    return State(_dispersed(rng, problem), probes, budget, min(FIRST_CHECK, budget))


def _stacked(records: Any) -> dict[str, Any]:
    return jax.tree.map(lambda *leaves: np.stack(leaves, 1), *records)


def step(rng: np.random.Generator, state: State, problem: Problem) -> State:
    batch, options = problem.batch, problem.options
    rate = (0.1 - 0.085 * state.warmed / options.warmup) * (state.warmed < options.warmup)
    random = randomness(rng, problem.steps.sites, batch, state.chains[0], options.particles)
    chains, record = _iterate_chains(*problem.on_device, state.probes, state.chains, random, rate)
    state, record = state._replace(chains=chains), jax.device_get(record)
    if rate:
        note = f"warm-up {state.warmed + 1} of {options.warmup}"
        return state._replace(warmed=state.warmed + 1, progress=Progress(note))

    paths, thinning, records = state.paths, state.thinning, (*state.records, record)
    if len(state.records) % thinning == 0:
        paths = (*paths, np.asarray(chains[0].path)[:, : batch.length])
    if len(paths) > max(state_draws(batch, problem.model.state_dim, 4000) // options.chains, 4):
        paths, thinning = paths[::2], 2 * thinning
    note = f"draw {len(records)} of at most {state.budget}"
    state = state._replace(records=records, paths=paths, thinning=thinning, progress=Progress(note))
    if len(records) < state.check:
        return state
    watched = _stacked([record["watched"] for record in records])
    converged, figures = mixing.diagnose(watched, options.min_ess)
    return state._replace(
        check=min(state.check * 4 // 3, state.budget),
        converged=converged,
        figures=figures,
        progress=Progress(note, converged or state.check == state.budget),
    )


def finish(rng: np.random.Generator, state: State, problem: Problem) -> Posterior:
    assert state.figures
    draws, figures = _stacked(state.records), state.figures
    ran_out = f"its budget of {state.budget} draws a chain ran out"
    ending = f"{'it had mixed' if state.converged else ran_out}, with {mixing.describe(figures)}"
    means = {name: float(values.mean()) for name, values in draws["stats"].items() if name != "lp"}
    kept = jax.tree.map(lambda values: values[:, :: state.thinning], draws)
    return Posterior(
        problem.model,
        kept["sites"],
        problem.model.binding.scaling.x.restore(np.stack(state.paths, 1)),
        smoother="particle",
        converged=state.converged,
        iterations=state.warmed + len(state.records),
        objective_trace=draws["stats"]["lp"].mean(0),
        diagnostics={"stopped": ending} | figures | means,
        sample_stats=kept["stats"],
    )
