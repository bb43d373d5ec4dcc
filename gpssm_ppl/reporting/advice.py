"""What to try next, where the best backend's forecasts show a fault that has a known remedy.

Most of the checks use one-step forecasts, whose errors a right model makes independent.
"""

import numpy as np
from scipy.special import ndtri

from gpssm_ppl.calibration.comparison import Comparison
from gpssm_ppl.calibration.margins import mean_score
from gpssm_ppl.calibration.scores import Scores

WORSENING = 0.3  # nats a value
OUTLYING = 3.3  # a normal score that 1 in 1,000 exceed
OUTLIERS = 0.02  # a share of those that is too many
BEHIND = 0.1  # nats a value
CORRELATION, PAIRS = 0.3, 30
NEGATIVE = 0.1  # a share of intervals


def best_backend(comparison: Comparison) -> str | None:
    labels = list(comparison.backend_fits)
    return comparison.table.nll[labels].idxmin() if labels else None


def coverage_of(comparison: Comparison, label: str) -> tuple[float, float]:
    """The share of outcomes in a method's 90% intervals, and its 95% margin."""
    covered = comparison.scores[label].covered
    coverage = mean_score(covered, comparison.holdout.overlap())
    # Intervals that never miss have an estimated error of zero, which is too little.
    least = 2 * np.sqrt(0.9 * 0.1 / np.isfinite(covered).sum())
    return coverage.value, np.maximum(coverage.margin, least)


def next_steps(comparison: Comparison) -> list[str]:
    if (label := best_backend(comparison)) is None:
        return []
    scores, sentences = comparison.scores[label], []
    origins = [stretch.origins for stretch in comparison.holdout.stretches]
    normal = ndtri(scores.pit[:, 0].clip(1e-9, 1 - 1e-9))
    is_gaussian = comparison.fits[label].model.likelihood == "gaussian"
    coverage, margin = coverage_of(comparison, label)
    can_update = not comparison.update_every and _continues(comparison, label)
    if len(origins) == 1 and can_update and _worsens(scores):
        sentences.append(
            f"The forecasts of {label} get worse as the test data go on, so the system may be "
            "changing. Learn from new rows with update, and score that with update_every."
        )
    elif (correlation := _correlation(normal, np.concatenate(origins))) is not None:
        sentences.append(
            f"Each one-step error of {label} foretells the next (correlation {correlation:.2f}), "
            "so the model misses some memory. Try more states, or input_lags."
        )
    elif (regression := _better_regression(comparison, scores)) is not None:
        sentences.append(
            f"One step ahead, {regression} beats {label} by a regression on the last few rows, so "
            "the model may miss some memory. Try more states, or input_lags."
        )
    elif is_gaussian and _has_outliers(normal[np.isfinite(normal)]):
        sentences.append(
            f"A few outcomes lie far outside the forecasts of {label}, while most lie well inside. "
            "Try the likelihood student_t."
        )
    elif coverage < 0.9 - margin and can_update:
        sentences.append(
            f"The errors of {label} are larger than its training data led it to expect. Learn from "
            "new rows with update, and score that with update_every."
        )
    if is_gaussian and _ignores_sign(comparison, scores):
        sentences.append(
            f"The data are never negative, but the intervals of {label} often are. Try the "
            "likelihood lognormal, or negative_binomial for counts."
        )
    return sentences


def _continues(comparison: Comparison, label: str) -> bool:
    """Whether the test data follow the training data, as updates need."""
    train, whole = comparison.fits[label].data[0], comparison.holdout.stretches[0].data
    return np.array_equal(whole.y[: len(train)], train.y, equal_nan=True)


def _worsens(scores: Scores) -> bool:
    half = len(scores.nll) // 2
    change = mean_score(scores.nll[-half:, 0] - scores.nll[:half, 0], 1) if half else None
    return change is not None and change.value > np.maximum(change.margin, WORSENING)


def _correlation(normal: np.ndarray, origins: np.ndarray) -> float | None:
    """That of errors one row apart, if it is large and beyond chance."""
    pairs = np.stack([normal[:-1], normal[1:]])[:, np.diff(origins) == 1].reshape(2, -1)
    pairs = pairs[:, np.isfinite(pairs).all(0)]
    if pairs.shape[1] < PAIRS or not np.ptp(pairs, 1).all():
        return None
    correlation = np.corrcoef(pairs)[0, 1]
    return correlation if abs(correlation) > max(CORRELATION, 3 / pairs.shape[1] ** 0.5) else None


def _better_regression(comparison: Comparison, scores: Scores) -> str | None:
    """The label of a GP-NARX baseline whose one-step forecasts are clearly better."""
    for label, theirs in comparison.scores.items():
        gap = mean_score(scores.nll[:, 0] - theirs.nll[:, 0], 1)
        is_regression = comparison.fits[label].backend == "gp-narx"
        if is_regression and gap.value > np.maximum(gap.margin, BEHIND):
            return label
    return None


def _has_outliers(normal: np.ndarray) -> bool:
    many = (abs(normal) > OUTLYING).sum() >= max(3, OUTLIERS * len(normal))
    return bool(many and np.median(abs(normal)) < ndtri(0.8))


def _ignores_sign(comparison: Comparison, scores: Scores) -> bool:
    data = np.concatenate([stretch.data.y for stretch in comparison.holdout.stretches])
    return bool(not (data < 0).any() and (scores.lower_90 < 0).mean() > NEGATIVE)
