import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_array_equal

from gpssm_ppl.data.limits import check_count, check_memory
from gpssm_ppl.data.series import Series, as_sequences, check_trainable

NAN = np.nan


@pytest.mark.parametrize(
    "y",
    [
        [1, None, 3],
        [1, pd.NA, 3],
        np.array([1, NAN, 3], np.float32),
        np.ma.array([1, -100, 3], mask=[0, 1, 0]),
        np.ma.masked_invalid([1, np.inf, 3]),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.DataFrame({"y": [1, None, 3]}, dtype="Float32"),
    ],
)
def test_every_form_of_gap_becomes_nan_in_float64(y):
    data = Series(y)
    assert_array_equal(data.y, np.array([[1], [NAN], [3]]), strict=True)
    assert (data.u.shape, data.output_names, data.input_names) == ((3, 0), ("y",), ())


def test_a_series_is_an_immutable_copy_also_after_pickling():
    source = np.arange(4.0)
    data = Series(source, source, name="run")
    source[:] = 9
    for copy in (data, data[:], pickle.loads(pickle.dumps(data))):
        assert_array_equal(copy.to_frame(), [[0, 0], [1, 1], [2, 2], [3, 3]])
        assert copy.name == "run"
        with pytest.raises(ValueError, match="read-only"):
            copy.u[0] = 1
        with pytest.raises(AttributeError):
            copy.y = source


def test_names_and_times_come_from_pandas():
    frame = pd.DataFrame({"a": [1, NAN], "b": [3, 4]}, pd.date_range("2024-01-01", periods=2))
    data = Series(frame[["a"]], frame.b)
    pd.testing.assert_frame_equal(data.to_frame(), frame.astype(float))
    assert repr(data) == (
        "Series(2 rows from 2024-01-01 to 2024-01-02, outputs ['a'], inputs ['b'], 1 missing)"
    )


def test_row_labels_left_by_sorting_do_not_undo_it():
    assert_array_equal(Series(pd.Series([3, 2, 1]).sort_values()).y[:, 0], [1, 2, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [1, np.inf]}, "Row 1 of column 'y' is 'inf'"),
        ({"y": [1, "high"]}, "Row 1 of column 'y' is 'high'"),
        ({"y": [1j, 2]}, "not real numbers"),
        ({"y": []}, "rows must be at least 1"),
        ({"y": [[1, 2], [3]]}, "must have shape"),
        ({"y": np.ones((2, 2, 2))}, "must have shape"),
        ({"y": np.ones((2, 300))}, "time must run down"),
        ({"y": [1, 2], "u": [1]}, "2 rows but u has 1"),
        ({"y": [1, 2], "u": [[1, 1], [1, NAN]]}, "'u1' is missing in row 1"),
        ({"y": [1, 2], "u": [NAN, 1], "fill_inputs": "hold"}, "no earlier value"),
        ({"y": [1, 2], "fill_inputs": "linear"}, "None or 'hold'"),
        ({"y": [1, 2], "output_names": ["a", "b"]}, "1 columns but 2 names"),
        ({"y": [1, 2], "u": [1, 2], "input_names": "y"}, "more than one"),
        ({"y": pd.Series([1, 2]), "u": pd.Series([1, 2], [1, 2])}, "different indexes"),
        ({"y": [1, 2], "index": ["a", "b"]}, "must hold numbers"),
        ({"y": [1, 2], "index": [3, 3]}, "3 is repeated"),
        ({"y": [1, 2], "index": [3, NAN]}, "row 1 is missing"),
        ({"y": [1, 2], "step": -1}, "positive spacing"),
        ({"y": [1, 2, 3], "index": [0, 1, 10**12]}, "mistyped time"),
        ({"y": range(5), "index": [0, 1, 2, 3.4, 4.4]}, "irregular: 3.4"),
        ({"y": range(12), "index": [*range(0, 110, 10), 55]}, "irregular: 55"),
        ({"y": range(3), "u": range(3), "index": [0, 1, 3]}, "absent step.*fill_inputs='hold'"),
    ],
)
def test_bad_data_are_refused_with_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        Series(**arguments)


