import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpssm_ppl.data.examples import hare_lynx, sunspots
from gpssm_ppl.data.limits import LIMITS
from gpssm_ppl.data.tables import from_frame, read_csv, read_inputs

NAN = np.nan
CLEAN = "u,y\n0.5,1.25\n-1,2.5\n2,-0.125\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def save(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


FORMS = {
    "clean": CLEAN,
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": 'u,y\n"0,5","1,25"\n-1,"2,5"\n2,"-0,125"\n',
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "spaces and decimal commas": SEMICOLONS.replace(";", "  "),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": "u,y" + CLEAN[3:].replace("\n", ",\n")[1:],
    "titles": 'Run 7 of y against u, 5" pipe\nRate,750\n\n' + CLEAN,
    "padded title": "Furnace;\n;\n" + SEMICOLONS,
    "comments": "# u,y\n#note\n" + CLEAN.replace("-1,", "# restart, warm\n-1,"),
    "names": CLEAN.replace("u,y", " U , Y "),
    "empty rows": CLEAN + ",\n\n,\n",
    "typeset minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("columns", [("y", "u"), (1, "0")])
@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_ordinary_forms_read_as_the_clean_file(saved, text, columns):
    data = read_csv(saved(text), *columns)
    assert_array_equal(data.to_frame(), [[1.25, 0.5], [2.5, -1], [-0.125, 2]])


@pytest.mark.parametrize(
    ("text", "column", "options", "expected"),
    [
        ("  1.0e-03\t  2.0e+00\t\n  3.0e-03\t  4.0e+00\t\n", "1", {}, [2, 4]),
        ("NA,1\n2,3\n4,5\n", 0, {}, [NAN, 2, 4]),
        ("0,1\n5,6\n", 1, {}, [1, 6]),
        ("0,1\n5,6\n", 1, {"header": True}, [6]),
        ("1,5\n2,5\n", 0, {"decimal": ","}, [1.5, 2.5]),
        ("# u y\n1 2\n3 4\n", "y", {}, [2, 4]),
        ("y\n1,5\n2,25\n", "y", {}, [1.5, 2.25]),
        ('y\n1\n""\n3\n\n\n', "y", {}, [1, NAN, 3]),
        (
            "y,x\n,1\nNA,1\n#N/A,1\n-200.0,1\n?,1\n3,1\n",
            "y",
            {"missing": [-200, "?"]},
            [NAN] * 5 + [3],
        ),
        ("x,y\n1,2\n,\n3,4\n", "y", {}, [2, NAN, 4]),
        ('y,x\n"1,234.5",1\n"1,010",1\n', "y", {}, [1234.5, 1010]),
        ("y;x\n1.234;1\n987;1\n", "y", {"decimal": ","}, [1234, 987]),
        ('y,note\n1,"two\nlines"\n2,\n', "y", {}, [1, 2]),
        ("y,x\nunit,unit\ny,x\n1,2\n", "y", {"skip_rows": 2}, [1]),
        ("t,y\n5,50\n4,40\n2,20\n1,10\n", "y", {"time": "t"}, [10, 20, NAN, 40, 50]),
    ],
)
def test_values_are_read_as_meant(saved, text, column, options, expected):
    assert_array_equal(read_csv(saved(text), column, **options).y[:, 0], expected)


@pytest.mark.parametrize(
    ("first", "second", "following"),
    [
        ("2024-01-30", "2024-01-31", "2024-02-01"),
        ("31/01/2024", "01/02/2024", "2024-02-02"),
        ("1/31/2024 11:00 PM", "2/1/2024 12:00 AM", "2024-02-01 01:00"),
        ("30.01.24", "31.01.24", "2024-02-01"),
        ("20240131", "20240201", "2024-02-02"),
        ("202312", "202401", "2024-02-01"),
        ("2024-03-31 00:00+00:00", "2024-04-01 00:00+01:00", "2024-04-02"),
        ("Jan 2024", "Feb 2024", "2024-03-01"),
        ("2024-03-31T00:00+00:00", "2024-03-31T02:00+01:00", "2024-03-31 02:00Z"),
    ],
)
def test_dates_in_many_spellings_continue(saved, first, second, following):
    data = read_csv(saved(f"t,y\n{first},1\n{second},2\n"), "y", time="t")
    assert len(data) == 2
    assert data.future_index(1)[0] == pd.Timestamp(following)


def test_ambiguous_dates_need_a_format(saved):
    path = saved("t,y\n01/02/2024,1\n01/03/2024,2\n")
    with pytest.raises(ValueError, match=r"day-first or month-first.*date_format='%d/%m/%Y'"):
        read_csv(path, "y", time="t")
    data = read_csv(path, "y", time="t", date_format="%d/%m/%Y")
    assert list(data.index.month) == [2, 3]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y\n1\n\n2\n", {}, "Line 3 is blank.*Write NA"),
        ("# note\nu,y\n1,2\n3,oops\n", {}, "Line 4 of column 'y' is 'oops'"),
        ("u,y\n1,2\n3,inf\n", {}, "Line 3 of column 'y' is 'inf'"),
        ("u,y\n1,2\n3,1e999\n", {}, "Line 3 of column 'y' is '1e999'"),
        ("y,u\n1,2\n#DIV/0!,3\n", {}, "Line 3 of column 'y'"),
        ("a,b\n1,2\n", {}, "no column 'y'. The columns are 'a', 'b'"),
        ("1,2\n3,4\n", {}, "numbers 0 to 1"),
        ("y,y\n1,2\n", {}, "by its number"),
        ("u,y\n1,2\n", {"inputs": 1}, "chosen twice"),
        ("u,y\n1,2\n,3\n", {"inputs": "u"}, "Line 3 of column 'u'.*fill_inputs"),
        ("u,y\n1,2\n1,2\n3,4,5\n", {}, "Line 4 has 3 cells"),
        ("u y\n1 2\n1 2\n3\n", {}, "Line 4 has 1 cells"),
        ('y,note\n1,"a\n2,b\n3,c\n', {}, "Line 2 opens a quotation"),
        ('y,u\n"1,234",1\n', {}, "decimal or thousands"),
        ('y,u\n"1,234",1\n1.5,1\n', {}, "decimal or thousands"),
        ("y;u\n1.234;1\n987;1\n", {}, "decimal or thousands"),
        ("t,y\n1,1\n1,2\n", {"time": "t"}, "repeated.*group="),
        ("t,y\n0,1\n2,1\n5,1\n", {"time": "t"}, "irregular.*step="),
        ("t,y\n1,1\n,2\n", {"time": "t"}, "Line 3.*needs a time"),
        ("t,y\n2024-02-28,1\n2024-02-30,2\n", {"time": "t"}, "Line 3.*read as a date"),
        ("g,y\nnorth,1\nNorth,2\n", {"group": "g"}, "Line 3.*letter case"),
        ("g,y\na,1\n,2\n", {"group": "g"}, "Line 3.*needs a group"),
        ("g,t,y\na,1,1\nb,1,2\nb,1,2\n", {"time": "t", "group": "g"}, "Group 'b'.*repeated"),
        (b"PK\3\4\0\0", {}, "not text"),
        ("", {}, "no rows"),
        ("u,y\n", {}, "no rows"),
    ],
)
def test_bad_files_are_refused_with_the_cause(saved, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_csv(saved(text), "y", **options)


def test_a_first_row_with_a_typo_is_not_taken_for_a_header(saved):
    with pytest.raises(ValueError, match="header=True or header=False"):
        read_csv(saved("1,2x\n3,4\n5,6\n"), 1)


def test_one_column_of_decimal_commas_is_not_taken_for_two(saved):
    with pytest.raises(ValueError, match="two numbers or one"):
        read_csv(saved("y\n1,5\n2,5\n"), 0)


def test_a_file_past_the_row_limit_is_refused(saved):
    with pytest.raises(ValueError, match="1,000,000 rows"):
        read_csv(saved("y\n" + "1\n" * 2 * LIMITS["rows"]), "y")


def test_long_tables_split_by_group_from_files_and_frames(saved):
    path = saved("site,day,y\nb,2,20\nNA,1,1\nb,1,10\nNA,2,2\nb,4,40\n")
    frame = pd.read_csv(path, keep_default_na=False)
    columns = {"outputs": "y", "time": "day", "group": "site"}
    for first, second in (
        read_csv(path, **columns),
        from_frame(frame, **columns),
        from_frame(frame.set_index(["site", "day"]), **columns),
    ):
        assert (first.name, second.name, first.index.name) == ("b", "NA", "day")
        assert_array_equal(first.y[:, 0], [10, 20, NAN, 40])
        assert_array_equal(second.y[:, 0], [1, 2])


def test_a_frame_keeps_its_dated_index_and_is_left_alone():
    frame = pd.DataFrame({"y": [1, -200, 3]}, pd.date_range("2024-01-01", periods=3, freq="MS"))
    data = from_frame(frame, "y", missing=-200)
    assert data.index.equals(frame.index)
    assert_array_equal(data.y[:, 0], [1, NAN, 3])
    assert frame.y.iloc[1] == -200


def test_future_inputs_are_read_without_outputs(saved):
    plan = read_inputs(saved("t;u\n2024-01-02;2,5\n2024-01-01;1,5\n"), "u", time="t")
    assert plan.to_dict() == {
        "u": {pd.Timestamp("2024-01-01"): 1.5, pd.Timestamp("2024-01-02"): 2.5}
    }


def test_the_sunspots_peak_in_1957():
    data = sunspots()
    assert (len(data), data.index[0], data.index[data.y.argmax()]) == (309, 1700, 1957)


def test_the_lynx_peak_a_year_after_the_hares():
    data = hare_lynx()
    assert (len(data), data.output_names) == (21, ("hare", "lynx"))
    assert data.index[data.y.argmax(0)].tolist() == [1903, 1904]


@seeded
@given(
    values=st.dictionaries(
        st.integers(0, 30), st.floats(allow_infinity=False), min_size=1, max_size=12
    ),
    marks=st.sampled_from([",.", ";,", "\t.", "|.", " ."]),
    newline=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "# logger 4\n", "Results\n\n"]),
    header=st.booleans(),
)
def test_any_table_is_read_back_exactly(saved, values, marks, newline, title, header):
    assume(header or len(values) > 1)  # one row alone cannot outvote a title
    separator, decimal = marks
    rows = [("t", "y")] * header
    rows += [(str(t), repr(y).replace(".", decimal)) for t, y in values.items()]
    text = title + "".join(separator.join(row) + newline for row in rows)
    y, t = ("y", "t") if header else (1, 0)
    data = read_csv(saved(text), y, time=t, step=1, keep=list(values.values()))
    assert_array_equal(
        data.y[:, 0], [values.get(t, NAN) for t in range(min(values), max(values) + 1)]
    )


@settings(seeded, max_examples=150)
@given(
    cells=st.lists(st.sampled_from([*'12,,;.-"# \t\n\n\n', "y", "NA", "2024-01-01", "\0"])),
    column=st.sampled_from(["y", 0, 1]),
    time=st.sampled_from([None, 0]),
)
@example(cells=[",\n"], column=0, time=None)
def test_any_text_gives_a_series_or_a_value_error(saved, cells, column, time):
    path = saved("".join(cells))
    try:
        data = read_csv(path, column, time=time)
    except ValueError as error:
        assert str(error).startswith(str(path))
    else:
        assert len(data) and not np.isinf(data.y).any()
