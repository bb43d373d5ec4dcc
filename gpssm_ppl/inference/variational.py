"""`variational`: a Gaussian Markov q(x) and the collapsed closed-form bound.

Cundy (2017), *Investigating variational Gaussian process state-space models with Gaussian
likelihood*, after a note by Rasmussen. It maximises

    bound(q(x), Z, θ) + log p(θ)

(see `bound`) over the chain's m, G and L, the inducing inputs and the hyperparameters. Steps on
q(x) are natural gradients, accelerated by L-BFGS. With S the marginal covariances, the inverse
Fisher information maps gradients to

    δm = Cov(x) ∇m,     δG_t = L_t L_tᵀ ∇G_t S_{t-1}⁻¹,     δL_t = L_t Φ(L_tᵀ ∇L_t),

where Φ keeps the lower triangle and halves the diagonal.

It gives up the dependence between x and f, any shape but a Gaussian for x, and all uncertainty
about θ.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.inference.bound import collapsed_bound, fixed_bound
from gpssm_ppl.inference.driver import Problem, Progress
from gpssm_ppl.inference.posterior import Posterior, draw_paths
from gpssm_ppl.inference.step_sizes import INDUCING_STEP
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import StateSpace
from gpssm_ppl.numerics.chain import Chain
from gpssm_ppl.numerics.linalg import gram, invert, matmul, transpose
from gpssm_ppl.numerics.optimise import Climb, Objective, begin, climb, maximise
from gpssm_ppl.numerics.runtime import compiled


class Options(NamedTuple):
    """Cundy and Rasmussen's Gaussian Markov q(x), with the bound in closed form.

    It has converged when 20 iterations gain less than `tolerance` nats for each time step.
    """

    max_iterations: int = 2000
    tolerance: float = 5e-4
    move_inducing: bool = True


def defaults(pooled: bool, resumed: bool) -> dict[str, float]:
    """A pool's members differ by far more than the last nats of their bounds."""
    return {"tolerance": 1e-2} if pooled else {}


class Position(NamedTuple):
    """Everything that is optimised, in unconstrained coordinates."""

    chain: Chain  # with the logarithm of each L's diagonal
    free: dict[str, Any]
    inducing: dict[str, Any]


def to_unconstrained(chain: Chain) -> Chain:
    on_diagonal = np.eye(chain.mean.shape[-1], dtype=bool)
    factor = np.array(chain.factor)
    factor[:, on_diagonal] = np.log(np.maximum(factor[:, on_diagonal], 1e-8))
    return chain._replace(factor=factor)


def to_chain(raw: Chain, batch: Batch) -> Chain:
    identity = jnp.eye(raw.mean.shape[-1])
    factor = jnp.tril(raw.factor, -1) + identity * jnp.exp(identity * raw.factor)
    return Chain(raw.mean, raw.gain * ~batch.first[:, None, None], factor)


@compiled
def natural_gradient(batch: Batch, raw: Chain, gradient: Chain) -> Chain:
    """The inverse Fisher information of q(x) times a gradient."""
    chain = to_chain(raw, batch)
    identity = jnp.eye(raw.mean.shape[-1])
    stretch = jnp.where(identity, chain.factor, 1.0)  # dL / d raw
    relative = matmul(transpose(chain.factor), gradient.factor / stretch)
    previous_precision = invert(jnp.roll(chain.moments().cov, 1, 0))[0]
    return Chain(
        chain.times_cov(gradient.mean[..., None])[..., 0],
        matmul(matmul(gram(chain.factor), gradient.gain), previous_precision),
        matmul(chain.factor, jnp.tril(relative) * (1 - identity / 2)) / stretch,
    )


def objective(position: Position, model: GPSSM, batch: Batch) -> tuple[Array, dict[str, Any]]:
    """The bound plus the log prior, in the data's units, and the quantities on the way to it."""
    values, log_prior = model.constrain(position.free)
    system = model.with_inducing(position.inducing).state_space(values)
    chain = to_chain(position.chain, batch)
    parts, means, factors = collapsed_bound(system, batch, chain)
    bound = parts.total - (batch.observed * jnp.log(model.output_units.scale)).sum()
    found = {"bound": bound, "sites": values | means, "factors": factors, "chain": chain}
    return bound + log_prior, found


objective_and_gradient = compiled(jax.value_and_grad(objective, has_aux=True))


class State(NamedTuple):
    climb: Climb
    progress: Progress = Progress()


def _objective_of(problem: Problem) -> Objective:
    return lambda position: objective_and_gradient(position, *problem.on_device)


def init(rng: np.random.Generator, problem: Problem) -> State:
    start = Position(to_unconstrained(problem.chain), problem.free, problem.model.binding.inducing)
    return State(begin(_objective_of(problem), start, "bound"))


def step(rng: np.random.Generator, state: State, problem: Problem) -> State:
    options, steps = problem.options, problem.steps(state.climb.extra["sites"])

    def precondition(position: Position, _: Any, gradient: Position) -> Position:
        return Position(
            natural_gradient(problem.on_device[1], position.chain, gradient.chain),
            {name: steps[name] * slope for name, slope in gradient.free.items()},
            {n: options.move_inducing * INDUCING_STEP * z for n, z in gradient.inducing.items()},
        )

    tolerance = options.tolerance * problem.batch.length
    now = climb(_objective_of(problem), precondition, state.climb, tolerance)
    note = f"iteration {len(now.trace) - 1}, bound {now.trace[-1]:.1f}"
    return State(now, Progress(note, now.converged or len(now.trace) > options.max_iterations))


def finish(rng: np.random.Generator, state: State, problem: Problem) -> Posterior:
    best, found = state.climb, jax.device_get(state.climb.extra)
    return Posterior.from_point(
        problem.model.with_inducing(best.position.inducing),
        found["sites"],
        draw_paths(found["chain"], problem.batch, rng),
        found["factors"],
        smoother="variational",
        converged=best.converged,
        iterations=len(best.trace) - 1,
        objective_trace=np.array(best.trace),
        diagnostics={"bound": float(found["bound"])},
    )


@compiled
@partial(jax.value_and_grad, has_aux=True)
def _fixed_objective(raw: Chain, system: StateSpace, batch: Batch) -> tuple[Array, Chain]:
    chain = to_chain(raw, batch)
    return fixed_bound(system, batch, chain).total, chain


def infer_states(system: StateSpace, batch: Batch, start: Chain) -> Chain:
    """The q(x) of new data with the model held fixed: Cundy's second mode."""
    return maximise(
        lambda raw: _fixed_objective(raw, system, batch),
        to_unconstrained(start),
        lambda raw, _, gradient: natural_gradient(batch, raw, gradient),
        max_iterations=500,
        tolerance=1e-6 * batch.length,
        label="bound",
    ).extra
