"""How a forecast's trajectories take a step: sampled, or by Gaussian moments.

A sampled trajectory x follows the model exactly. Bumps of observation noise around such
trajectories make a poor density when that noise is small, so each also carries a Gaussian
N(m, P) of which x is a draw. The Gaussian moves by f's tangent at x:

    m' = f(x) + J (m - x) + tr(f'' P),     P' = J P Jᵀ + B + Q.

Where f bends too much across P, the Gaussian is first cut down to a share κ of its covariance,
by a Brownian bridge towards x, which leaves the mixture of all the Gaussians as it was:

    m ← x + κ (m - x) + √(κ (1 - κ)) P^½ ε,     P ← κ P.

On a linear model nothing is cut, and all paths share one component, the Kalman forecast.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gpssm_ppl.inference.gaussian_filter import Rule, regression_gain
from gpssm_ppl.models.state_space import Conditional, Gaussian, with_inputs
from gpssm_ppl.numerics.linalg import cholesky, diagonal, matmul, matvec, sandwich

BEND = 0.15  # the tangent may miss f by this share of the component's standard deviation
PROBE = 1.5  # in standard deviations: how far from m the miss is measured


class Paths(NamedTuple):
    value: Array  # (path, size)
    component: Gaussian  # one for each path, or one for all


def begin(state: Gaussian, noise: Array, shared: bool) -> Paths:
    """Paths from one Gaussian, for (path, state) noise. Each has its own copy unless `shared`."""
    copies = 1 if shared else len(noise)
    component = jax.tree.map(lambda a: jnp.broadcast_to(a, (copies, *a.shape)), state)
    return Paths(state.mean + matvec(cholesky(state.cov), noise), component)


def advance_samples(
    part: Conditional, paths: Paths, drive: Array, noise: Array
) -> tuple[Paths, Gaussian, Array]:
    """Push paths through f or g. `noise` is (path, 2 × state + output).

    With the new paths come the Gaussians that they left, as cut, and the covariance with those.
    """
    x, (mean, cov) = paths
    size = x.shape[-1]
    probe, bridge, shock = jnp.split(noise, [size, 2 * size], -1)
    if part.is_linear:
        slope, noise_cov = part.matrix[:, :size], part.noise_cov
        moved = Gaussian(part.linear(with_inputs(mean, drive)), sandwich(slope, cov) + noise_cov)
        value = part.linear(with_inputs(x, drive)) + matvec(cholesky(noise_cov), shock)
        return Paths(value, moved), paths.component, matmul(slope, cov)

    def mean_at(states: Array) -> Array:
        return part.predict(with_inputs(states, drive))[0]

    root = cholesky(cov)
    offset = PROBE * matvec(root, jnp.sign(probe))
    # The cut must not depend on x, or x would no longer be a draw of its component.
    centre, rise = jax.jvp(mean_at, (mean,), (offset,))
    up, down = mean_at(mean + offset) - centre - rise, mean_at(mean - offset) - centre + rise
    miss = jnp.maximum(abs(up), abs(down))
    # The miss scales as κ: solve (κ miss)² = BEND² (κ spread + noise) for each output.
    half, fresh = BEND * (rise / PROBE) ** 2 / 2, diagonal(part.noise_cov)
    shares = BEND * (half + jnp.sqrt(half**2 + miss**2 * fresh)) / (miss**2 + 1e-300)
    share = jnp.minimum(jnp.where(miss == 0, 1.0, shares).min(-1, keepdims=True), 1.0)
    gap = share * (mean - x) + jnp.sqrt(share * (1 - share)) * matvec(root, bridge)
    cov = share[..., None] * cov
    lift = share * (up + down) / PROBE**2  # tangents at draws miss E f by tr(f'' P)
    output, slope = part.output(with_inputs(x, drive)), part.slope(with_inputs(x, drive), size)
    moved = Gaussian(output.mean + lift + matvec(slope, gap), sandwich(slope, cov) + output.cov)
    value = output.mean + matvec(cholesky(output.cov), shock)
    return Paths(value, moved), Gaussian(x + gap, cov), matmul(slope, cov)


def advance_moments(
    rule: Rule, part: Conditional, paths: Paths, drive: Array, noise: Array
) -> Paths:
    """Push the one Gaussian that the paths share, and draw each path's value given its last."""
    state = jax.tree.map(lambda leaf: leaf[0], paths.component)
    output, cross_cov = rule(part, state, drive)
    gain = regression_gain(cross_cov, state.cov)
    shock = matvec(cholesky(output.cov - sandwich(gain, state.cov)), noise[:, -len(output.mean) :])
    value = output.mean + matvec(gain, paths.value - state.mean) + shock
    return Paths(value, jax.tree.map(lambda leaf: leaf[None], output))
