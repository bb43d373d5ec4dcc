"""The starts that are worth trying, each as the model settled at one path of states."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpssm_ppl.inference.starting import start_path
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.progress import report
from gpssm_ppl.numerics.threads import in_threads
from gpssm_ppl.starts.constants import in_units_of, settled
from gpssm_ppl.starts.lags import delay_states, filled_outputs
from gpssm_ppl.starts.shooting import shot_states
from gpssm_ppl.starts.signals import Training, reads_states
from gpssm_ppl.starts.subspace import most_lags, principal_components, subspace_states
from gpssm_ppl.starts.trials import step_error

SUBSPACE_LAGS = (10, 5)
LONG_LAGS = 30  # enough to see a daily or a yearly season
NEXT_TO_NOTHING = np.array([1e-4, 0.1])  # a prior on signal_sd that leaves the linear mean alone
SHORTER = 0.3
TRIAL_ROWS = 1024  # starts are tried on a stretch of a longer series


def linear_states(model: GPSSM, batch: Batch) -> list[np.ndarray]:
    """Standardised paths that are linear in the past: a delay embedding, and subspace estimates."""
    size, outputs = model.state_dim, batch.y.shape[1]
    if size < outputs:
        return [principal_components(filled_outputs(batch), size)]
    if size == outputs:
        return [filled_outputs(batch)]
    possible = {min(lags, most_lags(batch)) for lags in SUBSPACE_LAGS}
    return [delay_states(batch, size)] + [
        subspace_states(batch, size, lags, reads_states(model))
        for lags in sorted(possible, reverse=True)
        if lags * outputs >= size
    ]


def _fixed_readout(model: GPSSM) -> bool:
    return isinstance(model.priors.get("emission_matrix"), np.ndarray)


def at_states(model: GPSSM, training: Training, states: np.ndarray) -> GPSSM:
    """The model settled at states in the data's units."""
    model, standardised = in_units_of(model, states)
    return settled(model, training, standardised)


def _states_with_meaning(model: GPSSM, training: Training) -> np.ndarray:
    """States in the data's units, where the user's physics or readout fixes what they are."""
    scaling, batch = model.binding.scaling, training.signals
    states = scaling.x.restore(linear_states(model, batch)[0])
    if model.emission == "linear":
        y = scaling.y.restore(filled_outputs(batch))
        matrix, offset = np.eye(y.shape[1], model.state_dim), 0.0
        if _fixed_readout(model):
            matrix = np.broadcast_to(model.priors["emission_matrix"], matrix.shape)
        if isinstance(model.priors.get("emission_offset"), np.ndarray):
            offset = model.priors["emission_offset"]
        states = states + (y - offset - states @ matrix.T) @ np.linalg.pinv(matrix).T
    if not callable(model.mean):
        return states
    guess = at_states(model, training, states)
    assert guess.start
    path = start_path(guess, guess.start._replace(fingerprint=""), training.batch.padded())
    smoothed = guess.binding.scaling.x.restore(path[: batch.length])
    return smoothed if np.isfinite(smoothed).all() else states


def _busiest_stretch(batch: Batch) -> slice:
    """The TRIAL_ROWS rows in which the outputs do most."""
    if len(batch.y) <= TRIAL_ROWS:
        return slice(None)
    activity = np.r_[0, np.cumsum(np.minimum(batch.y**2, 4).sum(-1))]
    begin = int(np.argmax(activity[TRIAL_ROWS:] - activity[:-TRIAL_ROWS]))
    return slice(begin, begin + TRIAL_ROWS)


def _wiggly(model: GPSSM) -> GPSSM:
    """With short lengthscales. From long ones, an f that turns many times looks like noise."""
    assert model.start
    short = {"lengthscale": SHORTER * model.start.sites["lengthscale"]}
    return model.replace(start=model.start._replace(sites=model.start.sites | short))


def _linear(model: GPSSM) -> GPSSM:
    """With its GP switched off. It cannot overfit as the others can."""
    assert model.start
    quiet = {"signal_sd": NEXT_TO_NOTHING[0] * model.binding.scaling.x.scale}
    start = model.start._replace(sites=model.start.sites | quiet)
    return model.with_constants(amplitude=NEXT_TO_NOTHING).replace(start=start)


class Proposals(NamedTuple):
    rows: Training  # that they are for
    leads: list[GPSSM]  # those that may lead, in order of preference
    others: tuple[GPSSM, ...] = ()


def proposals(model: GPSSM, training: Training) -> Proposals:
    if callable(model.mean) or _fixed_readout(model):
        return Proposals(
            training, [at_states(model, training, _states_with_meaning(model, training))]
        )
    signals, batch = training.signals, training.batch
    candidates = linear_states(model, signals)
    if len(candidates) == 1 and model.state_dim + batch.drive.shape[1] <= 2:
        # Nothing is hidden, and Z covers a plane, so only the lengthscales are in question.
        plain = settled(model, training, candidates[0])
        short = _wiggly(plain)
        better = 2 * step_error(short, batch) < step_error(plain, batch)
        return Proposals(training, [short if better else plain])
    stretch = _busiest_stretch(signals)
    rows, linear = training.stretch(stretch), [states[stretch] for states in candidates]
    report("training starts on long forecasts")
    paths = in_threads(partial(shot_states, rows.signals), linear, model.threads)
    delay, *subspace = (settled(model, rows, states) for states in linear[:2])
    bases = subspace or [delay]
    leads = [*(settled(model, rows, states) for states in paths), *bases, _wiggly(delay)]
    if len(candidates) > 1 and (lags := min(LONG_LAGS, most_lags(signals))) > max(SUBSPACE_LAGS):
        states = subspace_states(signals, model.state_dim, lags, reads_states(model))
        bases.append(settled(model, rows, states[stretch]))
    # A prior of the user's on the amplitude is not to be set aside.
    switchable = model.mean == "linear" and "signal_sd" not in model.priors
    return Proposals(rows, leads, tuple(map(_linear, bases if switchable else [])))
