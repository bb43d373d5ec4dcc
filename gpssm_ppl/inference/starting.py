"""Where backends begin: a path of states, and hyperparameters that suit it."""

from typing import Any

import jax
import numpy as np
from jax import Array

from gpssm_ppl.inference.chain import Chain, linearise
from gpssm_ppl.inference.gaussian_filter import Rule, quadrature, run_filter, smooth
from gpssm_ppl.models.batch import Batch, Units
from gpssm_ppl.models.binding import Start, fingerprint
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import StateSpace, collapse, path_evidence
from gpssm_ppl.numerics.linalg import gram
from gpssm_ppl.numerics.runtime import compiled


def filled_outputs(batch: Batch) -> np.ndarray:
    """The outputs with their gaps bridged by straight lines. Only starts may use this."""
    times = np.arange(len(batch.y))
    columns = zip(batch.y.T, batch.observed.T, strict=True)
    return np.stack([np.interp(times, times[s], y[s]) if s.any() else y for y, s in columns], -1)


def delayed(values: np.ndarray, batch: Batch, lag: int) -> np.ndarray:
    """Rows `lag` steps earlier; a sequence's first row stands in for those before it."""
    times = np.arange(len(values))
    return values[np.maximum(times - lag, np.maximum.accumulate(times * batch.first))]


def delay_states(batch: Batch, state_dim: int) -> np.ndarray:
    """The outputs, then their first, second, … differences, at like scale."""
    blocks = [filled_outputs(batch)]
    while len(blocks) * batch.y.shape[1] < state_dim:
        change = blocks[-1] - delayed(blocks[-1], batch, 1)
        blocks.append(change / (change.std(0) + 1e-12) * blocks[0].std(0))
    return np.hstack(blocks)[:, :state_dim]


def start_at(model: GPSSM, batch: Batch, states: np.ndarray, noise_share: float = 0.3) -> Start:
    """A start at these states, with noises at a share of the linear mean's errors."""
    binding, moving = model.binding, ~batch.first
    points = np.hstack([np.roll(states, 1, 0), batch.drive])
    errors = (states - points @ binding.mean.matrix.T - binding.mean.offset)[moving]
    spread = np.where(points.std(0) > 0, points.std(0), 1.0)
    size, outputs = states.shape[1], batch.y.shape[1]
    left = np.sqrt((errors**2).sum(0) / max(len(errors), 1)) + 1e-3 * spread[:size]
    seen = np.sqrt(binding.readout.matrix**2 @ left**2) + 1e-3 * left.mean()
    misfit = batch.y - states @ binding.readout.matrix.T - binding.readout.offset
    misfit = np.sqrt((batch.observed * misfit**2).sum(0) / np.maximum(batch.observed.sum(0), 1))
    own = {
        "lengthscale": np.tile(spread * len(spread) ** 0.5, (size, 1)),
        "signal_sd": left,
        "process_noise": noise_share * left,
        "observation_noise": np.hypot(noise_share * seen, misfit),
        "emission_matrix": binding.readout.matrix,
        "emission_offset": binding.readout.offset,
        "observation_correlation": np.eye(outputs),
        "emission_lengthscale": np.tile(spread[:size] * size**0.5, (outputs, 1)),
        "emission_signal_sd": noise_share * seen,
    }
    no_gp = {site: np.zeros(z.shape[:2]) for site, z in binding.inducing.items()}
    return Start(fingerprint(batch), states, in_own_units(model, own) | no_gp)


@jax.jit
def _units(model: GPSSM) -> dict[str, Units]:
    return {name: site.units for name, site in model.hyperparameters().items()}


def in_own_units(model: GPSSM, standardised: dict[str, Any]) -> dict[str, np.ndarray]:
    """The model's hyperparameter sites in the data's units."""
    units = jax.device_get(_units(model))
    return {name: units[name].restore(standardised[name]) for name in units}


@jax.jit
def system_along(model: GPSSM, free: dict[str, Array], batch: Batch, path: Array) -> StateSpace:
    """The system whose GPs are regressed on one path."""
    system = model.state_space(model.values(free))
    _, means, factors = collapse(path_evidence(system, batch, path, exact=True)[0])
    return system.given(means, jax.tree.map(gram, factors))


@jax.jit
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


@jax.jit
def _start_system(model: GPSSM, sites: dict[str, Array]) -> StateSpace:
    return model.state_space(model.values(model.unconstrain(sites))).given(sites)


def start_path(model: GPSSM, start: Start, batch: Batch) -> np.ndarray:
    """The start's states, padded. For other data than its own, its system smooths them."""
    if start.fingerprint == fingerprint(batch):
        return np.pad(start.states, [(0, len(batch.y) - batch.length), (0, 0)])
    return np.asarray(smoothed_chain(quadrature, _start_system(model, start.sites), batch).mean)


def starting_point(model: GPSSM, batch: Batch) -> tuple[dict[str, Any], Chain]:
    """Unconstrained hyperparameters, and a Gaussian about the start's states."""
    rows = batch.rows(batch.real)
    start = model.start or start_at(model, rows, delay_states(rows, model.state_dim))
    free, path = jax.device_get(model.unconstrain(start.sites)), start_path(model, start, batch)
    return free, jax.device_get(chain_along(model, free, batch, path))._replace(mean=path)
