"""`gpil`: EM over pseudo training sets, with a moment-matching smoother.

Turner, Deisenroth and Rasmussen (2009), *System identification in Gaussian process dynamical
systems*. f is the GP regression on pseudo-inputs α and noisy pseudo-targets β, and likewise g:

    μ(x) = k(x, α) (K + Q I)⁻¹ β,     σ²(x) = k(x, x) - k(x, α) (K + Q I)⁻¹ k(α, x) + Q.

The E-step is the moment-matching filter and a Rauch-Tung-Striebel pass. The M-step climbs
eqs. 3-5 in α, β and the hyperparameters:

    -½ Σ_t Σ_i  E[(x_ti - μ_i(x_{t-1}))²] / E[σ_i²(x_{t-1})] + log E[σ_i²(x_{t-1})].

As printed, that lets the noises collapse. So β gets the model's GP prior, the noises get a floor,
and the iterate with the best filter likelihood is kept, since eq. 4 is only an approximation. The
floor, and whether α moves, are chosen on the last quarter of the training data. EM only climbs the
nearest hill, so it begins at the shared start or at an autoregressive GP, whichever filters better.

It gives a point estimate, whose uncertainty about f is drawn anew at every step.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.inference.bound import (
    emission_regression,
    errors_of,
    expected_likelihood,
    transition_regression,
)
from gpssm_ppl.inference.driver import Problem, Progress
from gpssm_ppl.inference.gaussian_filter import Filtered, exact_moments, run_filter, smooth
from gpssm_ppl.inference.posterior import Posterior, draw_paths
from gpssm_ppl.inference.starting import system_along
from gpssm_ppl.inference.step_sizes import INDUCING_STEP
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.sites import NOISES
from gpssm_ppl.models.state_space import Conditional, StateSpace, path_evidence
from gpssm_ppl.numerics.chain import Chain, Moments
from gpssm_ppl.numerics.expectations import Regression
from gpssm_ppl.numerics.linalg import diagonal
from gpssm_ppl.numerics.optimise import has_settled, maximise
from gpssm_ppl.numerics.progress import listening_as
from gpssm_ppl.numerics.runtime import compiled

FLOORS = (0.05, 0.25)  # as shares of the start's one-step predictive standard deviations
TRIAL_ITERATIONS = 6  # of EM, for each choice on the hold-out
M_STEP_ITERATIONS = 12
PATIENCE = 4
NOISE_SHARE = 0.3  # of the regression's errors, at which each noise begins


class Options(NamedTuple):
    """Turner, Deisenroth and Rasmussen's EM, with a moment-matching smoother.

    It has converged when four iterations gain less than `tolerance` nats for each time step.
    `noise_floor` is a share of the start's one-step predictive standard deviations.
    """

    max_iterations: int = 60
    tolerance: float = 5e-3
    noise_floor: float | None = None
    move_inducing: bool | None = None


class Position(NamedTuple):
    free: dict[str, Any]
    inputs: dict[str, Any]  # α and ξ
    targets: dict[str, Any]  # β and υ, less the mean function


def pseudo_system(model: GPSSM, position: Position) -> tuple[StateSpace, dict[str, Array], Array]:
    """The system, its sites, and the GP prior's log density of the pseudo-targets."""
    sites, log_prior = model.constrain(position.free)[0], jnp.zeros(())
    system = model.with_inducing(position.inputs).state_space(sites, noisy_v=True)
    for site, part in system.functions.items():
        whitener = part.gp.whitener / part.gp.amplitude[:, None, None] ** 2  # of K + Q I
        sites[site] = jnp.einsum("oij,oj->oi", whitener, position.targets[site])
        log_det = jnp.log(jnp.diagonal(whitener, axis1=1, axis2=2)).sum()
        log_prior += log_det - (sites[site] ** 2).sum() / 2
    return system.given(sites), sites, log_prior


def expected_log_density(part: Conditional, data: Regression) -> Array:
    """Eq. 3 with the approximations of eqs. 4 and 5."""
    error, variance = errors_of(part, data)
    variance += diagonal(part.noise_cov)
    return -(data.weight * (error / variance + jnp.log(2 * jnp.pi * variance))).sum() / 2


