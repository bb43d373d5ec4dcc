"""The model's states and outputs as NumPyro distributions, in the data's units.

A whole path is one site. Drawing it is a loop, but its density is computed for all times at once.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints

from gpssm_ppl.models.batch import Batch, Units
from gpssm_ppl.models.likelihoods import Likelihood
from gpssm_ppl.models.state_space import (
    Conditional,
    Gaussian,
    StateSpace,
    log_independent,
    log_normal,
    or_initial,
    step_inputs,
    with_inputs,
)
from gpssm_ppl.numerics.linalg import cholesky, matvec


def output_given(part: Conditional, points: Array, residual: Array | None) -> Gaussian:
    """N(mean + A v + √B residual, noise), or N(mean + A v, B + noise) with no residual."""
    if residual is None:
        return part.output(points)
    mean, variance = part.predict(points)
    return Gaussian(mean + jnp.sqrt(variance + 1e-300) * residual, part.noise_cov)


class TimeSeriesDistribution(Distribution):
    """A distribution over (time, channel) arrays, given by its standardised form."""

    arg_constraints: ClassVar[dict] = {}
    support = constraints.independent(constraints.real, 2)
    has_rsample = True
    pytree_data_fields = ("parts", "units", "counted")

    def __init__(self, parts: Any, units: Units, counted: Array) -> None:
        self.parts, self.units, self.counted = parts, units, counted
        super().__init__(event_shape=counted.shape, validate_args=False)

    def from_noise(self, noise: Array) -> Array:
        raise NotImplementedError

    def standardised_log_prob(self, value: Array) -> Array:
        raise NotImplementedError

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        draw = jnp.vectorize(self.from_noise, signature="(t,c)->(t,c)")
        return self.units.restore(draw(jax.random.normal(key, self.shape(sample_shape))))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        density = jnp.vectorize(self.standardised_log_prob, signature="(t,c)->()")
        log_scale = (self.counted * jnp.log(self.units.scale)).sum()
        return density(self.units.standardise(value)) - log_scale


class StatePath(TimeSeriesDistribution):
    """p(x | v), or p(x | v, f) given f's residuals. `parts` is (system, batch, residual)."""

    parts: tuple[StateSpace, Batch, Array | None]

    def from_noise(self, noise: Array) -> Array:
        system, batch, residual = self.parts

        def step(state: Array, row: tuple) -> tuple[Array, Array]:
            drive, first, shock, deviation = row
            moved = output_given(system.transition, with_inputs(state, drive), deviation)
            mean, cov = or_initial(system, first, moved)
            state = mean + matvec(cholesky(cov), shock)
            return state, state[0]

        rows = (batch.drive, batch.first, noise, residual)
        return jax.lax.scan(step, jnp.zeros_like(noise[:1]), rows)[1]

    def standardised_log_prob(self, value: Array) -> Array:
        system, batch, residual = self.parts
        moved = output_given(system.transition, step_inputs(value, batch), residual)
        return (batch.real * log_independent(value, or_initial(system, batch.first, moved))).sum()


class Outputs(TimeSeriesDistribution):
    """Independent Gaussian rows whose density leaves out the entries that are not `counted`."""

    parts: Gaussian

    def from_noise(self, noise: Array) -> Array:
        return self.parts.mean + matvec(cholesky(self.parts.cov), noise)

    def standardised_log_prob(self, value: Array) -> Array:
        return log_normal(jnp.where(self.counted, value, 0.0), self.parts, self.counted).sum()


class LikelihoodOutputs(TimeSeriesDistribution):
    """Rows of any other likelihood. `parts` is that and the standardised signal."""

    has_rsample = False
    parts: tuple[Likelihood, Array]

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        likelihood, signal = self.parts
        return likelihood.sample(key, jnp.broadcast_to(signal, self.shape(sample_shape)))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        likelihood, signal = self.parts
        return likelihood.log_prob(signal, value, self.counted).sum((-2, -1))
