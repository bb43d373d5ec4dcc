"""Checks on the arrays and frames that users pass to a fit."""

from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from gpssm_ppl.data.limits import check_count
from gpssm_ppl.data.series import Series, are_row_labels, check_same_step, counts_from_zero
from gpssm_ppl.data.times import ROUNDING


def _order(given: tuple[str, ...], wanted: tuple[str, ...], symbol: str, kind: str) -> list[int]:
    """Where each wanted column is. Columns go by name, or by place if one side has no names."""

    def unnamed(names: tuple[str, ...]) -> bool:
        return names in [(symbol,), tuple(f"{symbol}{i}" for i in range(len(names)))]

    if sorted(given) == sorted(wanted):
        return [given.index(name) for name in wanted]
    if len(given) == len(wanted) and (unnamed(given) or unnamed(wanted)):
        return list(range(len(wanted)))
    raise ValueError(f"The fit has the {kind} {list(wanted)}, but these data have {list(given)}.")


def with_columns_of(series: Series, like: Series) -> Series:
    """`series` with the columns of the training data, in their order. Its step must be theirs."""
    check_same_step([like, series])
    if (series.output_names, series.input_names) == (like.output_names, like.input_names):
        return series
    return Series(
        series.y[:, _order(series.output_names, like.output_names, "y", "outputs")],
        series.u[:, _order(series.input_names, like.input_names, "u", "inputs")],
        index=series.index,
        output_names=like.output_names,
        input_names=like.input_names,
        name=series.name,
        step=series.step,
    )


def points(values: Any, width: int, name: str) -> np.ndarray:
    """A finite (point, width) array. With one column, a flat array is a list of points."""
    try:
        array: np.ndarray = np.ma.asarray(values, float).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    if array.ndim < 2:
        array = array.reshape((-1, 1) if width == 1 else (1, -1))
    if array.ndim != 2 or array.shape[1] != width:
        raise ValueError(f"{name} must have {width} columns, but has shape {np.shape(values)}.")
    if not np.isfinite(array).all():
        row = np.argmin(np.isfinite(array).all(-1))
        raise ValueError(f"{name} must be finite, but row {row} holds NaN or infinity.")
    return array


def _input_rows(inputs: Any, like: Series) -> np.ndarray:
    names = like.input_names
    if inputs is None:
        raise ValueError(f"The model has the inputs {list(names)}: pass their values.")
    if isinstance(inputs, pd.Series) and set(names) <= set(inputs.index):  # one row of a frame
        inputs = inputs.to_frame().T
    elif isinstance(inputs, pd.Series) and isinstance(inputs.name, str):
        inputs = inputs.to_frame()
    if isinstance(inputs, pd.DataFrame) and not isinstance(inputs.columns, pd.RangeIndex):
        given = tuple(map(str, inputs.columns))
        if set(names) <= set(given):
            inputs = inputs.iloc[:, [given.index(name) for name in names]]
        else:
            inputs = inputs.iloc[:, _order(given, names, "u", "inputs")]
    return points(inputs, len(names), "inputs")


def future_inputs(inputs: Any, history: Series, horizon: int) -> np.ndarray:
    """(horizon, input) inputs for the rows that follow `history`."""
    if not history.input_names:
        if inputs is not None and np.size(inputs):
            raise ValueError("The model was fitted without inputs, so it takes none.")
        return np.zeros((horizon, 0))
    rows = _input_rows(inputs, history)
    if len(rows) != horizon:
        raise ValueError(f"inputs has {len(rows)} rows, but the horizon is {horizon}.")
    if (times := _own_times(inputs, history)) is None:
        return rows
    wanted = history.future_index(horizon)
    if isinstance(times, pd.PeriodIndex) and isinstance(wanted, pd.DatetimeIndex):
        wanted = wanted.tz_localize(None).to_period(times.freq)
    elif isinstance(times, pd.DatetimeIndex) and isinstance(wanted, pd.PeriodIndex):
        times = times.tz_localize(None).to_period(wanted.freq)
    # There are as many rows as steps, so they can only match in order of time.
    order = times.argsort()
    if wanted.dtype.kind == "f":
        match = np.abs(times[order] - wanted) <= ROUNDING * history.step
    else:
        match = times[order].astype(object) == wanted.astype(object)
    if not match.all() or wanted.has_duplicates:
        raise ValueError(
            f"inputs run from {times.min()} to {times.max()}, but the forecast needs one row for "
            f"each step from {wanted[0]} to {wanted[-1]}. Correct their times, or give the values "
            "without times to use them in the order given."
        )
    return rows[order]


def _own_times(inputs: Any, history: Series) -> pd.Index | None:
    """The times that pandas inputs carry, if they are of the kind that the history has."""
    if not isinstance(inputs, pd.Series | pd.DataFrame):
        return None
    times, known = inputs.index, history.index
    if known.name is not None and known.name in getattr(inputs, "columns", ()):
        times = pd.Index(inputs[known.name])
    if isinstance(known, pd.DatetimeIndex | pd.PeriodIndex):
        if times.inferred_type in ("string", "date"):
            with suppress(ValueError):
                times = pd.to_datetime(times, format="ISO8601")
        return times if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex) else None
    if times.dtype.kind not in ("m" if known.dtype.kind == "m" else "iuf"):
        return None
    # Labels that only count rows, from the first or from the history's end, are not times.
    rows = pd.RangeIndex(len(known), len(known) + len(times))
    if counts_from_zero(times.sort_values()) or (times.name is None and times.equals(rows)):
        return None
    return None if times.name is not None and are_row_labels(known) and known[0] == 0 else times


def simulation_inputs(inputs: Any, like: Series) -> tuple[np.ndarray, pd.Index]:
    """(time, input) inputs and their times. A model without inputs takes a number of steps."""
    if like.input_names and isinstance(inputs, Integral):
        raise ValueError(f"The model has the inputs {list(like.input_names)}: pass their values.")
    if like.input_names:
        rows = _input_rows(inputs, like)
    elif isinstance(inputs, Integral) or (np.ndim(inputs) == 2 and not np.size(inputs)):
        steps = inputs if isinstance(inputs, Integral) else len(inputs)
        rows = np.zeros((check_count("horizon", steps), 0))
    else:
        raise ValueError("The model has no inputs: pass the number of steps to simulate.")
    index = getattr(inputs, "index", None)
    steps = pd.RangeIndex(check_count("horizon", len(rows)))
    return rows, index if isinstance(index, pd.Index) else steps


def point_inputs(u: Any, like: Series, count: int, lags: int) -> np.ndarray:
    """(point, input × (lags + 1)) inputs to go with `count` states."""
    width = len(like.input_names)
    if not width:
        return future_inputs(u, like, count)
    if lags and np.ndim(u) == 2 and np.shape(u)[1] == width * (lags + 1):
        rows = points(u, width * (lags + 1), "u")
    else:
        rows = np.tile(_input_rows(u, like), lags + 1)
    if len(rows) not in (1, count):
        raise ValueError(f"u has {len(rows)} rows, but x has {count}.")
    return np.broadcast_to(rows, (count, rows.shape[1]))
