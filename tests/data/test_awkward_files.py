"""Tables that could be read wrongly in silence: each is read rightly, or refused with a way out."""

from datetime import datetime, time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpssm_ppl.data.series import Series, check_trainable
from gpssm_ppl.data.tables import from_frame, read_csv

NAN = np.nan
NOISE = np.random.default_rng(0).normal(10, 1, 40).round(2)


@pytest.fixture
def read(tmp_path):
    def read(text, *columns, encoding="utf-8", **options):
        (tmp_path / "table.csv").write_text(text, encoding)
        return read_csv(tmp_path / "table.csv", *columns, **options)

    return read


def timed(times, header="t"):
    """A table whose y counts its rows."""
    times = times.split("|") if isinstance(times, str) else times
    return f"{header},y\n" + "".join(f"{t},{row}\n" for row, t in enumerate(times))


def dates(form, start, periods, freq):
    return list(pd.date_range(start, periods=periods, freq=freq).strftime(form))


def test_a_step_without_times_spaces_the_rows(read):
    frame = pd.DataFrame({"y": [1.0, 2, 3]})
    for data in (
        Series([1.0, 2, 3], step=0.1),
        from_frame(frame, "y", step=0.1),
        read("y\n1\n2\n3\n", "y", step=0.1),
    ):
        assert_array_equal(data.y[:, 0], [1, 2, 3])
        assert_allclose(data.followed_by(data).index, np.arange(6) / 10)
    assert list(Series(frame, step=5).index) == [0, 5, 10]
    assert Series(frame, step="15min").future_index(1)[0] == pd.Timedelta("45min")
    with pytest.raises(ValueError, match="needs dates"):
        Series(frame, step="MS")


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (dates("%m/%d/%y", "1960-01-31", 120, "ME"), "1970-01-31"),
        (dates("%b-%y", "1925-01-01", 960, "MS"), "2005-01-01"),
        ("Nov-20|Dec-20|Jan-21", "2021-02-01"),
        ("2020/11|2020/12|2021/01", "2021-02-01"),
        ("2020M11|2020M12|2021M01", "2021-02-01"),
        (dates("%Y.%m", "2020-01-01", 13, "MS"), "2021-02-01"),
        ("2020.09|2020.1|2020.11|2020.12|2021.01", "2021-02-01"),
        ("11.2020|12.2020|01.2021", "2021-02-01"),
        ("Q3 2020|Q4 2020|Q1 2021", "2021Q2"),
        ("2020-q4|2021-q1", "2021Q2"),
        ("2020-W52|2020-W53|2021-W01", "2021-01-11"),
        ("2023-12-30|2024-01-30|2024-02-29|2024-03-30", "2024-04-30"),
        ("2022-12-30|2023-01-30|2023-02-28", "2023-03-30"),
        ("2024013122|2024013123|2024020100", "2024-02-01 01:00"),
        ("22:00|23:00|00:00|01:00", "1 days 02:00:00"),
        (dates("%H:%M", "2024-01-01 18:00", 9, "6h"), "3 days 00:00:00"),
        ("2020.5|2020.75|2021.0|2021.25", "2021.5"),
        ("199998|199999|200000|200001", "200002"),
    ],
)
def test_times_are_consecutive_and_continue(read, times, following):
    data = read(timed(times), "y", time="t")
    assert_array_equal(data.y[:, 0], np.arange(timed(times).count("\n") - 1))
    assert str(data.future_index(1)[0]).startswith(following)


@pytest.mark.parametrize(
    ("times", "cause", "date_format"),
    [
        ("202251|202252|202301|202302", "Line 4.*jump.*%Y%V", "%Y%V"),
        ("20203|20204|20211|20212", "Line 4.*jump.*%Y%q", "%Y%q"),
        ("2020.3|2020.4|2021.1|2021.2", "Line 4.*jump", "%Y.%q"),
        ("2020365|2020366|2021001|2021002", "Line 4.*jump.*%Y%j", "%Y%j"),
        ("0940|0950|1000|1010", "Line 4.*jump.*%H%M", "%H%M"),
        ("2020-03|2020-04|2021-01|2021-02", "Line 4.*months or quarters.*%Y-%q", "%Y-%q"),
        ("Jan-20|Jan-21|Jan-22|Jan-23", "Line 2.*date_format=", "%b-%y"),
    ],
)
def test_doubtful_periods_are_refused_until_their_format_is_given(read, times, cause, date_format):
    with pytest.raises(ValueError, match=cause):
        read(timed(times), "y", time="t")
    assert_array_equal(read(timed(times), "y", time="t", date_format=date_format).y[:, 0], range(4))


