"""A move of the hyperparameters and the hidden coordinates together, given the path.

HMC runs on θ and along the fields of `coordinates`, while the coefficients of f and g follow by
`centring`. Given a path v is Gaussian, so to hold its ξ fixed is to integrate it out. It is then
drawn afresh.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from gpssm_ppl.inference.moves import centring, coordinates
from gpssm_ppl.inference.moves.draw import Draw, Move, Outcome, Typical, system_at
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import collapse, log_joint, path_evidence
from gpssm_ppl.numerics import hmc

MOST_STEPS = 16
FIELD_SD = 0.01  # a first guess at how far a field can go


def _shapes(model: GPSSM) -> tuple[Any, Any]:
    return coordinates.field_shape(model), coordinates.level_count(model)


def layout(model: GPSSM, sites: Mapping[str, Any], variances: Draw) -> tuple[Any, Any]:
    free = centring.white_variances(model, variances.free)
    fields = [np.full(shape, FIELD_SD**2) for shape in _shapes(model)]
    v = [value for name, value in free.items() if name not in sites]
    return ({name: value for name, value in free.items() if name in sites}, *fields), v


def move(
    model: GPSSM,
    batch: Batch,
    draw: Draw,
    typical: Typical,
    tuning: hmc.Tuning,
    random: hmc.Randomness,
) -> tuple[Draw, Outcome]:
    hyper = model.hyperparameters()
    moving = {name: value for name, value in draw.free.items() if name in hyper}
    v = {name: value for name, value in draw.free.items() if name not in hyper}
    as_step = ravel_pytree((moving, *map(jnp.zeros, _shapes(model))))[1]

    def advance(white: Draw, step: Array) -> tuple[Draw, Any]:
        changes, field, levels = as_step(tuning.whitener @ step)
        # Half the rise on either side, so that the opposite step undoes the whole.
        (path, free), log_jacobian = coordinates.raised(batch, white, levels / 2), jnp.zeros(())
        free = free | {name: free[name] + change for name, change in changes.items()}
        if field.size:
            path, log_jacobian = coordinates.reexpressed(model, batch, path, field)
            free = coordinates.rescaled(free, field, model.state_dim)
        return coordinates.raised(batch, Draw(path, free), levels / 2), log_jacobian

    def log_density(white: Draw) -> tuple[Array, Draw]:
        free, kernels, log_jacobian = centring.colour(model, white.free, batch, white.path)
        system, log_prior = system_at(model, free, kernels)
        value = log_joint(system, batch, white.path).sum() + log_prior + log_jacobian
        return value, Draw(white.path, free)

    momentum, noise = jnp.split(random.normals, [len(tuning.whitener)])
    start = Draw(draw.path, centring.whiten(model, draw.free, batch, draw.path))
    random = random._replace(normals=momentum)
    run = hmc.leapfrog(log_density, advance, start, draw, random, tuning, MOST_STEPS)
    path, free = hmc.metropolis(run.log_ratio, random, run.end, draw)

    system = model.state_space(model.constrain(free)[0])
    _, means, factors = collapse(path_evidence(system, batch, path, exact=True)[0])
    shocks = ravel_pytree(v)[1](noise)
    v = jax.tree.map(lambda m, f, e: m + jnp.einsum("oij,oj->oi", f, e), means, factors, shocks)
    acceptance = hmc.chance(run.log_ratio)
    return Draw(path, free | v), Outcome(acceptance, acceptance, run.gradients)


MOVE = Move(move, layout, (2.0, 4.0), MOST_STEPS)
