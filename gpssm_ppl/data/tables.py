"""Series from files and data frames.

Columns are chosen by name, whatever its letter case, or by number, counting from 0.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpssm_ppl.data.columns import as_text, read_numbers, read_times, refuse
from gpssm_ppl.data.delimited import Column, find_column, name_key, read_cells
from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.limits import check_count
from gpssm_ppl.data.series import Series
from gpssm_ppl.data.times import Step

Columns = Column | Sequence[Column]


class _Request(NamedTuple):
    """What to take from a table, and how to read it."""

    outputs: list[Column]
    inputs: list[Column]
    time: Column | None
    group: Column | None
    missing: list[object]
    date_format: str | None
    decimal: str | None
    step: Step
    fill_inputs: str | None

    @property
    def columns(self) -> list[Column]:
        labels = [column for column in (self.time, self.group) if column is not None]
        return [*self.outputs, *self.inputs, *labels]


def read_csv(
    path: FilePath,
    outputs: Columns,
    inputs: Columns = (),
    *,
    time: Column | None = None,
    group: Column | None = None,
    missing: object = (),
    date_format: str | None = None,
    decimal: str | None = None,
    step: Step = None,
    fill_inputs: str | None = None,
    separator: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
) -> Any:
    """Read a UTF-8 text table as a Series, or with `group` as a list of Series.

    Args:
        path: The file. Its separator, decimal mark, title rows and header are found.
        outputs, inputs: One column or a list, each by name or by number from 0.
        time: A column of numbers or dates. Rows are sorted by it, and absent steps are missing.
        group: A column that says which sequence each row belongs to.
        missing: Codes, such as -200, that mean a missing value. Empty cells and NA always do.
        date_format: How the dates are written, such as "%d/%m/%Y".
        decimal: The decimal mark, "." or ",".
        step, fill_inputs: As for `Series`.
        separator: The character between cells; " " stands for any run of spaces.
        header: Whether the table starts with a row of names.
        skip_rows: Lines to ignore at the top of the file.
    """
    options = (_listed(missing), date_format, decimal, step, fill_inputs)
    request = _Request(_listed(outputs), _listed(inputs), time, group, *options)
    check_count("outputs", len(request.outputs))
    return _read_file(path, request, separator, header, skip_rows)


def read_inputs(
    path: FilePath,
    inputs: Columns,
    *,
    time: Column | None = None,
    missing: object = (),
    date_format: str | None = None,
    decimal: str | None = None,
    step: Step = None,
    fill_inputs: str | None = None,
    separator: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
) -> pd.DataFrame:
    """Read a file of future inputs, indexed by `time` if given. Options are as for `read_csv`."""
    options = (_listed(missing), date_format, decimal, step, fill_inputs)
    request = _Request([], _listed(inputs), time, None, *options)
    check_count("inputs", len(request.inputs))
    return _read_file(path, request, separator, header, skip_rows).to_frame().iloc[:, 1:]


def from_frame(
    frame: pd.DataFrame,
    outputs: Columns,
    inputs: Columns = (),
    *,
    time: Column | None = None,
    group: Column | None = None,
    missing: object = (),
    date_format: str | None = None,
    decimal: str | None = None,
    step: Step = None,
    fill_inputs: str | None = None,
) -> Any:
    """A Series, or with `group` a list of Series, from a DataFrame. Options are as for `read_csv`.

    `time` and `group` may name levels of the index. Without `time`, the index gives the times.
    """
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"from_frame takes a pandas DataFrame, got {type(frame).__name__}.")
    options = (_listed(missing), date_format, decimal, step, fill_inputs)
    request = _Request(_listed(outputs), _listed(inputs), time, group, *options)
    check_count("outputs", len(request.outputs))
    for level in (time, group):
        if level is not None and level in frame.index.names and level not in frame.columns:
            frame = frame.assign(**{str(level): frame.index.get_level_values(level)})
            frame = frame.reset_index(level, drop=True)
    found = [find_column(list(frame.columns), column) for column in request.columns]
    places, labels = map(list, zip(*found, strict=True))
    cells = frame.iloc[:, places].set_axis(labels, axis=1)
    return _build(cells.set_axis(pd.RangeIndex(len(frame), name="Row")), request, frame.index)


def _listed(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if pd.api.types.is_list_like(items) else [items]


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{source}: {error}") from None


def _read_file(
    path: FilePath, request: _Request, separator: str | None, header: bool | None, skip_rows: int
) -> Any:
    with _blaming(path):
        cells, separator = read_cells(
            path, request.columns, separator, header, skip_rows, request.decimal
        )
        if request.time is not None or request.group is not None:
            cells = cells[(cells != "").any(axis=1)]
        return _build(cells, request, pd.RangeIndex(len(cells)), semicolons=separator == ";")


def _build(
    cells: pd.DataFrame, request: _Request, index: pd.Index, semicolons: bool = False
) -> Series | list[Series]:
    """Make series from `cells`, whose columns are those of the request, in its order."""
    if cells.empty:
        raise ValueError("The table has no rows of data.")
    check_count("rows", len(cells))
    if cells.columns.has_duplicates:
        raise ValueError(
            f"Column {cells.columns[cells.columns.duplicated()][0]!r} is chosen twice."
        )
    split, width = len(request.outputs), len(request.outputs) + len(request.inputs)
    values = cells.iloc[:, :width].apply(
        read_numbers, args=(request.missing, request.decimal, semicolons)
    )
    for name in values.columns[split:]:
        if request.fill_inputs is None and values[name].isna().any():
            refuse(
                cells[name],
                values[name].isna(),
                "but inputs cannot be missing. Supply it, or repeat the last known value with "
                "fill_inputs='hold'.",
            )
    times = None
    if request.time is not None:
        times = read_times(cells.iloc[:, width], request.date_format, request.decimal, semicolons)
    values = values.set_axis(index)

    def sequence(rows: Any, name: object = None) -> Series:
        part = values.iloc[rows]
        if name is not None and part.index.name is None and part.index.dtype.kind == "i":
            part = part.reset_index(drop=True)
        return Series(
            # A table of inputs alone passes the same checks, beside one unnamed, empty output.
            part.iloc[:, :split] if split else pd.DataFrame({"": np.nan}, part.index),
            part.iloc[:, split:],
            index=None if times is None else times[rows],
            name=name,
            step=request.step,
            fill_inputs=request.fill_inputs,
        )

    if request.group is None:
        return sequence(slice(None))
    sequences, total = [], 0
    for label, rows in _groups(cells.iloc[:, -1]):
        with _blaming(f"Group {label!r}"):
            sequences.append(sequence(rows, label))
        total = check_count("rows", total + len(sequences[-1]))
    return sequences


def _groups(labels: pd.Series) -> Iterator[tuple[object, np.ndarray]]:
    """Each label with the positions of its rows, in order of first appearance."""
    text = as_text(labels)
    if (text == "").any():
        refuse(text, text == "", "but every row needs a group. Fill it in or delete the row.")
    codes, names = pd.factorize(text if pd.api.types.is_string_dtype(labels) else labels)
    if (alike := names.map(name_key).duplicated()).any():
        refuse(
            text,
            codes == alike.argmax(),
            "which differs from an earlier group only in letter case or spacing. Spell the two "
            "alike if they are one sequence, or rename one.",
        )
    rows = pd.Series(codes).groupby(codes).indices
    return ((name, rows[code]) for code, name in enumerate(names.tolist()))