@pytest.mark.parametrize(
    ("times", "options"),
    [
        ("22|23|0|1", {}),
        ("1|0|23|22", {}),
        ("11:00|12:00|01:00|02:00", {}),
        ("10:00 PM|11:00 PM|12:00 AM|01:00 AM", {"date_format": "%I:%M %p"}),
    ],
)
def test_times_that_go_round_are_not_sorted(read, times, options):
    with pytest.raises(ValueError, match=r"Line 4.*start again"):
        read(timed(times), "y", time="t", **options)


@pytest.mark.parametrize(("rows", "row", "year"), [(9, 4, 2042), (366, 200, 2025), (30, 0, 2014)])
def test_a_mistyped_year_is_refused_by_line(read, rows, row, year):
    days = dates("%Y-%m-%d", "2024-01-01", rows, "D")
    days[row] = f"{year}{days[row][4:]}"
    with pytest.raises(ValueError, match=f"Line {row + 2} of column 't' is '{year}.*step="):
        read(timed(days), "y", time="t")
    assert np.isfinite(read(timed(days), "y", time="t", step="D").y).sum() == rows


def test_long_real_gaps_are_kept(read):
    summers = [day for year in "123" for day in dates("%Y-%m-%d", f"202{year}-06-01", 60, "D")]
    assert len(read(timed(summers), "y", time="t")) == 790
    assert len(Series(range(100), index=[*range(50), *range(1000, 1050)])) == 1050


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("date,clock", "2024-01-31,23:00|2024-02-01,00:00"),
        ("date,clock", "31/01/2024,23.00.00|01/02/2024,00.00.00"),
        ("date,hour", "2024-01-31,23|2024-02-01,0"),
        ("date,hour", "2024-01-31,23|2024-01-31,24"),
        ("date,clock", "31/01/2024,23:00|31/01/2024,24:00"),
        ("date,clock", "2024-01-31,11:00 PM|2024-02-01,12:00 AM"),
        ("date,clock", "20240131,23:00|20240201,00:00"),
        ("year,month,day,hour", "2024,1,31,23|2024,2,1,0"),
    ],
)
def test_a_time_may_lie_in_several_columns(read, tmp_path, header, times):
    columns = header.split(",")
    data = read(timed(times, header), "y", time=columns)
    framed = from_frame(pd.read_csv(tmp_path / "table.csv"), "y", time=columns)
    for index in (data.index, framed.index):
        assert list(index) == list(pd.date_range("2024-01-31 23:00", periods=2, freq="h"))


@pytest.mark.parametrize(
    ("text", "decimal"),
    [
        ("1;1.234;0,5\n2;87;0,7\n", ","),
        ("1;1,234;0.5\n2;87;0.7\n", "."),
        ("1\t1.234\t0,5\n2\t87\t1\n", ","),
    ],
)
def test_another_columns_decimal_mark_puts_thousands_in_doubt(read, text, decimal):
    with pytest.raises(ValueError, match=r"Line 1.*decimal or thousands"):
        read(text, 1)
    assert_array_equal(read(text, 1, decimal=decimal).y[:, 0], [1234, 87])


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("1\t1,234\t0,5\n2\t87\t0,7\n", 1, [1.234, 87]),
        ("mode,y\noff,1\noff,2\noff,3\n" + "5,4\n" * 5, 1, [1, 2, 3, *[4] * 5]),
        ("mode,y\noff,1\nwarm,2\n" + "5,4\n" * 5, 1, [1, 2, *[4] * 5]),
        ("off,1\noff,2\noff,3\n" + "5,4\n" * 5, 1, [1, 2, 3, *[4] * 5]),
        ("t,y\ns,m\n0,1\n1,2\n", "y", [1, 2]),
        ("t,y\n[1/s],m3\n,Avg\n0,1\n1,2\n", "y", [1, 2]),
        ("a,y\n1,2\n3,4\n\nSource: logger 4\n", "y", [2, 4]),
        ("site,y\nA,NA\nA,2\n", "y", [NAN, 2]),
        ("a;y\n1;2\n3;4\n;;;;,,,\n;,,,\n", "y", [2, 4]),
    ],
)
def test_every_row_of_data_is_read_and_no_other(read, text, column, expected):
    assert_array_equal(read(text, column).y[:, 0], expected)


