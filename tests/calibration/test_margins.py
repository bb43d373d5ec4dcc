import numpy as np
import pytest
from scipy.signal import lfilter

from gpssm_ppl.calibration.margins import mean_score

TRIALS = 2000
SCORES = {
    "normal": lambda z: z,
    "skewed": lambda z: z**2 - 1,
    "autocorrelated": lambda z: lfilter([1], [1, -0.5], z),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(("origins", "overlap"), [(25, 1), (200, 1), (50, 5), (50, 20)])
def test_margins_miss_one_time_in_twenty(kind, origins, overlap):
    terms = SCORES[kind](np.random.default_rng(0).normal(size=(TRIALS, origins + 50)))
    scores = lfilter(np.ones(overlap), 1, terms)[:, 50:]
    missed = [abs((mean := mean_score(row, overlap)).value) > mean.margin for row in scores]
    assert np.mean(missed) == pytest.approx(0.05, abs=3 * np.sqrt(0.05 * 0.95 / TRIALS))


def test_too_few_forecasts_give_no_standard_error_and_equal_scores_give_zero():
    assert np.isnan(mean_score(np.arange(10.0), 5).se)
    assert mean_score(np.ones(11), 5).margin == 0
