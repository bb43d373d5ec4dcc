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

from gpssm_ppl.data.series import Data
from gpssm_ppl.inference.bound import emission_regression, linear_likelihood, transition_regression
from gpssm_ppl.inference.chain import Chain, Moments
from gpssm_ppl.inference.gaussian_filter import Filtered, exact_moments, run_filter, smooth
from gpssm_ppl.inference.posterior import Posterior, draw_paths
from gpssm_ppl.inference.starting import starting_point, system_along
from gpssm_ppl.inference.step_sizes import INDUCING_STEP, hyperparameter_steps
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Conditional, StateSpace, path_evidence
from gpssm_ppl.numerics.expectations import Regression, expected_errors
from gpssm_ppl.numerics.linalg import diagonal
from gpssm_ppl.numerics.optimise import maximise
from gpssm_ppl.numerics.progress import listening_as
from gpssm_ppl.numerics.runtime import compiled, host_rng

FLOORS = (0.05, 0.25)  # as shares of the start's one-step predictive standard deviations
TRIAL_ITERATIONS = 6  # of EM, for each choice on the hold-out
M_STEP_ITERATIONS = 12
PATIENCE = 4
NOISES = ("process_noise", "observation_noise")
SHORTER = (1.0, 0.25)  # factors on the start's lengthscales, from which the regression is fitted
NOISE_SHARE = 0.3  # of the regression's errors, at which each noise begins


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
    error, variance = expected_errors(part.gp, data)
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
    if system.emission.gp is None:
        value += linear_likelihood(system.emission, batch, q)
    else:
        value += expected_log_density(system.emission, emission_regression(system, batch, q))
    for part, floor in zip((system.transition, system.emission), floors, strict=True):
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
    guesses = [
        {name: value + np.log(factor) * (name == "lengthscale") for name, value in moving.items()}
        for factor in SHORTER
    ]
    fits = [maximise(evidence, guess, max_iterations=30, tolerance=0.1) for guess in guesses]
    best, binding = max(fits, key=lambda fit: fit.trace[-1]), model.binding
    process = NOISE_SHARE * best.extra["process_noise"]
    seen = np.sqrt(binding.readout.matrix**2 @ (process / binding.scaling.x.scale) ** 2)
    seen = seen * binding.scaling.y.scale
    shared = {"process_noise": process, "observation_noise": seen, "emission_signal_sd": seen}
    targets = _first_targets(model, free | best.position, batch, path)
    return Position(model.unconstrain(best.extra | shared), binding.inducing, targets)


def _start(model: GPSSM, batch: Batch) -> tuple[Position, Filtered]:
    free, chain = starting_point(model, batch)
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


def _em(
    model: GPSSM,
    batch: Batch,
    training: Batch,
    position: Position,
    floors: tuple,
    move_inputs: bool,
    iterations: int,
    tolerance: float,
) -> tuple[Iterate, list[float], bool]:
    """The best iterate, the filter's log-likelihood at each, and whether that stopped rising."""
    scaling, trace, best = model.binding.scaling, [], None
    first_noises = {name: position.free[name] for name in NOISES if name in position.free}
    objective = partial(
        m_objective, model=model, batch=training, floors=floors, first_noises=first_noises
    )

    def precondition(_: Position, gradient: Position) -> Position:
        steps = hyperparameter_steps(model, training, sites)
        noises = {"v": sites["process_noise"] / scaling.x.scale}
        noises["emission_v"] = sites["observation_noise"] / scaling.y.scale
        share = min(model.num_inducing / training.length, 1.0)
        return Position(
            {name: steps[name] * slope for name, slope in gradient.free.items()},
            {
                n: move_inputs * INDUCING_STEP * noises[n][:, None, None] ** 2 * z
                for n, z in gradient.inputs.items()
            },
            {n: share * noises[n][:, None] ** 2 * slope for n, slope in gradient.targets.items()},
        )

    for iteration in range(iterations + 1):
        filtered, q, sites = jax.device_get(e_step(model, position, batch, training))
        each, seen = filtered.log_likelihood, training.real
        current = Iterate(each[seen].sum(), each[~seen].sum(), position, q, sites)
        if best is not None and not np.isfinite(current.log_likelihood):
            return best, trace, False
        trace.append(current.log_likelihood)
        # The start is no candidate: it has not been through an M-step, nor met the floor.
        if best is None or iteration == 1 or current.log_likelihood > best.log_likelihood:
            best = current
        gain = max(trace[-PATIENCE:]) - max(trace[1:-PATIENCE], default=-np.inf)
        if (converged := gain < tolerance * training.length) or iteration == iterations:
            break
        with listening_as(f"EM iteration {iteration + 1}"):
            position = maximise(
                partial(objective, q=q),
                position,
                precondition,
                max_iterations=M_STEP_ITERATIONS,
                tolerance=0.0,
            ).position
    assert best is not None
    return best, trace, bool(converged)


_chain_from_moments = jax.jit(Chain.from_moments)


def run(
    model: GPSSM,
    data: Data,
    key: Array,
    *,
    max_iterations: int = 60,
    tolerance: float = 5e-3,
    noise_floor: float | None = None,
    move_inducing: bool | None = None,
) -> Posterior:
    """Turner, Deisenroth and Rasmussen's EM, with a moment-matching smoother.

    It has converged when four iterations gain less than `tolerance` nats for each time step.
    `noise_floor` is a share of the start's one-step predictive standard deviations.
    """
    if noise_floor is not None and not 0 < noise_floor < 1:
        raise ValueError(f"gpil's noise_floor must lie between 0 and 1, not {noise_floor!r}.")
    batch = model.prepare(data)[1].padded()
    start, filtered = _start(model, batch)
    spreads = [
        np.sqrt(np.median(np.einsum("tii->ti", step.cov)[~batch.first], 0))
        for step in (filtered.predicted, filtered.output)
    ]

    def em(training: Batch, choice: tuple[float, bool], iterations: int) -> Any:
        floors = tuple(choice[0] * spread for spread in spreads)
        return _em(model, batch, training, start, floors, choice[1], iterations, tolerance)

    choices = [
        (floor, move)
        for floor in (FLOORS if noise_floor is None else [noise_floor])
        for move in ((False, True) if move_inducing is None else [move_inducing])
    ]
    if len(choices) > 1:
        leading = batch.rows(slice(batch.length * 3 // 4)).padded(len(batch.y))
        scores = [em(leading, choice, TRIAL_ITERATIONS)[0].held_out for choice in choices]
        choices = [choices[_highest(scores)]]
    best, trace, converged = em(batch, choices[0], max_iterations)
    log_scale = (batch.observed * np.log(model.binding.scaling.y.scale)).sum()
    return Posterior.from_point(
        model.with_inducing(best.position.inputs),
        best.sites,
        draw_paths(_chain_from_moments(best.q), batch, host_rng(key)),
        redraw_f=True,
        converged=converged,
        iterations=len(trace) - 1,
        objective_trace=np.array(trace) - log_scale,
        diagnostics={
            "log_likelihood": float(best.log_likelihood - log_scale),
            "noise_floor": choices[0][0],
            "moved_inducing": int(choices[0][1]),
        },
    )