GRIDS = {
    **{
        freq: pd.date_range("2023-12-20 09:00", periods=16, freq=freq)
        for freq in ("250ms", "15min", "h", "D", "B", "W", "MS", "ME", "BME", "QS", "YS", "YE")
    },
    "mid-month": pd.date_range("2024-01-15", periods=16, freq=pd.DateOffset(months=1)),
    "days over a clock change": pd.date_range("2024-03-27", periods=16, tz="Europe/London"),
    "hours over one": pd.date_range("2024-10-26 20:00", periods=16, freq="h", tz="Europe/London"),
    "periods": pd.period_range("2020Q1", periods=16, freq="Q"),
    "durations": pd.timedelta_range(0, periods=16, freq="9s"),
    "integers": pd.RangeIndex(1990, 2070, 5),
    "decimals": pd.Index(np.arange(16) / 4),
}


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_times_are_sorted_gaps_are_kept_and_the_future_continues(grid):
    rows = [11, 10, 9, 8, 7, 4, 3, 2, 0, 1]
    data = Series(rows, index=list(grid[rows]))
    assert_array_equal(data.y[:, 0], [0, 1, 2, 3, 4, NAN, NAN, 7, 8, 9, 10, 11])
    assert list(data.index) == list(grid[:12])
    assert list(data.future_index(4)) == list(grid[12:])
    assert list(data[2:3].future_index(13)) == list(grid[3:])
    joined = data[:4].followed_by(data[7:])
    assert joined.index.equals(data.index)
    assert np.isnan(joined.y[4:7]).all()


def test_rounded_times_keep_their_true_step():
    rows = np.delete(np.arange(3000), np.s_[1000:1500])
    data = Series(rows, index=np.round(rows / 750, 4))
    assert_array_equal(data.y[rows, 0], rows)
    assert data.step == pytest.approx(1 / 750, rel=1e-4)


def test_step_settles_what_the_times_cannot():
    day = pd.to_datetime(["2024-01-01"])
    with pytest.raises(ValueError, match="step="):
        Series([1], index=day).future_index(1)
    assert Series([1], index=day, step="MS").future_index(1)[0] == pd.Timestamp("2024-02-01")
    assert len(Series([1, 2, 3], index=[0, 2, 5], step=1)) == 6
    thursday_to_monday = pd.to_datetime(["2024-01-04", "2024-01-05", "2024-01-08"])
    assert [len(Series([1, 2, 3], index=thursday_to_monday, step=s)) for s in (None, "D")] == [3, 5]


def test_inputs_are_held_on_request():
    data = Series(range(4), [5, 6, NAN, 8], index=[0, 1, 3, 4], fill_inputs="hold")
    assert_array_equal(data.u[:, 0], [5, 6, 6, 6, 8])


def test_slices_keep_their_place_and_join_up():
    data = Series(range(10), range(10, 20))
    assert list(data[7:].index) == [7, 8, 9]
    assert data[:7].followed_by(data[7:]).to_frame().equals(data.to_frame())
    assert list(data[8:].followed_by(Series([1], [2])).index) == [8, 9, 10]
    with pytest.raises(ValueError, match="cannot follow"):
        data.followed_by(data[5:])
    with pytest.raises(ValueError, match="contiguous"):
        data[::2]
    with pytest.raises(ValueError, match="empty"):
        data[10:]


def test_sequences_must_be_alike():
    data = Series([1, 2])
    assert as_sequences(data) == as_sequences((data,)) == [data]
    for bad, message in [([], "empty"), (data.y, "ndarray"), ([data, Series([1], [1])], "same")]:
        with pytest.raises(ValueError, match=message):
            as_sequences(bad)


@pytest.mark.parametrize(
    ("second", "message"), [([NAN] * 4, "'y1' is missing"), ([7, 7, NAN, 7], "'y1' is constant")]
)
def test_an_output_that_cannot_be_learned_is_named(second, message):
    with pytest.raises(ValueError, match=message):
        check_trainable([Series(np.column_stack([range(4), second]))])


def test_observed_rows_are_counted_over_all_sequences():
    check_trainable([Series([1, 2]), Series([3, NAN, 4])])
    with pytest.raises(ValueError, match="4 observed rows, got 3"):
        check_trainable([Series([1, 2]), Series([3, NAN])])


@pytest.mark.parametrize(
    ("value", "message"),
    [(True, "whole"), (2.0, "whole"), (0, "at least 1, got 0"), (21, "at most 20, got 21")],
)
def test_counts_outside_the_limits_are_refused(value, message):
    assert check_count("state_dim", np.int32(20)) == 20
    with pytest.raises(ValueError, match=message):
        check_count("state_dim", value)


def test_work_larger_than_memory_is_refused():
    check_memory("A forecast", 1e6)
    with pytest.raises(ValueError, match="A forecast would need about"):
        check_memory("A forecast", 2 * psutil.virtual_memory().total)


def test_the_data_package_does_not_import_jax():
    modules = "gpssm_ppl.data.examples, gpssm_ppl.data.systems"
    code = f"import sys, {modules}; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
