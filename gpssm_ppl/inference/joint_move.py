"""An exact move of states, f and noises together, for when the process noise is small.

Then x, v and Q pin one another, and updating them in turn hardly moves any. This move changes
variables so that the path follows the parameters θ, which are v and every hyperparameter
but those of the kernels:

1. Draw an auxiliary path w = x + s ε.
2. From w, y and constants alone, find a path to linearise about: regress f on w, then take one
   Gauss-Newton step. It must not depend on the current x or θ.
3. With w as one more observation, the linearised model has a Gaussian chain for x at any θ. Write
   x = m(θ) + colour(θ) z. Then z is close to N(0, I) whatever θ is.
4. Run HMC on (z, θ) against p(x, θ, y) N(w | x, s²) |∂x/∂z|, and discard w.

The linearisation only chooses coordinates, so its errors cost acceptance and never exactness.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from gpssm_ppl.inference.linearisation import linearise, local_stand_ins
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.sites import MEAN_SD
from gpssm_ppl.models.state_space import StateSpace, log_joint, path_evidence, step_inputs
from gpssm_ppl.numerics import hmc
from gpssm_ppl.numerics.chain import Linearised, run_forward
from gpssm_ppl.numerics.linalg import diagonal, inverse_factor, matmul, matvec, transpose

AUXILIARY_SD = 0.07  # s, standardised
STEPS = 8


class Draw(NamedTuple):
    """The state of a sampler."""

    path: Any
    v: dict[str, Any]
    free: dict[str, Any]


def split(sites: Mapping[str, Any], free: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The moving sites that shift f's mean, whose curvature is computed, and the others, whose
    curvature is learned in warm-up.
    """
    roles = {name: sites[name].role for name in free if name != "emission_v"}
    return (
        {name: free[name] for name, role in roles.items() if role in ("linear mean", "mean")},
        {name: free[name] for name, r in roles.items() if r in ("noise", "readout", "likelihood")},
    )


def _curvature(shifts: Array, tangent: Linearised) -> Array:
    """The Gauss-Newton precision, with the states integrated out, of parameters that move each
    step's mean by (time, state, parameter) `shifts`: a Schur complement.
    """
    pulls = diagonal(tangent.precision)[..., None] * shifts
    scores = pulls - jnp.roll(matmul(transpose(tangent.slope), pulls), -1, 0)
    absorbed = jnp.einsum("tei,tej->ij", scores, tangent.posterior().times_cov(scores))
    return jnp.einsum("tei,tej->ij", shifts, pulls) - absorbed


def move(
    model: GPSSM,
    batch: Batch,
    draw: Draw,
    typical_free: dict[str, Any],
    tuning: hmc.Tuning,
    random: hmc.Randomness,
) -> tuple[Draw, Array, Array]:
    """The new draw, the acceptance probability, and the gradient in the tuned sites."""
    current, sites = model.state_space(model.values(draw.free)), model.hyperparameters()
    shifting, tuned = split(sites, draw.free)
    (where, as_shifting), (others, as_tuned) = map(ravel_pytree, ((draw.v["v"], shifting), tuned))
    cuts = [draw.path.size, draw.path.size + len(where)]
    blur, momentum = jnp.split(random.normals, cuts[:1])
    auxiliary = draw.path + AUXILIARY_SD * blur.reshape(draw.path.shape)

    def system_at(moved: dict[str, Any], v: Array) -> tuple[StateSpace, Array]:
        values, log_prior = model.constrain(draw.free | moved)
        fresh = model.state_space(values)
        system = fresh._replace(  # the kernels stand still, and need no new factors
            transition=replace(fresh.transition, gp=current.transition.gp),
            emission=replace(fresh.emission, gp=current.emission.gp),
        )
        return system.given(draw.v | {"v": v}), log_prior - (v**2).sum() / 2

    typical_shifting, typical_tuned = split(sites, typical_free)
    typical = system_at(typical_shifting | typical_tuned, jnp.zeros_like(draw.v["v"]))[0]
    blurred_cov = typical.transition.noise_cov + 2 * AUXILIARY_SD**2 * jnp.eye(model.state_dim)
    blurred = typical._replace(transition=replace(typical.transition, noise_cov=blurred_cov))
    regressed = path_evidence(blurred, batch, auxiliary, exact=True)[0]["v"].collapse()[1]
    typical = system_at(typical_shifting | typical_tuned, regressed)[0]
    stand_ins = typical.likelihood and local_stand_ins(typical, batch, auxiliary)

    def tangent_at(system: StateSpace, path: Array) -> Linearised:
        tangent = linearise(system, batch, path, stand_ins)
        return tangent._replace(
            seen=tangent.seen + jnp.eye(model.state_dim) / AUXILIARY_SD**2,
            information=tangent.information + auxiliary / AUXILIARY_SD**2,
        )

    tangent = tangent_at(typical, auxiliary)
    anchor = tangent.posterior().mean
    points = step_inputs(anchor, batch)
    flat, unravel = ravel_pytree(typical_shifting)
    by_mean = jax.jacfwd(
        lambda flat: system_at(typical_tuned | unravel(flat), regressed)[0].transition.prior_mean(
            points
        )
    )(flat)
    by_v = jnp.einsum(
        "otm,oe->teom", typical.transition.gp.features(points), jnp.eye(model.state_dim)
    )
    shifts = jnp.concatenate([by_v.reshape(*anchor.shape, -1), by_mean], -1)
    spreads = {n: MEAN_SD if sites[n].role == "linear mean" else 1.0 for n in shifting}
    priors = (
        jnp.ones_like(regressed),
        {n: jnp.full_like(shifting[n], sd**-2) for n, sd in spreads.items()},
    )
    curvature = _curvature(shifts * ~batch.first[:, None, None], tangent)
    shifting_whitener = inverse_factor(curvature + jnp.diag(ravel_pytree(priors)[0]))[0].T
    whitener = tuning.whitener()

    def log_density(position: Array) -> tuple[Array, Draw]:
        z, shifting_step, tuned_step = jnp.split(position, cuts)
        v, moved = as_shifting(where + shifting_whitener @ shifting_step)
        moved |= as_tuned(others + whitener @ tuned_step)
        system, log_prior = system_at(moved, v)
        shift, gain, factor = tangent_at(system, anchor).conditionals()
        shocks = shift + matvec(factor, z.reshape(shift.shape))
        path = run_forward(gain, shocks[..., None])[..., 0]
        value = log_joint(system, batch, path).sum() + log_prior + jnp.log(diagonal(factor)).sum()
        value -= ((auxiliary - path) ** 2).sum() / (2 * AUXILIARY_SD**2)
        return value, Draw(path, draw.v | {"v": v}, draw.free | moved)

    z = tangent_at(current.given(draw.v), anchor).posterior().whiten(draw.path)
    start = jnp.zeros_like(momentum).at[: z.size].set(z.ravel())
    result = hmc.transition(
        log_density, start, momentum, random.uniforms, jnp.exp(tuning.log_step), STEPS
    )
    # Where rounding has broken the coordinates themselves, stay put.
    sound = jnp.isfinite(result.extra.path).all()
    moved = jax.tree.map(lambda new, old: jnp.where(sound, new, old), result.extra, draw)
    return moved, result.acceptance, tuning.unwhitened(result.gradient[cuts[1] :])
