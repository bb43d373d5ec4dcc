"""Settling a model's constants from data and a path of states."""

import numpy as np

from gpssm_ppl.data.series import Series
from gpssm_ppl.inference.starting import filled_outputs, start_at
from gpssm_ppl.models.batch import Batch, Scaling, Units
from gpssm_ppl.models.binding import Affine
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Gaussian
from gpssm_ppl.starts.subspace import regress

LARGEST_POLE = 0.999  # slow enough to follow an integrator for hundreds of steps


def scaled(model: GPSSM, sequences: list[Series]) -> GPSSM:
    """The model with the data's scaling, and data-free values for its other constants.

    States that the emission reads directly have their output's units, and the states after them
    borrow those scales in turn, so that one number can be the prior for all of them.
    """
    y, u = (np.concatenate([getattr(series, part) for series in sequences]) for part in "yu")
    model = model.data_free(y.shape[1], u.shape[1])
    if not model.standardize:
        return model
    size = model.state_dim
    outputs = Units(np.nanmean(y, 0), np.nanstd(y, 0))
    inputs = Units(u.mean(0), np.where(np.ptp(u, 0) > 0, u.std(0), np.abs(u[0]) + (u[0] == 0)))
    states = model.binding.scaling.x
    if reads_states(model):
        states = Units(np.r_[outputs.center, np.zeros(size)][:size], np.resize(outputs.scale, size))
    return model.replace(binding=model.binding._replace(scaling=Scaling(outputs, inputs, states)))


def reads_states(model: GPSSM) -> bool:
    """Whether the first states are the outputs, or begin as them under a GP emission."""
    return model.emission != "linear" and len(model.binding.scaling.y.scale) <= model.state_dim


def in_units_of(model: GPSSM, states: np.ndarray) -> tuple[GPSSM, np.ndarray]:
    """For states with units of their own: the model scaled to them, and they standardised."""
    scaling = model.binding.scaling
    if model.standardize:
        own = np.arange(model.state_dim) >= reads_states(model) * len(scaling.y.scale)
        own &= np.ptp(states, 0) > 0
        units = Units(*np.where(own, [states.mean(0), states.std(0)], scaling.x))
        scaling = scaling._replace(x=units)
    model = model.replace(binding=model.binding._replace(scaling=scaling))
    return model, scaling.x.standardise(states)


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
    return np.hstack([np.roll(states, 1, 0), batch.drive])[~batch.first]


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


def settled(model: GPSSM, batch: Batch, states: np.ndarray) -> GPSSM:
    """A scaled model with its other constants taken from standardised `states`, and its start."""
    binding, count = model.binding, model.num_inducing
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
    return model.replace(start=start_at(model, batch, states))
