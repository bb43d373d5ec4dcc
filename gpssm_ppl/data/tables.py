"""Series from files and data frames.

Columns are chosen by name, whatever its letter case, or by number, counting from 0.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpssm_ppl.data.codes import check_codes
from gpssm_ppl.data.columns import Marks, as_text, marks_shown, point_at, read_numbers, refuse
from gpssm_ppl.data.dates import joined, past_midnight, read_times
from gpssm_ppl.data.delimited import HEAD_LINES, Column, find_column, name_key, read_cells
from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.limits import check_count
from gpssm_ppl.data.lines import is_workbook
from gpssm_ppl.data.row_order import check_order
from gpssm_ppl.data.series import Series, are_row_labels, check_row_labels
from gpssm_ppl.data.times import BadTime, Step

Columns = Column | Sequence[Column]


class _Request(NamedTuple):
    """What to take from a table, and how to read it."""

    outputs: list[Column]
    inputs: list[Column]
    time: list[Column]
    group: Column | None
    missing: list[object]
    keep: list[object]
    date_format: str | None
    decimal: str | None
    step: Step
    fill_inputs: str | None
    consecutive: bool

    @property
    def columns(self) -> list[Column]:
        return [*self.outputs, *self.inputs, *self.time, *_listed(self.group)]


def read_csv(
    path: FilePath,
    outputs: Columns,
    inputs: Columns = (),
    *,
    time: Columns | None = None,
    group: Column | None = None,
    missing: object = (),
    keep: object = (),
    date_format: str | None = None,
    decimal: str | None = None,
    step: Step = None,
    fill_inputs: str | None = None,
    consecutive: bool = False,
    separator: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
    sheet: str | int = 0,
) -> Any:
    """Read a text table or an .xlsx sheet as a Series, or with `group` as a list of Series.

    Args:
        path: The file. Its separator, decimal mark, title rows and header are found.
        outputs, inputs: One column or a list, each by name or by number from 0.
        time: A column of numbers or dates, or a list such as year, month and day. Rows are sorted
            by it, and absent steps are missing.
        group: A column that says which sequence each row belongs to.
        missing: Codes, such as -200, that mean a missing value. Empty cells and NA always do.
        keep: Values that look like such codes but are real.
        date_format: How the dates are written, such as "%d/%m/%Y".
        decimal: The decimal mark, "." or ",".
        step, fill_inputs: As for `Series`.
        consecutive: Without `time`, take the rows as they lie, whatever dates they carry.
        separator: The character between cells; " " stands for any run of spaces.
        header: Whether the table starts with a row of names.
        skip_rows: Lines to ignore at the top of the file.
        sheet: A workbook's sheet, by name or by number from 0.
    """
    options = (
        _listed(missing),
        _listed(keep),
        date_format,
        decimal,
        step,
        fill_inputs,
        consecutive,
    )
    request = _Request(_listed(outputs), _listed(inputs), _listed(time), group, *options)
    check_count("outputs", len(request.outputs))
    return _read_file(path, request, separator, header, skip_rows, sheet)


def read_inputs(
    path: FilePath,
    inputs: Columns,
    *,
    time: Columns | None = None,
    missing: object = (),
    keep: object = (),
    date_format: str | None = None,
    decimal: str | None = None,
    step: Step = None,
    fill_inputs: str | None = None,
    consecutive: bool = False,
    separator: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
    sheet: str | int = 0,
) -> pd.DataFrame:
    """Read a file of future inputs, indexed by `time` if given. Options are as for `read_csv`."""
    options = (
        _listed(missing),
        _listed(keep),
        date_format,
        decimal,
        step,
        fill_inputs,
        consecutive,
    )
    request = _Request([], _listed(inputs), _listed(time), None, *options)
    check_count("inputs", len(request.inputs))
    return _read_file(path, request, separator, header, skip_rows, sheet).to_frame().iloc[:, 1:]


def from_frame(
    frame: pd.DataFrame,
    outputs: Columns,
    inputs: Columns = (),
    *,
    time: Columns | None = None,
    group: Column | None = None,
    missing: object = (),
    keep: object = (),
    date_format: str | None = None,
    decimal: str | None = None,
    step: Step = None,
    fill_inputs: str | None = None,
    consecutive: bool = False,
) -> Any:
    """A Series, or with `group` a list of Series, from a DataFrame. Options are as for `read_csv`.

    `time` and `group` may name levels of the index. Without `time`, the index gives the times.
    """
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"from_frame takes a pandas DataFrame, got {type(frame).__name__}.")
    options = (
        _listed(missing),
        _listed(keep),
        date_format,
        decimal,
        step,
        fill_inputs,
        consecutive,
    )
    request = _Request(_listed(outputs), _listed(inputs), _listed(time), group, *options)
    check_count("outputs", len(request.outputs))
    for level in (*request.time, group):
        if level is not None and level in frame.index.names and level not in frame.columns:
            frame = frame.assign(**{str(level): frame.index.get_level_values(level)})
            frame = frame.reset_index(level, drop=True)
    index = pd.RangeIndex(len(frame)) if consecutive else frame.index
    if not request.time and are_row_labels(index):
        check_row_labels(index)
    return _build(frame.set_axis(pd.RangeIndex(len(frame), name="Row")), request, index)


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
    path: FilePath,
    request: _Request,
    separator: str | None,
    header: bool | None,
    skip_rows: int,
    sheet: str | int,
) -> Any:
    with _blaming(f"{path} (sheet {sheet!r})" if is_workbook(path) else path):
        table, separator = read_cells(
            path,
            request.columns,
            separator,
            header,
            skip_rows,
            sheet,
            request.decimal,
            request.missing,
        )
        if request.time or request.group is not None:
            table = table[(_divide(table, request)[0] != "").any(axis=1)]
        return _build(table, request, pd.RangeIndex(len(table)), semicolons=separator == ";")


def _divide(table: pd.DataFrame, request: _Request) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The columns of the request, in its order, and the others."""
    found = [find_column(list(table.columns), column) for column in request.columns]
    places, labels = map(list, zip(*found, strict=True))
    unused = table.iloc[:, [place for place in range(table.shape[1]) if place not in places]]
    return table.iloc[:, places].set_axis(labels, axis=1), unused.rename(columns=str)