@compiled
def e_step(
    model: GPSSM, position: Position, batch: Batch, training: Batch
) -> tuple[Filtered, Moments, dict[str, Array]]:
    """Filter the whole batch, and smooth its leading `training` rows."""
    system, sites, _ = pseudo_system(model, position)
    filtered = run_filter(exact_moments, system, batch)
    cut = filtered._replace(cross_cov=filtered.cross_cov * training.real[:, None, None])
    return filtered, smooth(cut), sites


@compiled
@partial(jax.value_and_grad, has_aux=True)
def m_objective(
    position: Position, model: GPSSM, batch: Batch, q: Moments, floors: tuple, first_noises: dict
) -> tuple[Array, None]:
    # The pseudo-targets' prior keeps the first noises. Else each target, being free to lie on the
    # curve, would count as one more observation without error and draw the noises down.
    value = pseudo_system(model, position._replace(free=position.free | first_noises))[2]
    value += model.constrain(position.free)[1]
    system = pseudo_system(model, position)[0]
    value += expected_log_density(system.transition, transition_regression(system, batch, q))
    if "emission_v" not in system.functions:
        value += expected_likelihood(system, batch, q)
    else:
        value += expected_log_density(system.emission, emission_regression(system, batch, q))
    noisy = [system.transition] if system.likelihood else [system.transition, system.emission]
    for part, floor in zip(noisy, floors, strict=False):
        below = jnp.maximum(jnp.log(floor) - jnp.log(diagonal(part.noise_cov)) / 2, 0.0)
        value -= 5 * batch.real.sum() * (below**2).sum()
    return value, None


@compiled
def _first_targets(model: GPSSM, free: dict, batch: Batch, path: Array) -> dict[str, Array]:
    """A GP regression on the start's states, read off at the pseudo-inputs."""
    parts = system_along(model, free, batch, path).functions
    own = {site: jax.vmap(part.gp.predict)(part.gp.inducing)[0] for site, part in parts.items()}
    return {site: jnp.einsum("omo->om", means) for site, means in own.items()}


@compiled
@partial(jax.value_and_grad, has_aux=True)
def _regression_evidence(
    moving: dict, model: GPSSM, free: dict, batch: Batch, path: Array
) -> tuple[Array, dict[str, Array]]:
    sites, log_prior = model.constrain(free | moving)
    evidence = path_evidence(model.state_space(sites), batch, path, exact=True)[0]
    return evidence["v"].collapse()[0] + log_prior, sites


def _autoregressive_start(model: GPSSM, free: dict, batch: Batch, path: Array) -> Position:
    """A GP regression of each state on the one before, whose errors the two noises share."""
    evidence = partial(_regression_evidence, model=model, free=free, batch=batch, path=path)
    moving = {n: free[n] for n in ("lengthscale", "signal_sd", "process_noise") if n in free}
    best, binding = maximise(evidence, moving, max_iterations=30, tolerance=0.1), model.binding
    process = NOISE_SHARE * best.extra["process_noise"]
    seen = np.sqrt(binding.readout.matrix**2 @ (process / binding.scaling.x.scale) ** 2)
    seen = seen * binding.scaling.y.scale
    shared = {"process_noise": process, "observation_noise": seen, "emission_signal_sd": seen}
    targets = _first_targets(model, free | best.position, batch, path)
    shared = shared if model.likelihood == "gaussian" else {"process_noise": process}
    return Position(model.unconstrain(best.extra | shared), binding.inducing, targets)


def _start(problem: Problem) -> tuple[Position, Filtered]:
    model, batch, free, chain = problem.model, problem.batch, problem.free, problem.chain
    shared = Position(free, model.binding.inducing, _first_targets(model, free, batch, chain.mean))
    starts = jax.device_get([shared, _autoregressive_start(model, free, batch, chain.mean)])
    runs = [jax.device_get(e_step(model, start, batch, batch)[0]) for start in starts]
    best = _highest([filtered.log_likelihood.sum() for filtered in runs])
    return starts[best], runs[best]


def _highest(scores: list[float]) -> int:
    return int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))


class Iterate(NamedTuple):
    log_likelihood: float
    held_out: float
    position: Position
    q: Moments
    sites: dict[str, Any]


class State(NamedTuple):
    training: Batch  # the rows that EM learns from; the rest are held out
    floor: float
    floors: tuple
    move_inputs: bool
    first_noises: dict[str, Any]
    current: Iterate
    best: Iterate
    trace: tuple[float, ...]
    converged: bool = False
    progress: Progress = Progress()


