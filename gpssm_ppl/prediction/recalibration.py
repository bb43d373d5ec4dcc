"""Intervals that hold when the model is wrong, from the forecaster's own past errors.

Let z[j, h] = (y - mean) / sd be the error of step h of the forecast from origin j, and

    s[h]² = (Σ_j w_j z[j, h]² + k p[h]) / (Σ_j w_j + k).

The sums run over errors whose outcome was known at the new origin, and w and k halve every
HALF_LIFE of them. A step with few errors leans on p[h], the step before's estimate, or 1 at first.

Step h of a new forecast is stretched about its mean by s[h], and by the ratio of Student's 95%
point to the normal's, because s[h] rests on few independent errors. It is narrowed no further than
to the 90% upper confidence bound of s[h]: a forecast with sharp edges soon loses coverage.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtrc, chdtri, ndtri, stdtrit

from gpssm_ppl.data.series import Series
from gpssm_ppl.prediction.forecast import Forecast
from gpssm_ppl.prediction.forecaster import Forecaster

HALF_LIFE = 10
PRIOR_WEIGHT = 2.0  # k, before any error
PRIOR_FREEDOM = 5.0
BACKTESTS = 50  # earlier ones would have next to no weight
FEWEST_BACKTESTS = 10
WARM_UP = 5  # rows that only find the state
RECENT = 200  # one-step forecasts by which raw intervals are judged


class CalibrationWarning(UserWarning):
    """The model's intervals have been failing on the history that it forecasts from."""


def spread_factors(errors: np.ndarray, origins: np.ndarray, at: ArrayLike) -> np.ndarray:
    """The stretch, as (at, step, output), of forecasts from the rows `at`.

    `errors` is z as (origin, step, output), with NaN where there was no outcome.
    """
    _, steps, outputs = errors.shape
    variance, freedom = np.empty((2, np.size(at), steps, outputs))
    prior = np.ones((np.size(at), outputs))
    for step, output in np.ndindex(steps, outputs):
        seen = ~np.isnan(errors[:, step, output])
        squares = errors[seen, step, output] ** 2
        known = np.searchsorted(origins[seen] + step, at)
        total, weight = _fading_sums(np.array([squares, np.ones_like(squares)]), known, HALF_LIFE)
        guesses = np.array([prior[:, output], np.ones_like(total)])
        trust = PRIOR_WEIGHT * 0.5 ** (known / HALF_LIFE)
        leaning, alone = (total + trust * guesses) / (weight + trust)
        variance[:, step, output] = leaning
        # One lucky forecast is lucky at every step, and must not narrow each more than the last.
        prior[:, output] = np.maximum(leaning, alone)
        # An error is new only as far as its forecast does not overlap the one before. Fading
        # weights hold as much information as twice their sum.
        new = np.minimum(1, np.diff(origins[seen], prepend=-np.inf) / (step + 1))
        freedom[:, step, output] = PRIOR_FREEDOM + _fading_sums(new[None], known, 2 * HALF_LIFE)
    spread = np.sqrt(variance)
    at_most = spread * np.sqrt(freedom / chdtri(freedom, 0.9))
    return np.maximum(spread * stdtrit(freedom, 0.95) / ndtri(0.95), np.minimum(at_most, 1))


def _fading_sums(rows: np.ndarray, counts: np.ndarray, half_life: float) -> np.ndarray:
    """Sums of the first `counts` terms of each row, in which the last term has weight 1."""
    from scipy.signal import lfilter  # slow to import

    return lfilter([1], [1, -(0.5 ** (1 / half_life))], np.pad(rows, [(0, 0), (1, 0)]))[:, counts]


def backtest_origins(y: np.ndarray, horizon: int) -> np.ndarray:
    """Recent rows of the history `y` from which a whole forecast can be checked."""
    observed = np.flatnonzero(~np.isnan(y).all(1))
    usable = observed[WARM_UP:] - horizon + 1  # forecasts whose last step has an outcome
    usable = usable[usable >= WARM_UP]
    if len(usable) < FEWEST_BACKTESTS:
        needed = WARM_UP + FEWEST_BACKTESTS + horizon - 1
        raise ValueError(
            f"Recalibrating {horizon} steps needs a history of at least {needed} observed rows, "
            f"but this has {len(observed)}. Give more history, or shorten the horizon."
        )
    stride = int(np.clip(len(usable) // BACKTESTS, 1, -(-horizon // 10)))
    whole = usable[::-stride][:BACKTESTS]
    # The latest forecasts run past the history's end, but know most about the first steps.
    latest = np.arange(len(y) - 1, whole[0], -stride)
    return np.union1d(whole, latest[latest <= observed[-1]])


def recalibrated_forecast(forecaster: Forecaster, history: Series, inputs: np.ndarray) -> Forecast:
    """What follows `history`, stretched by the errors of backtests on its end."""
    horizon = len(inputs)
    origins = backtest_origins(history.y, horizon)
    errors = np.full((len(origins), horizon, history.y.shape[1]), np.nan)
    backtests = forecaster.rolling(history, origins.tolist(), horizon)
    for row, origin, past in zip(errors, origins, backtests, strict=True):
        row[: len(past.index)] = (history.y[origin : origin + horizon] - past.mean) / past.sd
    forecast = forecaster.forecast(history, inputs)[0]
    stretch, mean = spread_factors(errors, origins, [len(history)])[0], forecast.mean
    return replace(
        forecast,
        samples=mean + stretch * (forecast.samples - mean),
        component_mean=mean + stretch * (forecast.component_mean - mean),
        component_sd=stretch * forecast.component_sd,
    )


def interval_failure(pits: np.ndarray, names: tuple[str, ...]) -> str | None:
    """A message if recent (time, output) one-step PITs show 90% intervals that are clearly narrow.

    Clearly: under 80%, and by more than chance would give once in 10,000 histories.
    """
    for name, column in zip(names, pits.T, strict=True):
        recent = column[~np.isnan(column)][WARM_UP:][-RECENT:]
        misses, count = int((np.abs(recent - 0.5) > 0.45).sum()), len(recent)
        if misses > 0.2 * count and bdtrc(misses - 1, count, 0.1) < 1e-4 / len(names):
            return (
                f"One step ahead, the 90% intervals for {name!r} missed {misses} of the history's "
                f"last {count} values. Widen them with recalibrate=True."
            )
    return None
