"""Conditional sequential Monte Carlo with ancestor sampling.

Lindsten, Jordan and Schön (2014), *Particle Gibbs with ancestor sampling*. One sweep is a Markov
kernel on whole paths that leaves

    p(x_0) Π_t N(x_t | m(x_{t-1}), V(x_{t-1})) exp(potential(x_{t-1})) p(y_t | x_t)

invariant. The exact posterior has V = B + Q and no potential. Frigola's q*(x) has V = Q and the
potential -½ tr(Q⁻¹ Var f). Particles are proposed given the coming observation, and ancestors are
chosen by its predictive density. With a linear emission that is the fully adapted filter. With a
GP emission the proposal uses g's tangent, with another likelihood each particle's own Gaussian
stand-in, and weights correct for both.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.state_space import (
    Conditional,
    Gaussian,
    StateSpace,
    log_normal,
    observed_precision,
    predictive,
    with_inputs,
)
from gpssm_ppl.numerics.linalg import cholesky, diagonal, matmul, matvec, transpose


class Randomness(NamedTuple):
    """All that a sweep needs, drawn beforehand: in a loop, drawing would be the main cost."""

    shocks: Any  # (time, particle, state + output)
    uniforms: Any  # (time + 1, particle)


def randomness(
    rng: np.random.Generator, shape: tuple[int, ...], state_dim: int, particles: int
) -> Randomness:
    """For outputs of shape (..., time, output)."""
    *chains, time, outputs = shape
    return Randomness(
        rng.standard_normal((*chains, time, particles, state_dim + outputs)),
        rng.random((*chains, time + 1, particles)),
    )


def _factor(
    part: Conditional, points: Array, exact: bool, counted: Array
) -> tuple[Gaussian, Array]:
    """The output's Gaussian at each point, and the log potential that comes with it."""
    if exact:
        return part.output(points), jnp.zeros(len(points))
    mean, variance = part.predict(points)
    cov = jnp.broadcast_to(part.noise_cov, (len(points), *part.noise_cov.shape))
    return Gaussian(mean, cov), -(counted * variance / diagonal(part.noise_cov)).sum(-1) / 2


def choose(log_weights: Array, uniforms: Array) -> Array:
    """Indices drawn by inverting the weights' distribution function."""
    count = len(log_weights)
    totals = jnp.tri(count) @ jnp.exp(log_weights - log_weights.max())
    return (uniforms[..., None] * totals[-1] > totals[:-1]).sum(-1)


def traced_back(particles: Array, ancestors: Array, last: Array) -> Array:
    """The path of the particle `last` and its ancestors."""

    def step(index: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return row[1][index], row[0][index]

    return jax.lax.scan(step, last, (particles, ancestors), reverse=True)[1]


def sweep(
    system: StateSpace,
    batch: Batch,
    reference: Array,
    random: Randomness,
    *,
    exact: bool,
    before: Array | None = None,
) -> Array:
    """A new path given the last one, which is kept as particle 0.

    Given the state `before` it, the batch is a window of a longer path, and its last state stays.
    """
    size, emission, gaussian = system.state_dim, system.emission, system.likelihood is None

    def step(carry: tuple[Array, Array], inputs: tuple) -> tuple[tuple, tuple]:
        particles, log_weights = carry
        row, reading, kept, shocks, uniforms = inputs
        moved, potential = _factor(
            system.transition, with_inputs(particles, row.drive), exact, ~row.first
        )
        mean = jnp.where(row.first, system.initial.mean, moved.mean)
        variance = jnp.where(row.first, diagonal(system.initial.cov), diagonal(moved.cov))
        log_weights += potential

        # target ≈ N(expected + slope (x - mean), noise): exact if linear and Gaussian.
        (expected, noise), _ = _factor(emission, mean, exact or not gaussian, row.observed)
        slope = emission.slope(mean, size)
        cross_cov = slope * variance[:, None]
        spread = matmul(cross_cov, transpose(slope))
        ahead, stand_in = system.stand_in(Gaussian(expected, spread + noise), reading)
        target = jnp.broadcast_to(stand_in.target, expected.shape)
        noise = predictive(Gaussian(expected, noise), stand_in).cov
        gain = matmul(transpose(cross_cov), observed_precision(spread + noise, row.observed)[0])
        surplus = log_normal(target, Gaussian(expected, spread + noise), row.observed) - ahead

        ancestors = choose(log_weights + ahead, uniforms)
        reaching = -(jnp.log(variance) + (kept - mean) ** 2 / variance).sum(-1) / 2
        ancestors = ancestors.at[0].set(choose(log_weights + reaching, uniforms[0]))
        chosen = mean, variance, expected, noise, slope, gain, target, surplus
        mean, variance, expected, noise, slope, gain, target, surplus = (
            part[ancestors] for part in chosen
        )

        # Draw (x, y) from the prior and move x by the gain times the surprise (Matheron's rule).
        deviation = jnp.sqrt(variance) * shocks[:, :size]
        imagined = expected + matvec(slope, deviation) + matvec(cholesky(noise), shocks[:, size:])
        particles = (mean + deviation + matvec(gain, target - imagined)).at[0].set(kept)

        log_weights = jnp.zeros_like(log_weights)
        if not gaussian:
            log_weights = system.log_likelihood(row, particles) + surplus
        elif emission.gp is not None:
            output, potential = _factor(emission, particles, exact, row.observed)
            log_weights = log_normal(target, output, row.observed) + potential
        if not gaussian or emission.gp is not None:
            tangent = Gaussian(expected + matvec(slope, particles - mean), noise)
            log_weights -= log_normal(target, tangent, row.observed)
        return (particles, log_weights), (particles, ancestors)

    count = random.uniforms.shape[1]
    start = jnp.zeros((count, size)) + (0.0 if before is None else before), jnp.zeros(count)
    rows = (batch, system.read(batch), reference, random.shocks, random.uniforms[:-1])
    (_, log_weights), history = jax.lax.scan(step, start, rows)
    last = choose(log_weights, random.uniforms[-1, 0]) * (before is None)
    return traced_back(history[0], history[1], last)