def _build(
    table: pd.DataFrame, request: _Request, index: pd.Index, semicolons: bool = False
) -> Series | list[Series]:
    cells, unused = _divide(table, request)
    if cells.empty:
        raise ValueError("The table has no rows of data.")
    check_count("rows", len(cells))
    if cells.columns.has_duplicates:
        raise ValueError(
            f"Column {cells.columns[cells.columns.duplicated()][0]!r} is chosen twice."
        )
    split, width = len(request.outputs), len(request.outputs) + len(request.inputs)
    sample = table.iloc[:: 1 + len(table) // HEAD_LINES].select_dtypes(exclude="number")
    shown = marks_shown(as_text(pd.Series(sample.to_numpy(object).ravel())))
    marks = Marks(request.decimal, set(shown.index), semicolons)
    values = cells.iloc[:, :width].apply(read_numbers, args=(request.missing, marks))
    for name in values.columns:
        check_codes(cells[name], values[name], request.keep)
    for name in values.columns[split:]:
        if request.fill_inputs is None and values[name].isna().any():
            refuse(
                cells[name],
                values[name].isna(),
                "but inputs cannot be missing. Supply it, or repeat the last known value with "
                "fill_inputs='hold'.",
            )
    if request.time:
        written = joined(cells.iloc[:, width : width + len(request.time)])
        times = read_times(written, request.date_format, marks)
    groups = [] if request.group is None else list(_groups(cells.iloc[:, -1]))
    if are_row_labels(index) and not (request.time or request.consecutive):
        check_order(unused, [rows for _, rows in groups] or [np.arange(len(cells))])
    values = values.set_axis(index)

    def sequence(rows: Any, name: object = None) -> Series:
        part = values.iloc[rows]
        if name is not None and are_row_labels(index):
            part = part.reset_index(drop=True)
        try:
            return Series(
                # A table of inputs alone passes the same checks, beside one empty output.
                part.iloc[:, :split] if split else pd.DataFrame({"": np.nan}, part.index),
                part.iloc[:, split:],
                index=past_midnight(times[rows]) if request.time else None,
                name=name,
                step=request.step,
                fill_inputs=request.fill_inputs,
            )
        except BadTime as error:
            if not request.time:
                raise
            raise ValueError(f"{point_at(written.iloc[rows], error.row)}. {error}") from None

    if request.group is None:
        return sequence(slice(None))
    sequences, total = [], 0
    for label, rows in groups:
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