def test_a_column_chosen_by_number_is_not_named_after_its_unit(read):
    for top in ("t,y\ns,m", "Trial 3, May\nt,y"):
        assert read(f"{top}\n0,1\n1,2\n", 1).output_names == ("y",)


def test_settings_above_a_table_are_not_taken_for_rows(read):
    with pytest.raises(ValueError, match="'Rate,750' mixes text and numbers"):
        read("Run,A\nRate,750\n\n" + "1,2\n" * 4, 1)


@pytest.mark.parametrize("first", ["off,1\noff,2", "<0.5,x", "#DIV/0!,"])
def test_a_faulty_first_row_is_not_taken_for_units(read, first):
    with pytest.raises(ValueError, match="Line 2 of column 'y'"):
        read(f"y,u\n{first}\n1,2\n3,4\n5,6\n", "y")


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([-999, *NOISE], -999),
        ([9999, *NOISE], 9999),
        ([9.97e36, *NOISE], 9.97e36),
        ([-99.9, *NOISE], -99.9),
        ([-200, -200, *NOISE], -200),
        ([-200, -200, *(300 * NOISE).round()], -200),
        ([500, 500, *NOISE], 500),
        ([-999, 0, 1, 1, 0], -999),
    ],
)
def test_an_undeclared_code_is_refused_until_named_or_kept(read, values, code):
    text = "y\n" + "\n".join(map(str, values))
    with pytest.raises(ValueError, match=r"Line 2 of column 'y' is '.*missing=.*keep="):
        read(text, "y")
    assert np.isnan(read(text, "y", missing=code).y[0, 0])
    assert_array_equal(read(text, "y", keep=code).y[:, 0], values)


@pytest.mark.parametrize(
    "values",
    [
        [0, -200, -200, 0],
        [0, 9999, 0, 9999],
        [-200, 0, 200, -200, 100],
        [*[0] * 50, 1, 2, 3, 1, 500, 500],
        [*[0] * 50, 0.2, 1.4, 0.6, 80, 80],
        [0, 0, 0, *(1000 + NOISE)],
        [*[100] * 40, *(NOISE / 100)],
        [999, 1003, 1004],
    ],
)
def test_levels_zeros_and_spikes_are_data(values):
    assert_array_equal(from_frame(pd.DataFrame({"y": values}), "y").y[:, 0], values)


@pytest.mark.parametrize(
    ("header", "times", "cause"),
    [
        ("t", "2024-01-03|2024-01-02|2024-01-01", "Line 3.*earlier"),
        ("t", "03/01/2024|02/01/2024|01/01/2024", "Line 3.*earlier"),
        ("t", "20240101|20240102|20240104", "Line 4.*gap"),
        ("t", "2024-01-01|2024-01-02|Total", "Line 4.*'Total'"),
        ("n", "1|2|Total", "Line 4.*summary"),
        ("t", "2024-01-01|2024-01-02|Summe", "Line 4.*not a time"),
        ("time", "01:00|00:00|23:00", "Line 3.*earlier"),
        ("Year", "2003|2002|2001", "Line 3.*earlier"),
        ("d,c", "2024-01-01,01:00|2024-01-01,02:00|2024-01-01,04:00", "Line 4.*gap"),
    ],
)
def test_unused_dates_must_agree_with_the_rows(read, tmp_path, header, times, cause):
    with pytest.raises(ValueError, match=f"{cause}.*consecutive=True"):
        read(timed(times, header), "y")
    with pytest.raises(ValueError, match="consecutive=True"):
        from_frame(pd.read_csv(tmp_path / "table.csv"), "y")
    assert_array_equal(read(timed(times, header), "y", consecutive=True).y[:, 0], range(3))


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("t", "2024-01-04|2024-01-05|2024-01-08|2024-01-09"),
        ("t", "01/11/2023|01/12/2023|01/01/2024|01/02/2024"),
        ("t", "2024-01-01|2024-01-01|2024-01-02|2024-01-02"),
        ("t", [f"2024-01-01 00:00:{second}" for second in (10.1, 11.0, 12.1, 13.1)]),
        ("t,serviced", [f"2024-01-0{day},2020-01-0{9 - day}" for day in range(1, 5)]),
    ],
)
def test_unused_dates_in_order_change_nothing(read, header, times):
    assert_array_equal(read(timed(times, header), "y").y[:, 0], range(4))


