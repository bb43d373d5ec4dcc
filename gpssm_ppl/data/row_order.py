"""Rows read without `time=` are consecutive steps, unless the table's other columns deny it."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from gpssm_ppl.data.columns import as_text, refuse
from gpssm_ppl.data.dates import date_formats, durations, joined, parse_dates, past_midnight
from gpssm_ppl.data.times import place_on_grid

# Plain numbers and clock readings are times only by their column's name.
TIME_NAME = re.compile(r"(?i)(year|time|timestamp)\s*([(\[].*)?")
CLOCK = re.compile(r"\d\d?:\d\d(:\d\d)?")
SUMMARY = r"(?i)(grand )?(totals?|sum|mean|average):?"
AS_THEY_LIE = "or take the rows as they lie with consecutive=True."


def check_order(unused: pd.DataFrame, sequences: list[np.ndarray]) -> None:
    """Refuse dates that run backwards, skip steps or give way to text, as in a row of totals."""
    for _, column in unused.items():
        if as_text(column.iloc[-3:]).str.fullmatch(SUMMARY).any():
            summary = as_text(column).str.fullmatch(SUMMARY)
            if not summary.iloc[: max(1, len(column) - 3)].any():
                refuse(
                    column, summary, f"which looks like a summary. Delete the row, {AS_THEY_LIE}"
                )
    readings = list(_readings(unused))
    for rows in sequences:
        _check_times([(text.iloc[rows], times.iloc[rows]) for text, times in readings])


def _check_times(readings: list[tuple[pd.Series, pd.Series]]) -> None:
    faults = []
    for text, times in readings:
        if fault := _fault(times):
            faults.append((text, *fault))
        elif times.is_unique:  # this column vouches for every row
            return
    if faults:
        text, rows, problem = min(faults, key=lambda fault: fault[1].sum())
        refuse(text, rows, f"which {problem}, {AS_THEY_LIE}")


def _readings(unused: pd.DataFrame) -> Iterator[tuple[pd.Series, pd.Series]]:
    """Each column that is mostly times, in each way that it can be read."""
    first = as_text(unused.iloc[0])
    clock = [place for place, cell in enumerate(first) if CLOCK.fullmatch(cell)][:1]
    for place, (name, column) in enumerate(unused.items()):
        if not (date_formats(first[place : place + 1]) or TIME_NAME.fullmatch(str(name))):
            continue
        text = as_text(column)
        if clock and date_formats(timed := joined(unused.iloc[:, [place, *clock]])):
            text = timed
        readings = [parse_dates(text, form) for form in date_formats(text)]
        if not readings and text.str.fullmatch(CLOCK.pattern).all():
            readings = [pd.Series(past_midnight(durations(text)), text.index)]
        elif not readings:
            readings = [pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)]
        most = max((times.count() for times in readings), default=0)
        yield from ((text, times) for times in readings if times.count() == most > len(text) / 2)


def _fault(times: pd.Series) -> tuple[np.ndarray, str] | None:
    if times.isna().any():
        return times.isna().to_numpy(), "is not a time like those above it. Delete the row"
    advice = "Name the column with time="
    if (backwards := times < times.shift()).any():
        return (
            backwards.to_numpy(),
            f"is earlier than the row above. {advice}, and any sequences with group=",
        )
    # A date may serve several rows, and a logger's clock may waver.
    steps = times.drop_duplicates()
    gaps = steps.diff()
    if len(steps) < 3 or not (skips := gaps > 1.5 * gaps.quantile(0.25, "lower")).any():
        return None
    with suppress(ValueError):
        rows = place_on_grid(pd.Index(steps))[1]  # which knows of weekends
        skips = pd.Series(rows, steps.index).diff() > 1
    skipped = skips.reindex(times.index, fill_value=False).to_numpy()
    return (skipped, f"comes after a gap. {advice}") if skipped.any() else None
