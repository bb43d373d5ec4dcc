import numpy as np
import pandas as pd
import pytest

from gpssm_ppl.data.series import Series
from gpssm_ppl.fitting.arguments import future_inputs, with_columns_of

YEARS = pd.Index(range(1996, 2000), name="year")
MONTHS = pd.period_range("2024-01", periods=4, freq="M")


def history(index):
    return Series(range(4), range(4), index=index, input_names="valve")


@pytest.mark.parametrize(
    ("index", "right", "wrong"),
    [
        (YEARS, [2001, 2000], [2005, 2006]),
        (None, [5, 4], [6, 7]),
        ([0, 0.1, 0.2, 0.3], [0.5, 0.4], [0.5, 0.6]),
        (
            pd.to_timedelta(range(4), "s"),
            pd.to_timedelta([5, 4], "s"),
            pd.to_timedelta([5, 6], "s"),
        ),
        (MONTHS, pd.to_datetime(["2024-06", "2024-05"]), pd.to_datetime(["2024-06", "2024-07"])),
        (MONTHS.to_timestamp(), MONTHS[:1:-1] + 2, MONTHS[:2]),
        (MONTHS.to_timestamp(), ["2024-06-01", "2024-05-01"], ["2025-06-01", "2025-05-01"]),
    ],
)
def test_future_inputs_go_by_their_times(index, right, wrong):
    assert future_inputs(pd.Series([2, 1], right), history(index), 2).tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="one row for each step"):
        future_inputs(pd.Series([2, 1], wrong), history(index), 2)


def test_a_time_column_counts_and_row_numbers_do_not():
    plan = pd.DataFrame({"year": [2001, 2000], "valve": [2, 1]})
    assert future_inputs(plan, history(YEARS), 2).tolist() == [[1], [2]]
    for rows in ([0, 1], [4, 5]):
        assert future_inputs(plan.valve.set_axis(rows), history(YEARS), 2).tolist() == [[2], [1]]


def test_a_pandas_series_of_another_name_is_refused():
    with pytest.raises(ValueError, match=r"\['valve'\], but these data have \['pump'\]"):
        future_inputs(pd.Series([1, 2], name="pump"), history(YEARS), 2)


def test_new_data_must_have_the_step_of_the_fit():
    hours, days = (pd.date_range("2024-01-01", periods=4, freq=freq) for freq in "hD")
    with pytest.raises(ValueError, match=r"steps of D.*steps of h.*a model has one step.*step="):
        with_columns_of(history(days), history(hours))
    finer = Series(range(4), range(4), index=days, step="h", fill_inputs="hold")
    assert np.isfinite(with_columns_of(finer, history(hours)).y).sum() == 4
