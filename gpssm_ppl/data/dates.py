"""Columns of text as times. What could be read in two ways is refused."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import numpy as np
import pandas as pd

from gpssm_ppl.data.columns import MISSING, NUMBER, Marks, as_text, read_numbers, refuse

# Between the names of several time columns, in the name of the index that they make.
JOIN = " + "
YEAR, MONTH = r"(?:1[89]|2[01])\d\d", r"(?:0[1-9]|1[0-2])"
NUMERIC_DATES = {
    YEAR + MONTH: "%Y%m",
    rf"{YEAR}\.(?:{MONTH}|1)": "%Y.%m",
    rf"{MONTH}\.{YEAR}": "%m.%Y",
    YEAR + MONTH + r"[0-3]\d": "%Y%m%d",
    YEAR + MONTH + r"[0-3]\d[0-2]\d": "%Y%m%d%H",
    YEAR + MONTH + r"[0-3]\d[0-2]\d[0-5]\d": "%Y%m%d%H%M",
    YEAR + MONTH + r"[0-3]\d[0-2]\d[0-5]\d[0-5]\d": "%Y%m%d%H%M%S",
}


def _spellings(orders: str) -> list[str]:
    return [mark.join(f"%{c}" for c in order) for order in orders.split() for mark in "/.- "]


DAYS = [*_spellings("dmY mdY Ymd dmy mdy ymd dbY dBY dby bdY BdY Ybd"), "%b %d, %Y", "%B %d, %Y"]
DAYS.append("%Y%m%d")  # before a clock
DAYS.remove("%y.%m.%d")  # it would put every 31.01.24 in doubt
CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H.%M.%S"]
CLOCKS += [" %H", " %H %M", " %H %M %S"]  # from columns of their own
MONTHS = [*_spellings("bY BY mY Ym Yb YB"), "%YM%m"]
PERIODS = [
    form.replace("_", mark)
    for form in ("%Y_Q%q", "Q%q_%Y", "%qQ_%Y", "%Y_W%V")
    for mark in ("", *"/- ")
]
DURATION = r"(?:\d+ days? )?\d+:\d\d(?::\d\d(?:\.\d+)?)?"
DAY_END = r"[ T]24((?::00)*)$"
DAY = pd.Timedelta(days=1)


def joined(columns: pd.DataFrame) -> pd.Series:
    """One column of times from several, such as a date and an hour, with spaces between."""
    if columns.shape[1] == 1:
        return columns.iloc[:, 0]
    # Spreadsheets and pandas pad the parts: a date with midnight, an hour with ".0" or "0 days".
    padding = r" 00:00:00$|^0 days |\.0$"
    first, *rest = (
        as_text(part).str.replace(padding, "", regex=True) for _, part in columns.items()
    )
    text = first.str.cat([part.str.zfill(2) for part in rest], sep=" ").rename(
        JOIN.join(columns.columns)
    )
    return text.mask(np.any([part == "" for part in (first, *rest)], axis=0), "")


def read_times(column: pd.Series, date_format: str | None, marks: Marks) -> pd.Index:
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
    if formats := date_formats(text):
        dates = _read_dates(text, formats)
        _check_months(text, dates, formats[-1])
        return dates
    if text.str.fullmatch(r"[+-]?[0-9]{1,19}").all():
        return pd.Index(pd.to_numeric(text.astype(object)))
    if re.fullmatch(NUMBER, text.iloc[0].replace(",", ".")):
        return pd.Index(read_numbers(text, (), marks))
    if re.fullmatch(DURATION, text.iloc[0]):
        if not (timed := text.str.fullmatch(DURATION)).all():
            refuse(text, ~timed, "which is not a time such as 13:30. Correct it or delete the row.")
        return durations(text)
    return _read_dates(text, [])


def durations(text: pd.Series) -> pd.Index:
    return pd.TimedeltaIndex(text.mask(text.str.count(":") == 1, text + ":00"))


def past_midnight(times: pd.Index) -> pd.Index:
    """Times of day that go round the clock, as durations that keep to the order of the rows."""
    if times.dtype.kind != "m" or times.is_monotonic_increasing or times.max() > DAY:
        return times
    days = np.rint(np.unwrap(times / DAY, period=1) - times / DAY).to_numpy()
    run = (times + pd.to_timedelta(days - days.min(), unit="D")).rename(times.name)
    return run if run.is_monotonic_increasing or run.is_monotonic_decreasing else times


def date_formats(text: pd.Series) -> list[str]:
    """The formats in which the column may be written, judged by its first cell."""
    cell = text.iloc[0]
    if re.fullmatch(NUMBER, cell):
        forms = [form for form in NUMERIC_DATES if re.fullmatch(form, cell)]
        numbers = text[text.str.fullmatch(NUMBER)] if forms else text
        # 2020.1 is October that lost its zero only beside other months.
        dated = not re.fullmatch(r"\d+\.1", cell) or numbers.str.contains(r"\.\d\d").any()
        return [NUMERIC_DATES[f] for f in forms if dated and numbers.str.fullmatch(f).all()]
    if not re.search(r"\d\d", cell):
        return []
    if re.match(r"\d{4}-\d\d(?!.*[AaPp][Mm]$)", cell):
        return ["ISO8601"]
    formats = [*(day + clock for day in DAYS for clock in CLOCKS), *MONTHS]
    # In Jan-20, Jan-21, Jan-22 the numbers are more likely days than years.
    names = text.drop_duplicates().str[:3]
    if not (names == names.shift()).any():
        formats += _spellings("by By")
    periods = [form for form in PERIODS if parse_dates(text[:1], form).notna().all()]
    return periods or [form for form in formats if _fits(cell, form)]


def _fits(cell: str, date_format: str) -> bool:
    with suppress(ValueError):
        return bool(datetime.strptime(cell, date_format))
    return False


def _read_dates(text: pd.Series, formats: Sequence[str]) -> pd.Index:
    """The dates, if every format that reads the whole column agrees on them."""
    readings = {form: parse_dates(text, form) for form in formats}
    complete = [(form, dates) for form, dates in readings.items() if dates.notna().all()]
    if not complete:
        failures = [dates.isna() for dates in readings.values()] or [np.ones(len(text), bool)]
        refuse(
            text,
            max(failures, key=np.argmax),
            "which cannot be read as a date. Correct it, delete the row, or give date_format=, "
            "as in '%d/%m/%Y', with %q for a quarter and %V for a week.",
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
    index = pd.DatetimeIndex(first)
    return index.to_period("Q") if "%q" in first_format else index


def _check_months(text: pd.Series, dates: pd.Index, date_format: str) -> None:
    form = "%Y-%m" if date_format == "ISO8601" and len(text.iloc[0]) == 7 else date_format
    monthly = "%m" in form and "%d" not in form
    if monthly and 1 < dates.month.max() <= 4 and dates.year.nunique() > 1 < dates.month.nunique():
        refuse(
            text,
            dates.year != dates.year[0],
            "and no year goes past 4, so these may be months or quarters. Say which with "
            f"date_format={form!r} or date_format={form.replace('%m', '%q')!r}.",
        )


def parse_dates(text: pd.Series, date_format: str) -> pd.Series:
    """Dates, or NaT. Beyond `strptime`, %q is a quarter and %V alone is a week's Monday."""
    if "%q" in date_format:
        pattern = re.escape(date_format).replace("%Y", r"(?P<year>\d{4})")
        if "year" not in pattern:
            raise ValueError(f"A date_format with %q needs %Y too, got {date_format!r}.")
        parts = text.str.extract(f"(?i)^{pattern.replace('%q', '0?(?P<quarter>[1-4])')}$")
        months = parts["quarter"].map({"1": "01", "2": "04", "3": "07", "4": "10"})
        text, date_format = parts["year"] + months.astype("string"), "%Y%m"
    elif "%V" in date_format and not re.search("%[aAuw]", date_format):
        text, date_format = text + " 1", date_format.replace("%Y", "%G") + " %u"
    elif date_format == "%Y.%m" and text.str.contains(".0", regex=False).any():
        text = text.str.ljust(len("2020.10"), "0")
    # A change of clocks gives one column several offsets from UTC. Daily rows are then even by
    # the local clock, and faster ones by UTC.
    parts = text.str.extract(r"(\d\d:\d\d(?::\d\d)?)(?:\.\d+)? ?(Z|[+-]\d\d:?\d*)$")
    clocks, offsets = parts.nunique()
    if offsets > 1 and clocks == 1 and date_format == "ISO8601":
        text, offsets = text.str[: len("2024-01-31 00:00")], 0
    dates = pd.to_datetime(text, format=date_format, errors="coerce", utc=bool(offsets > 1))
    if dates.hasnans and (ends := dates.isna() & text.str.match(".*" + DAY_END)).any():
        starts = parse_dates(text[ends].str.replace(DAY_END, " 00\\1", regex=True), date_format)
        dates = dates.fillna(starts + DAY)
    return _in_one_century(dates) if "%y" in date_format and dates.notna().any() else dates


def _in_one_century(dates: pd.Series) -> pd.Series:
    """Two-digit years as the shortest record that they can make, which ends before 2050."""
    years = np.unique(dates.dropna().dt.year)
    last = years[np.diff(years, append=years[0] + 100).argmax()]
    late = dates.dt.year > (last if last < 2050 else last - 100)
    return dates.mask(late, dates - pd.DateOffset(years=100))