def test_labels_left_by_dropna_are_refused_with_two_ways_out():
    frame = pd.DataFrame({"y": [1, 2, NAN, 4], "g": "a"}).dropna()
    for make in (lambda: Series(frame.y), lambda: from_frame(frame, "y", group="g")):
        with pytest.raises(ValueError, match=r"skip from 1 to 3.*rename_axis.*reset_index"):
            make()
    assert_array_equal(Series(frame.y.rename_axis("row")).y[:, 0], [1, 2, NAN, 4])
    assert_array_equal(Series(frame.y.reset_index(drop=True)).y[:, 0], [1, 2, 4])
    assert list(Series(pd.Series(NOISE)[:6:2]).index) == [0, 2, 4]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", ["Höhe °C", "µm", "débit m³/h", "€", "±½"])
def test_the_encodings_of_excel_are_read(read, encoding, name):
    data = read(f"t;{name}\n1;1,5\n2;2,5\n", 1, encoding=encoding)
    assert (data.output_names, data.y[:, 0].tolist()) == ((name,), [1.5, 2.5])


def test_a_workbook_is_read_like_text(tmp_path):
    day, path = datetime(2024, 1, 1), tmp_path / "book.xlsx"
    rows = [
        ["Trial 3", None, None],
        [None] * 3,
        ["day", "clock", "y"],
        [day, time(1), 1.234],
        [day, time(2), 987],
    ]
    pd.DataFrame(rows).to_excel(path, header=False, index=False)
    data = read_csv(path, "y", time=["day", "clock"])
    assert (data.index[1], data.y[:, 0].tolist()) == (datetime(2024, 1, 1, 2), [1.234, 987])
    with pd.ExcelWriter(path, mode="a") as book:
        pd.DataFrame({"y": [7]}).to_excel(book, sheet_name="Later")
    assert [read_csv(path, "y", sheet=sheet).y[0, 0] for sheet in ("Later", 1, "1")] == [7] * 3
    path.write_text("y\n1\n")
    with pytest.raises(ValueError, match="not an Excel workbook"):
        read_csv(path, "y")


def test_a_text_input_is_to_be_coded_as_numbers(read):
    with pytest.raises(ValueError, match=r"Line 2 of column 'wind' is 'NW'.*Code the text"):
        read("y,wind\n1,NW\n2,SE\n", "y", "wind")


def spaced(freq):
    return Series(NOISE[:5], index=pd.date_range("2024-01-01", periods=5, freq=freq))


def test_training_sequences_share_one_step():
    months = Series(NOISE[:2], index=pd.period_range("2024-07", periods=2, freq="M"))
    check_trainable([spaced("MS"), spaced("ME"), months, Series(NOISE)])
    check_trainable([spaced("D"), spaced("B"), spaced("24h")])
    for unlike in (
        [Series(NOISE), spaced("h"), spaced("D")],
        [months, spaced("QS")],
        [spaced("B"), Series(NOISE, index=pd.date_range("2024-01-01", periods=40))],
        [Series(NOISE, step=0.1), Series(NOISE, step=0.2)],
    ):
        with pytest.raises(ValueError, match="a model has one step"):
            check_trainable(unlike)
