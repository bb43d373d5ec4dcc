"""The mean of scores from rolling origins, with an error that allows for their dependence.

Forecasts from nearby origins share outcomes and errors, so their scores are correlated. The
variance of a mean score is therefore taken from its slowest fluctuations alone: the mean square of
the first ν cosine coefficients of the origins' scores. The error then follows Student's t with ν
degrees of freedom (the equal-weighted cosine estimator of Lazarus, Lewis, Stock and Watson, 2018).

For n origins ν is √n / 2, and at most half the number of forecasts that share no row. Two biases
of small samples remain, and are corrected: overlap damps even slow cosines, and skewed scores look
steady in just those samples that lack their rare large values.
"""

from typing import NamedTuple

import numpy as np
from scipy.fft import dct
from scipy.special import stdtrit

# A two-sided t interval errs by a multiple of skewness² / n. This one was set by simulation.
SKEW_ALLOWANCE = 2.0


class Estimate(NamedTuple):
    """A mean score, or a difference between two, with its uncertainty.

    Attributes:
        value: The estimate.
        se: Its standard error.
        freedom: The degrees of freedom of that error.
    """

    value: float
    se: float
    freedom: int

    @property
    def margin(self) -> float:
        """Half the width of a 95% confidence interval."""
        return self.se * stdtrit(self.freedom, 0.975)


def mean_score(values: np.ndarray, overlap: int) -> Estimate:
    """The mean of (origin, ...) scores, skipping NaN. `overlap` forecasts share each outcome."""
    rows = values.reshape(len(values), -1)
    counts = (~np.isnan(rows)).sum(1)
    totals, counts = np.nansum(rows, 1)[counts > 0], counts[counts > 0]
    size = len(counts)
    mean = totals.sum() / counts.sum() if size else np.nan
    if size <= 2 * overlap:
        return Estimate(mean, np.nan, 0)
    freedom = int(np.ceil(min(size / (2 * overlap), max(2, np.sqrt(size) / 2))))
    deviations = (totals - mean * counts) / counts.mean()
    cosines = dct(deviations, norm="ortho")[1 : freedom + 1]
    variance = np.mean(cosines**2 / _damping(size, overlap, freedom)) / size
    skewness = np.mean((deviations / (deviations.std() or 1)) ** 3)
    allowance = 1 + SKEW_ALLOWANCE * skewness**2 * overlap / size
    return Estimate(mean, np.sqrt(variance) * allowance, freedom)


def _damping(size: int, overlap: int, count: int) -> np.ndarray:
    """Each cosine's variance relative to the mean's, if scores average `overlap` shared terms."""
    frequencies = np.arange(1, count + 1) / (2 * size)
    gain = (np.sinc(overlap * frequencies) / np.sinc(frequencies)) ** 2
    return gain * (1 - (overlap**2 - 1) / (3 * overlap * size))
