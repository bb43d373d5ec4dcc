"""Columns of text as numbers and times. What could be read in two ways is refused.

A column is a pandas Series whose index gives each cell's line or row, for messages.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import NoReturn

import numpy as np
import pandas as pd

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# 1,234 and 1.234 may each be a decimal or a number of thousands.
TWO_WAYS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
YEAR_MONTH = r"(?:1[89]|2[01])\d\d(?:0[1-9]|1[0-2])"
COMPACT_DATES = {
    YEAR_MONTH: "%Y%m",
    YEAR_MONTH + r"[0-3]\d": "%Y%m%d",
    YEAR_MONTH + r"[0-3]\d[0-2]\d[0-5]\d": "%Y%m%d%H%M",
    YEAR_MONTH + r"[0-3]\d[0-2]\d[0-5]\d[0-5]\d": "%Y%m%d%H%M%S",
}
FIELD_ORDERS = ("dmY", "mdY", "Ymd", "dmy", "mdy", "ymd", "dbY", "dBY", "dby", "bY", "BY", "mY")
DATES = [
    *(mark.join(f"%{field}" for field in order) for order in FIELD_ORDERS for mark in "/.- "),
    "%b %d, %Y",
    "%B %d, %Y",
]
DATES.remove("%y.%m.%d")  # it would put every 31.01.24 in doubt
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


def refuse(column: pd.Series, bad: pd.Series | np.ndarray, problem: str) -> NoReturn:
    """Raise a ValueError that points at the first cell of `column` where `bad` is true."""
    first = np.argmax(bad)
    raise ValueError(
        f"{column.index.name} {column.index[first]} of column {column.name!r} is "
        f"{str(column.iloc[first])[:60]!r}, {problem}"
    )


def as_text(column: pd.Series) -> pd.Series:
    return column.astype("string").fillna("").str.strip()


def read_numbers(
    column: pd.Series, missing: Sequence[object], decimal: str | None, semicolons: bool
) -> pd.Series:
    """Finite float64 numbers, with NaN for empty cells and for the codes in `missing`."""
    codes = [str(code).strip() for code in missing]
    if column.dtype.kind in "biuf":
        numbers = pd.Series(column.to_numpy(np.float64, na_value=np.nan), column.index)
    else:
        text = as_text(column)
        text = text[~text.str.lower().isin([*MISSING, *map(str.lower, codes)])]
        plain = _with_decimal_points(text.str.replace("−", "-"), decimal, semicolons)
        if not (readable := plain.str.fullmatch(NUMBER)).all():
            refuse(
                text,
                ~readable,
                "which is not a finite number. Correct it, or name it as a code with missing=.",
            )
        numbers = plain.astype(object).astype(np.float64).reindex(column.index)
    numeric_codes = pd.to_numeric([code.replace(",", ".") for code in codes], errors="coerce")
    numbers = numbers.mask(numbers.isin(numeric_codes))
    if np.isinf(numbers).any():
        refuse(column, np.isinf(numbers), "which is not a finite number.")
    return numbers


def _with_decimal_points(text: pd.Series, decimal: str | None, semicolons: bool) -> pd.Series:
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
    if decimal is None and not semicolons and not text.str.contains(",", regex=False).any():
        return text
    decimal = decimal or _find_decimal(text, semicolons)
    thousands = "[., \u00a0\u202f']".replace(decimal, "")
    grouped = text.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+(?:[{decimal}]\d*)?")
    text = text.mask(grouped, text[grouped].str.replace(thousands, "", regex=True))
    if decimal == "," and (points := text.str.contains(".", regex=False)).any():
        refuse(text, points, "but the decimal mark is a comma. Use one mark throughout.")
    return text.str.replace(decimal, ".")


def _find_decimal(text: pd.Series, semicolons: bool) -> str:
    unclear = text.str.fullmatch(TWO_WAYS)
    last_marks = text[~unclear].str.extract(r"([.,])\d*(?:[eE][+-]?\d+)?$")[0].value_counts()
    if len(last_marks):
        decimal = last_marks.index[0]
        # A cell with both marks, such as 1,234.5, shows that this column groups its thousands.
        grouped = text.str.contains(r"\..*,|,.*\.").any()
        doubtful = unclear & ~text.str.contains(decimal, regex=False) & (not grouped)
    elif semicolons and not text.str.contains(".", regex=False).any():
        return ","
    else:
        # Points alone are in doubt only beside whole numbers, as in 987 and 1.234.
        decimal = "."
        doubtful = unclear & (text.str.contains(",") | text.str.fullmatch(r"[+-]?\d{3}").any())
    if doubtful.any():
        refuse(text, doubtful, "which may be a decimal or thousands. Say with decimal=',' or '.'.")
    return decimal


def read_times(
    column: pd.Series, date_format: str | None, decimal: str | None, semicolons: bool
) -> pd.Index:
    """Numbers, dates, quarters or durations, whichever the column holds."""
    already_times = column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype)
    text = column if already_times else as_text(column)
    absent = column.isna() if already_times else text.str.lower().isin(MISSING)
    if absent.any():
        refuse(text, absent, "but every row needs a time. Fill it in or delete the row.")
    if already_times:
        return pd.Index(column)
    if date_format is not None:
        return _read_dates(text, [date_format])
    for pattern, compact_format in COMPACT_DATES.items():
        if re.fullmatch(pattern, text.iloc[0]) and text.str.fullmatch(pattern).all():
            return _read_dates(text, [compact_format])
    if text.str.fullmatch(r"[+-]?[0-9]{1,19}").all():
        return pd.Index(pd.to_numeric(text.astype(object)))
    if re.fullmatch(NUMBER, text.iloc[0].replace(",", ".")):
        return pd.Index(read_numbers(text, (), decimal, semicolons))
    if text.str.fullmatch(r"\d{4}[- ]?[qQ][1-4]").all():
        return pd.PeriodIndex(text.str.replace(" ", ""), freq="Q")
    if text.str.fullmatch(r"(?:\d+ days? )?\d+:\d\d(?::\d\d(?:\.\d+)?)?").all():
        return pd.TimedeltaIndex(text.mask(text.str.count(":") == 1, text + ":00"))
    formats = [date + clock for date in DATES for clock in CLOCKS]
    if re.match(r"\d{4}-\d\d", text.iloc[0]):
        return _read_dates(text, ["ISO8601"])
    return _read_dates(text, [form for form in formats if _fits(text.iloc[0], form)])


def _fits(cell: str, date_format: str) -> bool:
    with suppress(ValueError):
        return bool(datetime.strptime(cell, date_format))
    return False


def _read_dates(text: pd.Series, formats: Sequence[str]) -> pd.Index:
    """The dates, if every format that reads the whole column agrees on them."""
    readings = {form: _parse_dates(text, form) for form in formats}
    complete = [(form, dates) for form, dates in readings.items() if dates.notna().all()]
    if not complete:
        failures = [dates.isna() for dates in readings.values()] or [np.ones(len(text), bool)]
        refuse(
            text,
            max(failures, key=np.argmax),
            "which cannot be read as a date. Correct it, or give date_format=, as in '%d/%m/%Y'.",
        )
    first_format, first = complete[0]
    for form, dates in complete[1:]:
        if (dates != first).any():
            refuse(
                text,
                dates != first,
                "and these dates could be day-first or month-first, or start with the year. "
                f"Say which with date_format={first_format!r} or date_format={form!r}.",
            )
    return pd.DatetimeIndex(first)


def _parse_dates(text: pd.Series, date_format: str) -> pd.Series:
    # A change of clocks gives one column several offsets from UTC. Daily rows are then even by
    # the local clock, and faster ones by UTC.
    parts = text.str.extract(r"(\d\d:\d\d(?::\d\d)?)(?:\.\d+)? ?(Z|[+-]\d\d:?\d*)$")
    clocks, offsets = parts.nunique()
    if offsets > 1 and clocks == 1 and date_format == "ISO8601":
        text, offsets = text.str[: len("2024-01-31 00:00")], 0
    return pd.to_datetime(text, format=date_format, errors="coerce", utc=bool(offsets > 1))
