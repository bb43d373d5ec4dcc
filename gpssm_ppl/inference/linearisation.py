"""The model with f, g and the likelihood replaced by Gaussian tangents along a path."""

import jax.numpy as jnp
from jax import Array

from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.likelihoods import StandIn
from gpssm_ppl.models.state_space import (
    Gaussian,
    StateSpace,
    observed_precision,
    or_initial,
    predictive,
    step_inputs,
)
from gpssm_ppl.numerics.chain import Linearised
from gpssm_ppl.numerics.linalg import diagonal, diagonal_matrix, matmul, matvec, transpose

NEIGHBOURHOOD = 0.2  # the sd of the signals over which a likelihood is taken for Gaussian


def local_stand_ins(system: StateSpace, batch: Batch, path: Array) -> StandIn:
    """Gaussian observations that act as the real ones do on states near `path`."""
    mean = system.emission.predict(path)[0]
    near = Gaussian(mean, diagonal_matrix(jnp.full_like(mean, NEIGHBOURHOOD**2)))
    return system.stand_in(near, system.read(batch))[1]


def linearise(
    system: StateSpace, batch: Batch, path: Array, stand_ins: StandIn | None = None
) -> Linearised:
    points = step_inputs(path, batch)
    moved = system.transition.output(points)
    slope = system.transition.slope(points, system.state_dim) * ~batch.first[:, None, None]
    intercept = moved.mean - matvec(slope, jnp.roll(path, 1, 0))
    shift, cov = or_initial(system, batch.first, Gaussian(intercept, moved.cov))
    precision = jnp.eye(system.state_dim) / diagonal(cov)[..., None]

    stand_ins = stand_ins or local_stand_ins(system, batch, path)
    output, readout = system.emission.output(path), system.emission.slope(path, system.state_dim)
    noise = observed_precision(predictive(output, stand_ins).cov, batch.observed)[0]
    weighted = matmul(transpose(readout), noise)
    information = matvec(weighted, stand_ins.target - output.mean + matvec(readout, path))
    return Linearised(slope, shift, precision, matmul(weighted, readout), information)