def _expect(problem: Problem, position: Position, training: Batch) -> Iterate:
    filtered, q, sites = jax.device_get(e_step(problem.model, position, problem.batch, training))
    each, seen = filtered.log_likelihood, training.real
    return Iterate(each[seen].sum(), each[~seen].sum(), position, q, sites)


def init(rng: np.random.Generator, problem: Problem) -> State:
    """The start, with the floor and the freedom of α that forecast the last quarter best."""
    batch, (floor, move) = problem.batch, problem.options[2:]
    if floor is not None and not 0 < floor < 1:
        raise ValueError(f"gpil's noise_floor must lie between 0 and 1, not {floor!r}.")
    start, filtered = _start(problem)
    spreads = [
        np.sqrt(np.median(np.einsum("tii->ti", step.cov)[~batch.first], 0))
        for step in (filtered.predicted, filtered.output)
    ]
    noises = {name: start.free[name] for name in NOISES if name in start.free}

    def begun(training: Batch, floor: float, move: bool) -> State:
        first, floors = _expect(problem, start, training), tuple(floor * sd for sd in spreads)
        return State(training, floor, floors, move, noises, first, first, (first.log_likelihood,))

    def held_out(choice: tuple[float, bool]) -> float:
        state = begun(batch.rows(slice(batch.length * 3 // 4)).padded(len(batch.y)), *choice)
        while not state.progress.done and len(state.trace) <= TRIAL_ITERATIONS:
            state = step(rng, state, problem)
        return state.best.held_out

    floors, moves = FLOORS if floor is None else [floor], (False, True) if move is None else [move]
    choices = [(floor, move) for floor in floors for move in moves]
    chosen = _highest(list(map(held_out, choices))) if len(choices) > 1 else 0
    return begun(batch, *choices[chosen])


def step(rng: np.random.Generator, state: State, problem: Problem) -> State:
    """An M-step, and the E-step after it."""
    model, options, training = problem.model, problem.options, state.training
    steps, noises = problem.steps(state.current.sites), problem.steps.noises(state.current.sites)
    noise = dict(zip(("v", "emission_v"), noises, strict=True))
    share = min(model.num_inducing / training.length, 1.0)
    reach = state.move_inputs * INDUCING_STEP

    def precondition(_: Position, __: None, gradient: Position) -> Position:
        return Position(
            {name: steps[name] * slope for name, slope in gradient.free.items()},
            {n: reach * noise[n][:, None, None] * z for n, z in gradient.inputs.items()},
            {n: share * noise[n][:, None] * slope for n, slope in gradient.targets.items()},
        )

    given = problem.on_device[0], training, state.current.q, state.floors, state.first_noises
    with listening_as(note := f"EM iteration {len(state.trace)}"):
        position = maximise(
            lambda position: m_objective(position, *given),
            state.current.position,
            precondition,
            max_iterations=M_STEP_ITERATIONS,
            tolerance=0.0,
        ).position
    current = _expect(problem, position, training)
    if not np.isfinite(current.log_likelihood):
        return state._replace(progress=Progress(note, done=True))
    # The start is no candidate: it has not been through an M-step, nor met the floor.
    better = len(state.trace) == 1 or current.log_likelihood > state.best.log_likelihood
    trace = (*state.trace, current.log_likelihood)
    converged = has_settled(trace[1:], options.tolerance * training.length, PATIENCE)
    return state._replace(
        current=current,
        best=current if better else state.best,
        trace=trace,
        converged=converged,
        progress=Progress(note, converged or len(trace) > options.max_iterations),
    )


_chain_from_moments = compiled(Chain.from_moments)


def finish(rng: np.random.Generator, state: State, problem: Problem) -> Posterior:
    model, batch, best = problem.model, problem.batch, state.best
    log_scale = (batch.observed * np.log(model.output_units.scale)).sum()
    return Posterior.from_point(
        model.with_inducing(best.position.inputs),
        best.sites,
        draw_paths(_chain_from_moments(best.q), batch, rng),
        redraw_f=True,
        converged=state.converged,
        iterations=len(state.trace) - 1,
        objective_trace=np.array(state.trace) - log_scale,
        diagnostics={
            "log_likelihood": float(best.log_likelihood - log_scale),
            "noise_floor": state.floor,
            "moved_inducing": int(state.move_inputs),
        },
    )
