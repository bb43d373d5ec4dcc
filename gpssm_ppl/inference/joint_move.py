"""An exact move of states, f and noises together, for when the process noise is small.

Then x, v and Q pin one another, and updating them in turn hardly moves any. This move changes
variables so that the path follows the parameters θ = (v, log Q, log R):

1. Draw an auxiliary path w = x + s ε.
2. From w, y and constants alone, find a path to linearise about: regress f on w, then take one
   Gauss-Newton step. It must not depend on the current x or θ.
3. With w as one more observation, the linearised model has a Gaussian chain for x at any θ. Write
   x = m(θ) + colour(θ) z. Then z is close to N(0, I) whatever θ is.
4. Run HMC on (z, θ) against p(x, θ, y) N(w | x, s²) |∂x/∂z|, and discard w.

The linearisation only chooses coordinates, so its errors cost acceptance and never exactness.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from gpssm_ppl.inference.chain import Linearised, linearise, run_forward
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import StateSpace, log_joint, path_evidence, step_inputs
from gpssm_ppl.numerics import hmc
from gpssm_ppl.numerics.linalg import diagonal, inverse_factor, matmul, matvec, transpose

NOISES = ("process_noise", "observation_noise")
AUXILIARY_SD = 0.07  # s, standardised
STEPS = 8


class Draw(NamedTuple):
    """The state of a sampler."""

    path: Any
    v: dict[str, Any]
    free: dict[str, Any]


def noises_of(free: dict[str, Any]) -> dict[str, Any]:
    return {name: free[name] for name in NOISES if name in free}


def _inducing_curvature(
    system: StateSpace, batch: Batch, path: Array, tangent: Linearised
) -> Array:
    """The Gauss-Newton precision of v with the states integrated out: a Schur complement."""
    features = system.transition.gp.features(step_inputs(path, batch)) * ~batch.first[:, None]
    size, time, _ = features.shape
    shifts = jnp.einsum("otm,oe->teom", features, jnp.eye(size)).reshape(time, size, -1)
    pulls = diagonal(tangent.precision)[..., None] * shifts
    scores = pulls - jnp.roll(matmul(transpose(tangent.slope), pulls), -1, 0)
    absorbed = jnp.einsum("tei,tej->ij", scores, tangent.posterior().times_cov(scores))
    return jnp.eye(shifts.shape[-1]) + jnp.einsum("tei,tej->ij", shifts, pulls) - absorbed


def move(
    model: GPSSM,
    batch: Batch,
    draw: Draw,
    typical_noises: dict[str, Any],
    tuning: hmc.Tuning,
    random: hmc.Randomness,
) -> tuple[Draw, Array, Array]:
    """The new draw, the acceptance probability, and the gradient in the noises."""
    current = model.state_space(model.values(draw.free))
    noises, unravel = ravel_pytree(noises_of(draw.free))
    cuts = [draw.path.size, draw.path.size + draw.v["v"].size]
    blur, momentum = jnp.split(random.normals, cuts[:1])
    auxiliary = draw.path + AUXILIARY_SD * blur.reshape(draw.path.shape)

    def system_at(noises: dict[str, Any], v: Array) -> tuple[StateSpace, Array]:
        values, log_prior = model.constrain(draw.free | noises)
        fresh = model.state_space(values)
        system = current._replace(
            transition=replace(current.transition, noise_cov=fresh.transition.noise_cov),
            emission=replace(current.emission, noise_cov=fresh.emission.noise_cov),
        )
        return system.given(draw.v | {"v": v}), log_prior - (v**2).sum() / 2

    def tangent_at(system: StateSpace, path: Array) -> Linearised:
        tangent = linearise(system, batch, path)
        return tangent._replace(
            seen=tangent.seen + jnp.eye(model.state_dim) / AUXILIARY_SD**2,
            information=tangent.information + auxiliary / AUXILIARY_SD**2,
        )

    typical = system_at(typical_noises, jnp.zeros_like(draw.v["v"]))[0]
    blurred_cov = typical.transition.noise_cov + 2 * AUXILIARY_SD**2 * jnp.eye(model.state_dim)
    blurred = typical._replace(transition=replace(typical.transition, noise_cov=blurred_cov))
    regressed = path_evidence(blurred, batch, auxiliary, exact=True)[0]["v"].collapse()[1]
    typical = system_at(typical_noises, regressed)[0]
    tangent = tangent_at(typical, auxiliary)
    anchor = tangent.posterior().mean
    v_whitener = inverse_factor(_inducing_curvature(typical, batch, anchor, tangent))[0].T
    whitener = tuning.whitener()

    def log_density(position: Array) -> tuple[Array, Draw]:
        z, v_step, noise_step = jnp.split(position, cuts)
        v = draw.v["v"] + (v_whitener @ v_step).reshape(draw.v["v"].shape)
        moved_noises = unravel(noises + whitener @ noise_step)
        system, log_prior = system_at(moved_noises, v)
        shift, gain, factor = tangent_at(system, anchor).conditionals()
        shocks = shift + matvec(factor, z.reshape(shift.shape))
        path = run_forward(gain, shocks[..., None])[..., 0]
        value = log_joint(system, batch, path).sum() + log_prior + jnp.log(diagonal(factor)).sum()
        value -= ((auxiliary - path) ** 2).sum() / (2 * AUXILIARY_SD**2)
        return value, Draw(path, draw.v | {"v": v}, draw.free | moved_noises)

    z = tangent_at(current.given(draw.v), anchor).posterior().whiten(draw.path)
    start = jnp.zeros_like(momentum).at[: z.size].set(z.ravel())
    result = hmc.transition(
        log_density, start, momentum, random.uniforms, jnp.exp(tuning.log_step), STEPS
    )
    # Where rounding has broken the coordinates themselves, stay put.
    sound = jnp.isfinite(result.extra.path).all()
    moved = jax.tree.map(lambda new, old: jnp.where(sound, new, old), result.extra, draw)
    return moved, result.acceptance, tuning.unwhitened(result.gradient[cuts[1] :])
