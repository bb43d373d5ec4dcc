"""From a model's start to what backends begin with: free coordinates and a Gaussian path."""

import jax
import numpy as np
from jax import Array

from gpssm_ppl.inference.gaussian_filter import Rule, quadrature, run_filter, smooth
from gpssm_ppl.inference.linearisation import linearise
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.binding import Start, fingerprint
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import StateSpace, collapse, path_evidence
from gpssm_ppl.numerics.chain import Chain
from gpssm_ppl.numerics.linalg import gram
from gpssm_ppl.numerics.runtime import compiled


@jax.jit
def system_along(model: GPSSM, free: dict[str, Array], batch: Batch, path: Array) -> StateSpace:
    """The system whose GPs are regressed on one path."""
    system = model.state_space(model.values(free))
    _, means, factors = collapse(path_evidence(system, batch, path, exact=True)[0])
    return system.given(means, jax.tree.map(gram, factors))


@compiled
def regressed_v(
    model: GPSSM, free: dict[str, Array], batch: Batch, path: Array
) -> dict[str, Array]:
    """The mean of each v given one path."""
    system = model.state_space(model.values(free))
    return collapse(path_evidence(system, batch, path, exact=True)[0])[1]


@compiled
def chain_along(model: GPSSM, free: dict[str, Array], batch: Batch, path: Array) -> Chain:
    """The Gaussian posterior over states, with the model regressed on and linearised at a path."""
    return linearise(system_along(model, free, batch, path), batch, path).posterior()


@compiled(static_argnames="rule")
def smoothed_chain(rule: Rule, system: StateSpace, batch: Batch) -> Chain:
    return Chain.from_moments(smooth(run_filter(rule, system, batch)))


@compiled
def _start_system(model: GPSSM, sites: dict[str, Array]) -> StateSpace:
    return model.state_space(model.values(model.unconstrain(sites))).given(sites)


def with_regressed_v(model: GPSSM, batch: Batch) -> GPSSM:
    """The model, with its start's v regressed on its start's states."""
    assert model.start
    padded, free = batch.padded(), model.unconstrain(model.start.sites)
    v = jax.device_get(regressed_v(model, free, padded, start_path(model, model.start, padded)))
    return model.replace(start=model.start._replace(sites=model.start.sites | v))


def start_path(model: GPSSM, start: Start, batch: Batch) -> np.ndarray:
    """The start's states, padded. For other data than its own, its system smooths them."""
    if start.fingerprint == fingerprint(batch):
        return np.pad(start.states, [(0, len(batch.y) - batch.length), (0, 0)])
    return np.asarray(smoothed_chain(quadrature, _start_system(model, start.sites), batch).mean)
