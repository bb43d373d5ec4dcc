"""Outputs from signals. A count's sampler is slow to compile, so one program serves every shape."""

import jax
import numpy as np
from jax import Array

from gpssm_ppl.models.likelihoods import Likelihood
from gpssm_ppl.numerics.runtime import compiled

BLOCK = 4096


@compiled
def _block(likelihoods: Likelihood, seed: Array, signals: Array) -> Array:
    keys = jax.random.split(jax.random.key(seed), BLOCK)
    return jax.vmap(Likelihood.sample)(likelihoods, keys, signals)


def draw_outputs(
    likelihoods: Likelihood | None, signals: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For (draw, ..., output) standardised signals, under a stack with one likelihood a draw.

    A Gaussian likelihood has none: its noise is the emission's, and is in the signals already.
    """
    if likelihoods is None:
        return signals
    likelihoods, rows = jax.device_get(likelihoods), signals.reshape(-1, signals.shape[-1])
    found, each = [], len(rows) // len(signals)
    for begin in range(0, len(rows), BLOCK):
        places = np.minimum(begin + np.arange(BLOCK), len(rows) - 1)
        own = jax.tree.map(lambda leaf, at=places // each: leaf[at], likelihoods)
        found.append(_block(own, rng.integers(2**62), rows[places]))
    return np.concatenate(found)[: len(rows)].reshape(signals.shape)
