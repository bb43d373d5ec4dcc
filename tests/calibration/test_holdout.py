import numpy as np
import pytest

import gpssm_ppl as gp
from gpssm_ppl.calibration.holdout import plan_holdout


def holdout(rows, horizon, stride=None, sequences=1):
    """Each outcome is its row's number in the test data."""
    data = gp.Series(np.arange(-10.0, rows))
    return plan_holdout([data[:10]] * sequences, [data[10:]] * sequences, horizon, stride, True)


@pytest.mark.parametrize("rows", [200, 350, 1500])
def test_one_step_forecasts_score_every_row(rows):
    np.testing.assert_array_equal(holdout(rows, 1).outcomes.ravel(), np.arange(rows))


@pytest.mark.parametrize("period", [2, 3, 4, 5, 7, 12, 24])
@pytest.mark.parametrize(("horizon", "origins"), [(1, 1500), (3, 500)])
def test_a_sample_of_origins_favours_no_season(period, horizon, origins):
    first = holdout(origins * period, horizon).outcomes[:, 0, 0].astype(int)
    assert len(first) <= origins
    expected = origins / period
    counts = np.bincount(first % period, minlength=period)
    np.testing.assert_allclose(counts, expected, atol=4 * np.sqrt(expected))


def test_many_short_sequences_are_not_all_scored_from_their_first_row():
    first = holdout(33, 30, sequences=100).outcomes[:, 0, 0]
    assert (len(first), set(first)) == (50, {0, 1, 2, 3})


def test_a_stride_is_kept_and_overlap_counts_the_forecasts_that_share_a_row():
    even = holdout(200, 12, stride=5)
    np.testing.assert_array_equal(even.outcomes[:, 0, 0], np.arange(0, 189, 5))
    for plan in (even, holdout(400, 30)):
        for steps in (1, 6, plan.horizon):
            rows = plan.outcomes[:, :steps].astype(int).ravel()
            assert plan.overlap(steps) == np.bincount(rows).max()
