"""Settling a model's constants, and a start, from a path of states."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from gpssm_ppl.models.assembly import LARGEST_POLE
from gpssm_ppl.models.batch import Batch, Units
from gpssm_ppl.models.binding import Affine, Start, fingerprint
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Gaussian, step_inputs
from gpssm_ppl.numerics.runtime import compiled
from gpssm_ppl.starts.lags import filled_outputs, regress
from gpssm_ppl.starts.signals import Training, reads_states

LIKELIHOOD_STARTS = {"degrees_of_freedom": 4.0, "concentration": 10.0}
NOISE_SHARE = 0.3  # of the linear mean's errors, at which each noise starts


def in_units_of(model: GPSSM, states: np.ndarray) -> tuple[GPSSM, np.ndarray]:
    """For states with units of their own: the model scaled to them, and they standardised."""
    scaling = model.binding.scaling
    if model.standardize:
        own = np.arange(model.state_dim) >= reads_states(model) * len(scaling.y.scale)
        own &= np.ptp(states, 0) > 0
        units = Units(*np.where(own, [states.mean(0), states.std(0)], scaling.x))
        scaling = scaling._replace(x=units)
    return model.with_constants(scaling=scaling), scaling.x.standardise(states)


def stabilised(mean: Affine, center: np.ndarray) -> Affine:
    """The mean with poles beyond LARGEST_POLE pulled in, and its value at `center` unchanged."""
    size = len(center)
    poles, modes = np.linalg.eig(mean.matrix[:, :size])
    if np.abs(poles).max() <= LARGEST_POLE:
        return mean
    shrink = LARGEST_POLE / np.maximum(np.abs(poles), LARGEST_POLE)
    stable = (modes * poles * shrink @ np.linalg.pinv(modes)).real
    if np.linalg.cond(modes) > 1e6:  # repeated poles have no reliable modes
        stable = mean.matrix[:, :size] * shrink.min()
    offset = mean.offset + (mean.matrix[:, :size] - stable) @ center
    return Affine(np.hstack([stable, mean.matrix[:, size:]]), offset)


def _step_points(batch: Batch, states: np.ndarray) -> np.ndarray:
    return step_inputs(states, batch)[~batch.first]


def linear_mean(batch: Batch, states: np.ndarray) -> Affine:
    """The stable linear model of a path's steps."""
    estimate = Affine(*regress(_step_points(batch, states), states[~batch.first]))
    return stabilised(estimate, states.mean(0))


def spread_points(points: np.ndarray, count: int) -> np.ndarray:
    """Points that cover the others: each next one is the farthest from those already chosen."""
    spread = points.std(0) + 1e-12
    unit = (points - points.mean(0)) / spread
    chosen, distance = [np.argmin((unit**2).sum(-1))], np.full(len(unit), np.inf)
    for _ in range(count - 1):
        distance = np.minimum(distance, ((unit - unit[chosen[-1]]) ** 2).sum(-1))
        chosen.append(np.argmax(distance))
    # With fewer distinct points than wanted, the repeats are set apart.
    repeated = np.array([index in chosen[:place] for place, index in enumerate(chosen)])
    nudge = np.random.default_rng(0).standard_normal((count, points.shape[1])) * spread
    return points[chosen] + repeated[:, None] * nudge


def settled(model: GPSSM, training: Training, states: np.ndarray) -> GPSSM:
    """A scaled model with its other constants taken from standardised `states`, and its start."""
    binding, count, batch = model.binding, model.num_inducing, training.signals
    points = _step_points(batch, states)
    inducing = {"v": np.tile(spread_points(points, count), (model.state_dim, 1, 1))}
    if model.emission == "gp":
        inducing["emission_v"] = np.tile(spread_points(states, count), (batch.y.shape[1], 1, 1))
    spread = np.where(states.var(0) > 1e-12, states.var(0), 1.0)
    binding = binding._replace(
        initial=Gaussian(states.mean(0), np.diag(4 * spread)), inducing=inducing
    )
    if model.mean == "linear":
        binding = binding._replace(mean=linear_mean(batch, states))
    if model.emission == "linear" or not reads_states(model):
        binding = binding._replace(readout=Affine(*regress(states, filled_outputs(batch))))
    model = model.replace(binding=binding)
    return model.replace(start=start_at(model, training, states))


def start_at(model: GPSSM, training: Training, states: np.ndarray) -> Start:
    """A start at these states, with noises at a share of the linear mean's errors."""
    binding, batch = model.binding, training.signals
    points = step_inputs(states, batch)
    errors = (states - points @ binding.mean.matrix.T - binding.mean.offset)[~batch.first]
    spread = np.where(points.std(0) > 1e-8, points.std(0), 1.0)
    size, outputs = states.shape[1], batch.y.shape[1]
    left = np.sqrt((errors**2).sum(0) / max(len(errors), 1)) + 1e-3 * spread[:size]
    seen = np.sqrt(binding.readout.matrix**2 @ left**2) + 1e-3 * left.mean()
    misfit = batch.y - states @ binding.readout.matrix.T - binding.readout.offset
    misfit = np.sqrt((batch.observed * misfit**2).sum(0) / np.maximum(batch.observed.sum(0), 1))
    no_gp = {site: np.zeros(z.shape[:2]) for site, z in binding.inducing.items()}
    own = {
        "lengthscale": np.tile(spread * len(spread) ** 0.5, (size, 1)),
        "signal_sd": left,
        "process_noise": NOISE_SHARE * left,
        "observation_noise": np.hypot(NOISE_SHARE * seen, misfit),
        "mean_matrix": binding.mean.matrix,
        "mean_offset": binding.mean.offset,
        "emission_matrix": binding.readout.matrix,
        "emission_offset": binding.readout.offset,
        "observation_correlation": np.eye(outputs),
        "emission_lengthscale": np.tile(spread[:size] * size**0.5, (outputs, 1)),
        "emission_signal_sd": NOISE_SHARE * seen,
    } | {name: np.full(outputs, value) for name, value in LIKELIHOOD_STARTS.items()}
    sites = in_own_units(model, own | training.shifts | no_gp) | no_gp
    return Start(fingerprint(training.batch), states, sites)


@compiled
def _units(model: GPSSM) -> dict[str, tuple[Units, Any]]:
    sites = model.hyperparameters().items()
    return {name: (site.units, None if site.is_free else site.prior) for name, site in sites}


def in_own_units(
    model: GPSSM, standardised: dict[str, Any], only: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """Every hyperparameter in the data's units. The user's sites take their typical values."""
    users = {name: 0.0 for code in model.code.values() for name in code.sites}
    return {
        name: units.restore((standardised | users)[name]) if fixed is None else fixed
        for name, (units, fixed) in jax.device_get(_units(model)).items()
        if only is None or name in only
    }
