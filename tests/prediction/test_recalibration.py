import warnings

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import norm

import gpssm_ppl as gp
from gpssm_ppl.prediction.recalibration import interval_failure, spread_factors

STEPS = 10


def autoregression(seed, length, noise=1.0):
    return lfilter([1], [1, -0.8], noise * np.random.default_rng(seed).normal(size=length))


def errors_of_the_unit_noise_model(y, origins):
    ahead = np.arange(STEPS)
    mean = y[origins - 1, None] * 0.8 ** (ahead + 1)
    return ((y[origins[:, None] + ahead] - mean) / np.sqrt(np.cumsum(0.64**ahead)))[..., None]


@pytest.fixture(scope="module")
def fit():
    return gp.fit(gp.GPSSM(1, 8), gp.Series(autoregression(0, 60)), "linear")


@pytest.mark.parametrize("noise", [0.3, 1.0, 3.0])
def test_coverage_is_restored_whatever_the_true_noise(noise):
    origins, held = np.arange(20, 220, 4), []
    for seed in range(40):
        errors = errors_of_the_unit_noise_model(autoregression(seed, 230, noise), origins)
        held.append(np.abs(errors) < norm.ppf(0.95) * spread_factors(errors, origins, origins))
    assert 0.87 < np.mean(held) < (0.93 if noise >= 1 else 0.98)


def test_only_outcomes_before_the_origin_count():
    origins = np.arange(20, 80, 3)
    errors = errors_of_the_unit_noise_model(autoregression(0, 90, 2.0), origins)
    rows = (origins[:, None] + np.arange(STEPS))[..., None]
    plain, hidden, fewer = (
        spread_factors(np.where(rows < known, errors, np.nan), origins, [50])
        for known in (90, 50, 49)
    )
    np.testing.assert_array_equal(plain, hidden)
    assert (plain != fewer).any()


def test_one_lucky_forecast_does_not_narrow_the_next():
    assert (spread_factors(np.zeros((1, STEPS, 1)), np.array([5]), [5, 30]) >= 1).all()


def test_a_noisier_history_warns_and_recalibration_widens_to_match(fit):
    history = gp.Series(autoregression(1, 200, 3.0))
    with pytest.warns(gp.CalibrationWarning, match="recalibrate=True") as caught:
        raw = fit.forecast(STEPS, history)
    assert caught[0].filename == __file__
    wide = fit.forecast(STEPS, history, recalibrate=True)
    np.testing.assert_allclose(wide.mean, raw.mean)
    true_sd = 3 * np.sqrt(np.cumsum(0.64 ** np.arange(STEPS)))
    np.testing.assert_allclose(np.log(wide.sd[:, 0] / true_sd), 0, atol=np.log(1.6))
    np.testing.assert_allclose(wide.samples.std(0), wide.sd, rtol=0.1)


def test_calibrated_forecasts_raise_no_alarm(fit):
    with warnings.catch_warnings(action="error", category=gp.CalibrationWarning):
        fit.forecast(STEPS)
    rng = np.random.default_rng(0)
    for length in (3, 20, 100, 1000):
        assert not any(interval_failure(rng.random((length, 2)), ("a", "b")) for _ in range(300))


def test_a_short_history_is_refused_with_the_length_needed(fit):
    with pytest.raises(ValueError, match="at least 24 observed rows, but this has 23"):
        fit.forecast(STEPS, fit.data[0][:23], recalibrate=True)
    assert np.isfinite(fit.forecast(STEPS, fit.data[0][:24], recalibrate=True).samples).all()
