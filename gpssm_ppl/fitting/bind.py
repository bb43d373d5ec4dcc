"""`bind`: settle the constants that come from data, and find a start for the states."""

from typing import Any

import jax
import numpy as np

from gpssm_ppl.data.limits import check_memory
from gpssm_ppl.data.series import Data, Series, as_sequences, check_trainable
from gpssm_ppl.fitting.arguments import points
from gpssm_ppl.inference.starting import delay_states, filled_outputs, start_path
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.progress import report
from gpssm_ppl.numerics.runtime import in_float64
from gpssm_ppl.starts.constants import in_units_of, reads_states, scaled, settled
from gpssm_ppl.starts.shooting import shot_states
from gpssm_ppl.starts.subspace import most_lags, principal_components, subspace_states
from gpssm_ppl.starts.trials import best_start, step_error

SUBSPACE_LAGS = (10, 5)
SHORTER = 0.3
TRIAL_ROWS = 1024  # starts are tried on a stretch of a longer series


def candidate_states(model: GPSSM, batch: Batch) -> list[np.ndarray]:
    """Standardised paths to try: a delay embedding, and subspace estimates."""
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


def _states_with_meaning(model: GPSSM, batch: Batch) -> np.ndarray:
    """States in the data's units, where the user's physics or readout fixes what they are."""
    scaling = model.binding.scaling
    states = scaling.x.restore(candidate_states(model, batch)[0])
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
    guess = _started_at(model, batch, states)
    assert guess.start
    path = start_path(guess, guess.start._replace(fingerprint=""), batch.padded())
    smoothed = guess.binding.scaling.x.restore(path[: batch.length])
    return smoothed if np.isfinite(smoothed).all() else states


def _busiest_stretch(batch: Batch) -> slice:
    """The TRIAL_ROWS rows in which the outputs do most."""
    activity = np.r_[0, np.cumsum(np.minimum(batch.y**2, 4).sum(-1))]
    begin = (
        int(np.argmax(activity[TRIAL_ROWS:] - activity[:-TRIAL_ROWS]))
        if len(batch.y) > TRIAL_ROWS
        else 0
    )
    return slice(begin, begin + TRIAL_ROWS)


def _searched(model: GPSSM, batch: Batch) -> GPSSM:
    candidates = candidate_states(model, batch)
    if len(candidates) == 1 and model.state_dim + batch.drive.shape[1] <= 2:
        # Nothing is hidden, and Z covers a plane, so only the lengthscales are in question.
        plain = settled(model, batch, candidates[0])
        short = _wiggly(plain)
        return short if 2 * step_error(short, batch) < step_error(plain, batch) else plain
    stretch = _busiest_stretch(batch)
    rows = batch.rows(stretch)
    rows = rows._replace(first=rows.first | (np.arange(len(rows.y)) == 0))
    linear = [states[stretch] for states in candidates]
    report("training starts on long forecasts")
    paths = [shot_states(rows, states) for states in linear] + linear[:2]
    # Trials need closed-form expectations, so a Matérn kernel borrows the smooth one's start.
    smooth = model.replace(kernel="se")
    entrants = [settled(smooth, rows, states) for states in paths]
    entrants.append(_wiggly(settled(smooth, rows, linear[0])))
    return best_start(entrants, rows).replace(kernel=model.kernel)


def _wiggly(model: GPSSM) -> GPSSM:
    """With short lengthscales. From long ones, an f that turns many times looks like noise."""
    assert model.start
    short = {"lengthscale": SHORTER * model.start.sites["lengthscale"]}
    return model.replace(start=model.start._replace(sites=model.start.sites | short))


def check_model(model: GPSSM, sequences: list[Series]) -> None:
    """Raise at once if this model cannot be fitted to these data."""
    if not isinstance(model, GPSSM):
        raise TypeError(
            f"model must be a GPSSM, not {type(model).__name__}. Fix values by priors=."
        )
    if model.unsaved_priors:
        names = ", ".join(model.unsaved_priors)
        raise ValueError(f"The priors on {names} were not saved. Build the model again to refit.")
    check_trainable(sequences)
    rows = sum(map(len, sequences))
    if rows - len(sequences) < 2:
        raise ValueError("The data hold fewer than two steps from one row to the next.")
    model = model.prepare(sequences[0][:1])[0]
    size, count = model.state_dim, model.num_inducing
    check_memory(
        f"{rows:,} rows with {size} states and {count} inducing inputs",
        8 * size * (rows * (40 * size + 6 * count) + 10 * size * count**2),
    )
    with jax.enable_x64(True):
        jax.eval_shape(
            lambda model: [site.units for site in model.hyperparameters().values()], model
        )
        if callable(model.mean):
            inputs = sequences[0].u.shape[1] * (model.input_lags + 1)
            result = jax.eval_shape(model.mean, np.zeros(size), np.zeros(inputs))
            if (shape := getattr(result, "shape", None)) != (size,):
                raise ValueError(
                    f"mean(x, u) must return an array of shape ({size},), not {shape}."
                )


@in_float64
def bind(model: GPSSM, data: Data, *, start: Any = None) -> GPSSM:
    """The model with its scaling, inducing inputs, linear mean and first-state prior settled.

    Several starts for the states are tried, and the one that forecasts the training data best is
    kept. `start` gives (time, state) states of your own instead, in the data's units, with the
    sequences end to end. The result depends on no seed.
    """
    sequences = as_sequences(data)
    check_model(model.replace(binding=None) if isinstance(model, GPSSM) else model, sequences)
    model, batch = scaled(model, sequences).prepare(sequences)
    if start is not None:
        start = points(start, model.state_dim, "start")
        if len(start) != batch.length:
            raise ValueError(f"start has {len(start)} rows, but the data have {batch.length}.")
    elif callable(model.mean) or _fixed_readout(model):
        start = _states_with_meaning(model, batch)
    else:
        return _searched(model, batch)
    return _started_at(model, batch, start)


def _started_at(model: GPSSM, batch: Batch, states: np.ndarray) -> GPSSM:
    model, standardised = in_units_of(model, states)
    return settled(model, batch, standardised)
