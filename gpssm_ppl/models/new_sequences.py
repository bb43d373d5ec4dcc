"""The system for a sequence whose offset is unknown: the offset joins the state, and never moves.

Filters then learn it from the sequence's own history, and forecasts carry what is left in doubt.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from gpssm_ppl.models.state_space import Conditional, Gaussian, StateSpace

UNSEEN = 1e12  # the lengthscale of an argument that a GP ignores


def with_offset_states(system: StateSpace, spread: Array) -> StateSpace:
    """One more state for each output, after the others, with this standard deviation at first."""
    size, count = system.state_dim, len(spread)

    def widened(values: Array, fill: float | Array = 0.0) -> Array:
        extra = jnp.broadcast_to(fill, (*values.shape[:-1], count))
        return jnp.concatenate([values[..., :size], extra, values[..., size:]], -1)

    def lengthened(values: Array, fill: float = 0.0) -> Array:
        return jnp.concatenate([values, jnp.full((count, *values.shape[1:]), fill)])

    def blind(part: Conditional, slopes: float | Array) -> Conditional:
        gp = part.gp and replace(
            part.gp,
            inducing=widened(part.gp.inducing),
            lengthscale=widened(part.gp.lengthscale, UNSEEN),
        )
        return replace(part, matrix=widened(part.matrix, slopes), gp=gp)

    step = blind(system.transition, 0.0)
    arrays = ("inducing", "amplitude", "whitener", "weights", "variance_weights")
    gp = step.gp and replace(
        step.gp,
        lengthscale=lengthened(step.gp.lengthscale, UNSEEN),
        **{name: lengthened(getattr(step.gp, name)) for name in arrays},
    )
    transition = Conditional(
        jnp.concatenate([step.matrix, jnp.eye(count, step.matrix.shape[1], size)]),
        lengthened(step.offset),
        block_diag(step.noise_cov, jnp.zeros((count, count))),
        gp,
        step.known,
    )
    initial = Gaussian(
        lengthened(system.initial.mean), block_diag(system.initial.cov, jnp.diag(spread**2))
    )
    emission = blind(system.emission, jnp.eye(count))
    return system._replace(initial=initial, transition=transition, emission=emission, offsets=None)
