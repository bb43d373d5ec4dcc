"""One Hamiltonian Monte Carlo transition, for use inside a Gibbs sweep (Neal 2011).

The position is in coordinates that the caller has whitened, so the mass matrix is I.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.numerics.linalg import inverse_factor


class Randomness(NamedTuple):
    normals: Any  # the momentum, and any that the caller needs
    uniforms: Any  # two: for the step's jitter and for the Metropolis test


def randomness(rng: np.random.Generator, shape: tuple[int, ...], normals: int) -> Randomness:
    return Randomness(rng.standard_normal((*shape, normals)), rng.random((*shape, 2)))


class Transition(NamedTuple):
    position: Array
    extra: Any  # what the log density returned there, beside its value
    gradient: Array
    acceptance: Array  # the probability, whatever the outcome


def transition(
    log_density: Callable[[Array], tuple[Array, Any]],
    position: Array,
    momentum: Array,
    uniforms: Array,
    step_size: Array,
    steps: int,
) -> Transition:
    """Leapfrog and a Metropolis test. The step is jittered, against cycles."""
    size = step_size * (0.7 + 0.6 * uniforms[0])

    # The first pass has length zero and only evaluates the start, so that the gradient is
    # compiled once.
    def leap(carry: tuple, length: Array) -> tuple[tuple, tuple]:
        position, momentum, gradient = carry
        momentum += length / 2 * gradient
        position += length * momentum
        (value, extra), gradient = jax.value_and_grad(log_density, has_aux=True)(position)
        momentum += length / 2 * gradient
        energy = (momentum**2).sum() / 2 - value
        return (position, momentum, gradient), (energy, (position, extra, gradient))

    start = position, momentum, jnp.zeros_like(position)
    energy, visited = jax.lax.scan(leap, start, size * (jnp.arange(steps + 1) > 0))[1]
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(energy[0] - energy[-1], 0.0)))
    accepted = uniforms[1] < acceptance
    position, extra, gradient = jax.tree.map(lambda a: jnp.where(accepted, a[-1], a[0]), visited)
    return Transition(position, extra, gradient, acceptance)


class Tuning(NamedTuple):
    """A step size, and the gradient's second moment, which is the mean curvature."""

    log_step: Any
    curvature: Any

    def _mass(self) -> Array:
        """The curvature with its correlations shrunk, as few gradients estimate them."""
        return 0.7 * self.curvature + 0.3 * jnp.diag(jnp.diag(self.curvature))

    def whitener(self) -> Array:
        """W with Wᵀ mass W = I."""
        return inverse_factor(self._mass())[0].T

    def unwhitened(self, gradient: Array) -> Array:
        """A gradient in whitened coordinates, times W⁻ᵀ = mass W."""
        return self._mass() @ self.whitener() @ gradient

    def adapted(self, acceptance: Array, gradient: Array, rate: float) -> "Tuning":
        """After one more transition. A rate of zero changes nothing."""
        # The huge gradients of early warm-up must not be remembered for long.
        limit = 3 * jnp.sqrt(jnp.diag(self.curvature))
        gradient = jnp.clip(jnp.nan_to_num(gradient), -limit, limit)
        target = jnp.outer(gradient, gradient) + 0.1 * jnp.eye(len(gradient))
        return Tuning(
            jnp.minimum(self.log_step + 4 * rate * (acceptance - 0.75), 0.0),
            self.curvature + rate * (target - self.curvature),
        )
