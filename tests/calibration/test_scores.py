import numpy as np
import pytest
from scipy.stats import norm

import gpssm_ppl as gp
from gpssm_ppl.calibration.arviz_views import stacking_weights
from gpssm_ppl.calibration.holdout import plan_holdout
from gpssm_ppl.calibration.scores import score_forecasts, summarise

NOISE = gp.Series(np.random.default_rng(0).normal(size=420))


def gaussian_scores(holdout, mean=0.0, sd=1.0):
    """Scores of N(mean, sd²) at every step, with its quantiles for draws."""
    quantiles = norm.ppf((np.arange(1000) + 0.5) / 1000, mean, sd)[:, None, None]

    def forecast(data, origin):
        index = data.index[origin : origin + holdout.horizon]
        ones = np.ones((1, len(index), 1))
        return gp.Forecast(quantiles * ones, mean * ones, sd * ones, index, ("y",))

    forecasts = (forecast(data, o) for data, origins in holdout.stretches for o in origins)
    return score_forecasts(forecasts, holdout)


def test_scores_match_the_gaussian_formulas_and_skip_missing_values():
    y = NOISE.y[:40, 0].copy()
    y[[22, 30]] = np.nan
    data = gp.Series(y)
    holdout = plan_holdout([data[:20]], [data[20:]], 4, 4, True)
    found = summarise(gaussian_scores(holdout, 0.3, 0.6).pointwise(), 1)
    z = (y[20:][~np.isnan(y[20:])] - 0.3) / 0.6
    crps = 0.6 * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    assert found["rmse"] == pytest.approx(0.6 * np.sqrt(np.mean(z**2)))
    assert found["nll"] == pytest.approx(np.log(0.6) - norm.logpdf(z).mean())
    assert found["crps"] == pytest.approx(crps.mean(), rel=1e-3)
    assert found["coverage_90"] == pytest.approx(np.mean(np.abs(z) < norm.ppf(0.95)))
    assert found["width_90"] == pytest.approx(1.2 * norm.ppf(0.95), rel=1e-3)


def test_stacking_finds_the_best_mixture_in_any_units():
    data = gp.Series(NOISE.y * 1e200)
    holdout = plan_holdout([data[:20]], [data[20:]], 8, 8, True)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        scores = {k: gaussian_scores(holdout, 0, sd * 1e200) for k, sd in [("a", 0.6), ("b", 1.5)]}
    shares, y = np.linspace(0, 1, 1001), NOISE.y[20:]
    mixed = np.log(shares * norm.pdf(y, 0, 0.6) + (1 - shares) * norm.pdf(y, 0, 1.5)).sum(0)
    assert stacking_weights(scores)["a"] == pytest.approx(shares[mixed.argmax()], abs=0.01)


def test_origins_cover_the_test_data_and_nothing_else():
    holdout = plan_holdout([NOISE[:100]], [NOISE[110:]], 30, None, True)
    origins = holdout.stretches[0].origins
    assert len(origins) in (46, 47)
    assert 110 <= origins[0] < 116 and 380 < origins[-1] <= 390
    np.testing.assert_array_equal(holdout.outcomes[-1], NOISE.y[origins[-1] :][:30])


def test_sequences_that_continue_nothing_warm_up_and_may_be_short():
    holdout = plan_holdout([NOISE[:50]], [NOISE[:4], NOISE[:20]], 30, None, False)
    assert holdout.horizon == 15
    assert [list(stretch.origins) for stretch in holdout.stretches] == [[2], [5]]
    assert np.isfinite(gaussian_scores(holdout).nll).sum() == 2 + 15
