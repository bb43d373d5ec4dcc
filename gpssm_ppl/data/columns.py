"""Columns of text as numbers. What could be read in two ways is refused.

A column is a pandas Series whose index gives each cell's line or row, for messages.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# 1,234 and 1.234 may each be a decimal or a number of thousands.
TWO_WAYS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


class Marks(NamedTuple):
    """What is known of a table's decimal mark."""

    given: str | None
    shown: set[str]  # by cells of any column that can be read in only one way
    semicolons: bool  # between cells, which hints at decimal commas


def point_at(column: pd.Series, row: int) -> str:
    place = f"{column.index.name} {column.index[row]} of column {column.name!r}"
    return f"{place} is {str(column.iloc[row])[:60]!r}"


def refuse(column: pd.Series, bad: pd.Series | np.ndarray, problem: str) -> NoReturn:
    """Raise a ValueError that points at the first cell of `column` where `bad` is true."""
    raise ValueError(f"{point_at(column, int(np.argmax(bad)))}, {problem}")


def as_text(column: pd.Series) -> pd.Series:
    return column.astype("string").fillna("").str.strip()


def as_numbers(codes: Sequence[object]) -> np.ndarray:
    """The codes that are numbers. Python reads them, as it does the cells, to the last digit."""
    text = (str(code).strip().replace(",", ".") for code in codes)
    return np.array([float(code) for code in text if re.fullmatch(NUMBER + "|[+-]?inf", code)])


def read_numbers(column: pd.Series, missing: Sequence[object], marks: Marks) -> pd.Series:
    """Finite float64 numbers, with NaN for empty cells and for the codes in `missing`."""
    if column.dtype.kind in "biuf":
        numbers = pd.Series(column.to_numpy(np.float64, na_value=np.nan), column.index)
    else:
        text = as_text(column)
        text = text[~text.str.lower().isin([*MISSING, *(str(c).strip().lower() for c in missing)])]
        plain = _with_decimal_points(text.str.replace("−", "-"), marks)
        if not (readable := plain.str.fullmatch(NUMBER)).all():
            refuse(
                text,
                ~readable,
                "but a model takes only numbers. Code the text as numbers, such as a column of 0 "
                "and 1 for each category."
                if text.str.match(r"[^\W\d]").mean() > 0.5
                else "which is not a finite number. Write it as one, or if it means no value, "
                "name it with missing=.",
            )
        numbers = plain.astype(object).astype(np.float64).reindex(column.index)
    numbers = numbers.mask(numbers.isin(as_numbers(missing)))
    if np.isinf(numbers).any():
        refuse(column, np.isinf(numbers), "which is not a finite number.")
    return numbers


def marks_shown(text: pd.Series) -> pd.Series:
    """How many cells can be numbers with only that decimal mark, the commoner mark first."""
    point, comma = (
        text.str.fullmatch(rf"{_grouped(mark)}|[+-]?\d*[{mark}]?\d+(?:[eE][+-]?\d+)?")
        for mark in ".,"
    )
    counts = pd.Series({".": (point & ~comma).sum(), ",": (comma & ~point).sum()})
    return counts[counts > 0].sort_values(ascending=False)


def _thousands(decimal: str) -> str:
    return "[., \u00a0\u202f'’]".replace(decimal, "")


def _grouped(decimal: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}(?:{_thousands(decimal)}\d{{3}})+(?:[{decimal}]\d*)?"


def _with_decimal_points(text: pd.Series, marks: Marks) -> pd.Series:
    if marks.given not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {marks.given!r}.")
    commas = marks.given == "," or "," in marks.shown or marks.semicolons
    if not commas and text.str.fullmatch(NUMBER).all():
        return text
    decimal = marks.given or _find_decimal(text, marks)
    grouped = text.str.fullmatch(_grouped(decimal))
    text = text.mask(grouped, text[grouped].str.replace(_thousands(decimal), "", regex=True))
    if decimal == "," and (points := text.str.contains(r"\.\d")).any():
        refuse(text, points, "but the decimal mark is a comma. Use one mark throughout.")
    return text.str.replace(decimal, ".")


def _find_decimal(text: pd.Series, marks: Marks) -> str:
    unclear = text.str.fullmatch(TWO_WAYS)
    if len(own := marks_shown(text)):
        decimal = own.index[0]
        # A cell with two marks, such as 1,234.5, shows that this column groups its thousands.
        grouped = text.str.contains(r"[.,].*[.,]").any()
        doubtful = unclear & ~text.str.contains(decimal, regex=False) & (not grouped)
    elif marks.shown:
        # One file has one decimal mark, yet a column may have been pasted in from another.
        decimal = min(marks.shown)
        doubtful = unclear & (~text.str.contains(decimal, regex=False) | (len(marks.shown) > 1))
    elif marks.semicolons and not text.str.contains(".", regex=False).any():
        return ","
    else:
        # Points alone are in doubt only beside whole numbers, as in 87 and 1.234.
        decimal = "."
        whole = marks.semicolons and text.str.fullmatch(r"[+-]?\d{2,3}").any()
        doubtful = unclear & (text.str.contains(",") | whole)
    if doubtful.any():
        refuse(text, doubtful, "which may be a decimal or thousands. Say with decimal=',' or '.'.")
    return decimal
