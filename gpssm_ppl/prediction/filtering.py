"""Filtering new data under each of a posterior's systems."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gpssm_ppl.inference.gaussian_filter import Rule, run_filter
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.state_space import Gaussian, StateSpace
from gpssm_ppl.numerics.runtime import compiled

CHUNK = 32  # rows filtered by one call, so that one compilation serves every length


class Chunk(NamedTuple):
    state: Gaussian  # given the outputs up to each time
    log_likelihood: Any


@compiled(static_argnames="rule")
def _filter_chunk(rule: Rule, systems: StateSpace, rows: Batch, before: Gaussian) -> Chunk:
    found = jax.vmap(lambda system, state: run_filter(rule, system, rows, state))(systems, before)
    return Chunk(found.state, found.log_likelihood)


def filter_chunks(
    rule: Rule, systems: StateSpace, batch: Batch, before: Gaussian | None = None
) -> Iterator[Chunk]:
    """The filter's results for successive stretches of time, as (system, time, ...) arrays."""
    before = jax.device_get(before or systems.initial)
    for begin in range(0, len(batch.y), CHUNK):
        rows = batch.rows(slice(begin, begin + CHUNK))
        padded = jax.device_get(_filter_chunk(rule, systems, rows.padded(CHUNK), before))
        filtered = at_times(padded, slice(len(rows.y)))
        if not np.isfinite(filtered.state.mean).all():
            raise FloatingPointError(
                "The filter diverged: the fitted model explodes on these data."
            )
        before = at_times(filtered.state, -1)
        yield filtered


def at_times(tree: Any, times: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[:, times], tree)


def square_root(cov: np.ndarray) -> np.ndarray:
    """A factor of covariances that may be singular."""
    values, vectors = np.linalg.eigh(cov)
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :]


def filtered_draws(
    rule: Rule, systems: StateSpace, batch: Batch, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """Standardised (draw, time, state) draws of each state given the outputs up to its time."""
    pieces = []
    for filtered in filter_chunks(rule, systems, batch):
        mean, cov = filtered.state
        owner = np.arange(draws) % len(mean)
        noise = rng.standard_normal((draws, *mean.shape[1:]))
        pieces.append(mean[owner] + np.einsum("dtij,dtj->dti", square_root(cov)[owner], noise))
    return np.concatenate(pieces, 1)
