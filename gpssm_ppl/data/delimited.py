"""The cells of a delimited text file: finding its separator, its header and its rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import pandas as pd

from gpssm_ppl.data.columns import MISSING
from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.limits import LIMITS
from gpssm_ppl.data.lines import read_lines

Column = str | int
SEPARATORS = ("\t", ";", "|", ",", " ")
# The header is sought, and the separator judged, within this many lines.
HEAD_LINES = 500
# A number, a date or a time of day, in any spelling.
VALUE = re.compile(r"[+−-]?[.,]?\d[\d.,:/+\sTZeE-]*")
# Numbers between runs of spaces, where any comma is a decimal mark.
SPACED_NUMBERS = re.compile(r"-?\d+(,\d+)?( +-?\d+(,\d+)?)+")
# What marks a cell as a value, even a faulty one, and not a unit such as m3 or 1/s.
NOT_A_UNIT = re.compile(r"^[#<>]|^\W*\d(?!/[^\W\d])|\d\d")


class Layout(NamedTuple):
    separator: str
    names: list[str]
    first_row: int  # lines before the data


def name_key(name: object) -> str:
    """A name without its case, stray spaces, or the apostrophe that guards it in spreadsheets."""
    return " ".join(normalize("NFKC", str(name)).lstrip("'").split()).casefold()


def find_column(names: Sequence[object], column: Column) -> tuple[int, str]:
    """The position of a column given by name or by number from 0, and what to call it."""
    exact = [place for place, name in enumerate(names) if name == column]
    places = exact or [
        place for place, name in enumerate(names) if name_key(name) == name_key(column)
    ]
    if len(places) > 1:
        raise ValueError(f"Columns {places} are all named {column!r}. Choose one by its number.")
    if places:
        return places[0], str(column).strip()
    if str(column).isdecimal() and int(column) < len(names):
        name = names[int(column)]
        return int(column), str(name if name != "" and names.count(name) == 1 else column).strip()
    shown = ", ".join(repr(str(name)[:60]) for name in names[:60])
    raise ValueError(
        f"There is no column {column!r}. The columns are {shown} (numbers 0 to {len(names) - 1})."
    )


def read_cells(
    path: FilePath,
    columns: Sequence[Column],
    separator: str | None,
    header: bool | None,
    skip: int,
    sheet: Column,
    decimal: str | None,
    missing: Sequence[object],
) -> tuple[pd.DataFrame, str]:
    """The text of a table that has `columns`, by line number, and its separator."""
    if separator is not None and len(separator) != 1:
        raise ValueError(f"separator must be one character, got {separator!r}.")
    most = LIMITS["rows"] + HEAD_LINES
    lines = read_lines(Path(path).expanduser(), sheet, skip, most + 1)
    if len(lines) > most:
        raise ValueError(f"The file is longer than the limit of {LIMITS['rows']:,} rows.")
    head, separators = lines[:HEAD_LINES], [separator] if separator else SEPARATORS
    if separator is None and decimal == "," and not any('"' in line for line in head):
        separators = [mark for mark in SEPARATORS if mark != ","]
    names = [column for column in columns if not str(column).isdecimal()]
    layout = _layout_by_names(head, separators, names) if names and header is not False else None
    layout = layout or _layout_by_values(head, separators, header)
    for column in columns:  # a wrong name explains more than the ragged rows that it leads to
        find_column(layout.names, column)
    rows = dict(_data_rows(lines, layout, skip))
    for line in _unit_lines(dict(islice(rows.items(), 3)), missing):
        del rows[line]
    cells = pd.DataFrame(list(rows.values()), pd.Index(rows, name="Line"), layout.names, object)
    return cells, layout.separator


def _unit_lines(rows: dict[int, list[str]], missing: Sequence[object]) -> list[int]:
    """The one or two rows under a header that hold only words, where numbers follow."""
    codes = {*MISSING, *(str(code).strip().lower() for code in missing)}
    above: dict[int, list[str]] = {}
    for line, row in rows.items():
        cells = [cell.strip() for cell in row]
        if any(map(NOT_A_UNIT.search, cells)):
            numeric = [place for place, cell in enumerate(cells) if VALUE.fullmatch(cell)]
            return [at for at in above if any(above[at][p].lower() not in codes for p in numeric)]
        if cells in above.values():  # words that repeat are data
            break
        above[line] = cells
    return []


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _head_rows(head: Sequence[str], separator: str) -> dict[int, list[str]]:
    """Lines that hold something, split one by one so that a stray quote in a title is harmless."""
    rows = (next(_split([line.removeprefix("# ")], separator), []) for line in head)
    return {at: [cell.strip() for cell in row] for at, row in enumerate(rows) if _width(row)}


def _width(row: Sequence[str]) -> int:
    """The number of cells, less empty ones at the end."""
    width = len(row)
    while width and not row[width - 1].strip().strip(",;"):
        width -= 1
    return width


def _layout_by_names(
    head: Sequence[str], separators: Sequence[str], names: Sequence[Column]
) -> Layout | None:
    """The line that holds all `names` and best matches the width of the rows below it."""
    wanted = set(map(name_key, names))
    ranked = []
    for separator in separators:
        rows = _head_rows(head, separator)
        for at, row in rows.items():
            if wanted <= set(map(name_key, row)):
                below = [other for line, other in rows.items() if line > at][:20]
                matches = [_width(other) <= _width(row) <= len(other) for other in below]
                share = round(sum(matches) / max(len(matches), 1))
                rank = (share, not head[at].startswith("# "), _width(row), -at)
                ranked.append((rank, Layout(separator, row[: _width(row)], at + 1)))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _is_value(cell: str) -> bool:
    return bool(VALUE.fullmatch(cell)) or cell.lower() in MISSING


def _layout_by_values(
    head: Sequence[str], separators: Sequence[str], header: bool | None
) -> Layout:
    """Data start at the first row of values, and a row of text above that is the header."""
    head = ["" if line.startswith("#") and line[1:4] != "N/A" else line for line in head]
    if not any(map(str.strip, head)):
        raise ValueError("The file has no rows of data.")
    separator = next((mark for mark in separators if _divides(head, mark)), separators[0])
    rows = _head_rows(head, separator)
    body = list(rows.values())[len(rows) // 2 :]
    counts = Counter(place for row in body for place, cell in enumerate(row) if _is_value(cell))
    numeric = {place for place, count in counts.items() if 2 * count >= len(body)}

    def values_in(row: list[str]) -> list[bool]:
        return [_is_value(cell) for place, cell in enumerate(row) if cell and place in numeric]

    first = next((at for at, row in rows.items() if set(values_in(row)) == {True}), None)
    if first is None:
        raise ValueError("The file has no rows of numbers. Check it, or give separator=.")
    width = max(map(_width, body))
    # Rows just above may be data too, with a word such as "off" in some column.
    earlier = [at for at in rows if at < first and len(rows[at]) >= width]
    mixed: list[int] = []
    while earlier and any(values_in(rows[earlier[-1]])):
        mixed.insert(0, earlier.pop())
    above = earlier[-1] if earlier else None
    if mixed:
        headed = above == first - len(mixed) - 1  # a row of names lies right above them
        first = mixed[0]
        words = [[cell for cell in rows[at] if not _is_value(cell)] for at in mixed]
        if header is None and not headed and words[0] not in words[1:]:
            raise ValueError(
                f"The row {head[first].strip()[:60]!r} mixes text and numbers. Say whether it "
                "names the columns with header=True or header=False, or pass it with skip_rows=."
            )
        above = above if headed else None
    titled = above is None and first > min(rows)
    pairs = width == 2 and all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in body)
    if titled and pairs and separator == "," and len(separators) > 1:
        raise ValueError(
            f"A row such as {head[first].strip()!r} may be two numbers or one with a decimal "
            "comma. Say which with separator=',' or decimal=','."
        )
    if header is False or (above is None and not header):
        return Layout(separator, [str(place) for place in range(width)], first)
    at = first if above is None else above
    # Bare words over a row of units are the names. A title would have spaces or numbers.
    upper = rows.get(at - 1, [])
    names = len(upper) == width > 1 and all(map(str.isidentifier, upper))
    at -= names and not any(map(NOT_A_UNIT.search, rows[at]))
    return Layout(separator, rows[at][: max(width, _width(rows[at]))], at + 1)


def _divides(head: Sequence[str], separator: str) -> bool:
    widths = [len(row) for row in _head_rows(head, separator).values()]
    if separator == "," and any(SPACED_NUMBERS.fullmatch(line.strip()) for line in head):
        return False
    return 2 * sum(width > 1 for width in widths) > len(widths)


def _is_footer(line: str, layout: Layout) -> bool:
    """Whether a line at the end is only separators, or a note in place of a row of cells."""
    note = len(layout.names) > 1 and layout.separator not in line and not _is_value(line)
    return note or not line.strip().strip(f'{layout.separator},;\t" ')


def _data_rows(lines: list[str], layout: Layout, skip: int) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line number, padded to the header's width."""
    separator, names, start = layout
    width, end = len(names), len(lines)
    while end > start and _is_footer(lines[end - 1].strip(" \n"), layout):
        end -= 1
    reader = _split(lines[start:end], separator)
    done = start
    for row in reader:
        text, line = lines[done], skip + done + 1
        previous, done = done, start + reader.line_num  # type: ignore[attr-defined]
        if done - previous > 1 and "".join(lines[previous:done]).count('"') % 2:
            raise ValueError(f"Line {line} opens a quotation mark that is never closed.")
        if text.startswith("# ") or (text.startswith("#") and len(row) < width):
            continue
        if not row or (len(row) == 1 and not text.strip()):
            if width == 1:
                raise ValueError(
                    f"Line {line} is blank, which in a file of one column may be a missing value "
                    "or nothing. Write NA there, or delete the line."
                )
            continue
        # Runs of spaces cannot show which cell a short row lacks.
        if len(row) != width and (_width(row) > width or separator == " "):
            raise ValueError(
                f"Line {line} has {_width(row)} cells separated by {separator!r}, but the table "
                f"has {width} columns. Correct the line, or give separator=."
            )
        yield line, row[:width] + [""] * (width - len(row))
