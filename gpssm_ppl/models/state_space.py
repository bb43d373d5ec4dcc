"""A GP-SSM at fixed hyperparameters, in standardised units, and its densities.

    x_0 ~ initial,     x_t | x_{t-1} ~ transition(x_{t-1}, drive_t),     y_t | x_t ~ emission(x_t)

Transition and emission have one form: a mean function, plus a sparse GP, plus Gaussian noise.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from gpssm_ppl.models.batch import Batch, Units
from gpssm_ppl.numerics.linalg import diagonal, diagonal_matrix, invert, matvec
from gpssm_ppl.numerics.sparse_gp import Evidence, SparseGP, point_evidence


class Gaussian(NamedTuple):
    mean: Any
    cov: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KnownMean:
    """A user's function of state and input, which works in the data's units."""

    function: Callable[[Array, Array], Array] = field(metadata={"static": True})
    units: Units  # of the state followed by the inputs
    state_dim: int = field(metadata={"static": True})

    def __call__(self, points: Array) -> Array:
        x, u = jnp.split(self.units.restore(points), [self.state_dim], -1)
        state_units = Units(*(part[: self.state_dim] for part in self.units))
        return state_units.standardise(jax.vmap(self.function)(x, u))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conditional:
    """output = matrix a + offset + known(a) + gp(a) + N(0, noise_cov), at (point, input) points."""

    matrix: Array
    offset: Array
    noise_cov: Array
    gp: Any = None  # a SparseGP; a linear emission has none
    known: KnownMean | None = None

    def prior_mean(self, points: Array) -> Array:
        linear = matvec(self.matrix, points) + self.offset
        return linear if self.known is None else linear + self.known(points)

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Mean and variance of the function, without the noise."""
        mean = self.prior_mean(points)
        if self.gp is None:
            return mean, jnp.zeros_like(mean)
        deviation, variance = self.gp.predict(points)
        return mean + deviation, variance

    def output(self, points: Array) -> Gaussian:
        """The output's distribution at each point, with the function integrated out."""
        mean, variance = self.predict(points)
        return Gaussian(mean, self.noise_cov + diagonal_matrix(variance))

    def slope(self, points: Array, state_dim: int) -> Array:
        """∂ mean / ∂ state: (point, output, state)."""

        def along(direction: Array) -> Array:
            tangent = jnp.broadcast_to(direction, points.shape)
            return jax.jvp(lambda at: self.predict(at)[0], (points,), (tangent,))[1]

        return jax.vmap(along, out_axes=2)(jnp.eye(state_dim, points.shape[-1]))


class StateSpace(NamedTuple):
    initial: Gaussian
    transition: Conditional
    emission: Conditional

    @property
    def state_dim(self) -> int:
        return self.initial.mean.shape[-1]

    @property
    def functions(self) -> dict[str, Conditional]:
        """The parts that have a GP, by the name of their inducing values' site."""
        parts = {"v": self.transition, "emission_v": self.emission}
        return {site: part for site, part in parts.items() if part.gp is not None}

    def given(self, means: dict[str, Any], covs: dict[str, Any] | None = None) -> Self:
        """With each GP's inducing values Gaussian, or at their means if there are no `covs`."""
        parts = {}
        for site, part in self.functions.items():
            gp: SparseGP = part.gp.given(means[site], covs[site] if covs else None)
            parts["transition" if site == "v" else "emission"] = replace(part, gp=gp)
        return self._replace(**parts)  # type: ignore[arg-type]


def with_inputs(states: Array, drive: Array) -> Array:
    """a = [x, u], where the inputs may be one row for all the states."""
    inputs = jnp.broadcast_to(drive, (*states.shape[:-1], drive.shape[-1]))
    return jnp.concatenate([states, inputs], -1)


def step_inputs(states: Array, batch: Batch) -> Array:
    """The transition's argument for the step into each time; meaningless where `first`."""
    return with_inputs(jnp.roll(states, 1, 0), batch.drive)


def or_initial(system: StateSpace, first: Array, step: Gaussian) -> Gaussian:
    """The first state's prior where a sequence begins, and `step` elsewhere."""
    return Gaussian(
        jnp.where(first[..., None], system.initial.mean, step.mean),
        jnp.where(first[..., None, None], system.initial.cov, step.cov),
    )


def observed_precision(cov: Array, observed: Array) -> tuple[Array, Array]:
    """The precision of the observed entries, zero elsewhere, and their log det(2π cov)."""
    both = observed[..., :, None] & observed[..., None, :]
    precision, log_det = invert(jnp.where(both, cov, jnp.eye(cov.shape[-1])))
    return precision * both, log_det + observed.sum(-1) * jnp.log(2 * jnp.pi)


def log_normal(value: Array, density: Gaussian, observed: Array) -> Array:
    """The log marginal density of the observed entries."""
    precision, log_det = observed_precision(density.cov, observed)
    error = value - density.mean
    return -(log_det + (error * matvec(precision, error)).sum(-1)) / 2


def log_independent(value: Array, density: Gaussian) -> Array:
    """The log density under a diagonal covariance, which every state's prior has."""
    variance = diagonal(density.cov)
    return -(jnp.log(2 * jnp.pi * variance) + (value - density.mean) ** 2 / variance).sum(-1) / 2


def log_joint(system: StateSpace, batch: Batch, states: Array) -> Array:
    """log p(x, y | v) at each time, padding included."""
    prior = or_initial(system, batch.first, system.transition.output(step_inputs(states, batch)))
    likelihood = log_normal(batch.y, system.emission.output(states), batch.observed)
    return log_independent(states, prior) + likelihood


def path_evidence(
    system: StateSpace, batch: Batch, states: Array, *, exact: bool, weight: Any = 1.0
) -> tuple[dict[str, Evidence], Array]:
    """log p(x, y | v) for one path: each GP's evidence, and the part that no v touches."""
    weight = jnp.broadcast_to(weight, batch.first.shape)
    problems = {
        "v": (step_inputs(states, batch), states, ~batch.first[:, None]),
        "emission_v": (states, batch.y, batch.observed),
    }
    evidence = {}
    for site, part in system.functions.items():
        points, targets, counted = problems[site]
        evidence[site] = point_evidence(
            part.gp,
            points,
            targets - part.prior_mean(points),
            counted * weight[:, None],
            diagonal(part.noise_cov),
            exact=exact,
        )
    rest = (batch.first & batch.real) * log_independent(states, system.initial)
    if system.emission.gp is None:
        rest += log_normal(batch.y, system.emission.output(states), batch.observed)
    return evidence, (weight * rest).sum()


def collapse(evidence: dict[str, Evidence]) -> tuple[Array, dict[str, Array], dict[str, Array]]:
    """The log marginal over every GP's v, and each one's posterior mean and covariance factor."""
    total, means, factors = jnp.zeros(()), {}, {}
    for site, part in evidence.items():
        log_marginal, means[site], factors[site] = part.collapse()
        total += log_marginal
    return total, means, factors
