"""A test that ranks are uniform, by a simultaneous band around their ECDF.

Of N uniform ranks in 0, …, K - 1, the number below k is Binomial(N, k / K). The band holds the
counts whose smaller binomial tail exceeds γ, with γ chosen so that the whole ECDF stays inside
with the wanted probability (Säilynoja, Bürkner and Vehtari 2022). That probability is exact: the
counts of each rank are independent Poisson variables conditioned on summing to N, so it takes one
convolution for each rank.
"""

from bisect import bisect_right
from functools import cache

import numpy as np
from scipy.stats import binom, poisson


def counts_below(ranks: np.ndarray, bins: int) -> np.ndarray:
    """How many ranks lie below each of 0, …, bins."""
    return np.r_[0, np.bincount(ranks, minlength=bins).cumsum()]


def p_value(ranks: np.ndarray, bins: int) -> float:
    """The chance that uniform ranks stray as far at some point as these do."""
    tails = _tails(len(ranks), bins)
    return _leaves(tails, tails[np.arange(bins + 1), counts_below(ranks, bins)].min())


@cache
def band(size: int, bins: int, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest `counts_below` of `size` ranks whose p-value is above `alpha`."""
    tails = _tails(size, bins)
    levels = np.unique(tails)
    gamma = levels[bisect_right(levels, alpha, key=lambda level: _leaves(tails, level)) - 1]
    inside = tails > gamma
    return inside.argmax(1), size - inside[:, ::-1].argmax(1)


def _tails(size: int, bins: int) -> np.ndarray:
    """The smaller tail probability of each count, as (k, count)."""
    below = binom.cdf(np.arange(size + 1), size, np.linspace(0, 1, bins + 1)[:, None])
    return np.minimum(below, below[::-1, ::-1])


def _leaves(tails: np.ndarray, gamma: float) -> float:
    """The chance that the ECDF of uniform ranks somewhere has a tail of `gamma` or less."""
    bins, size = tails.shape[0] - 1, tails.shape[1] - 1
    step = np.trim_zeros(poisson.pmf(np.arange(size + 1), size / bins), "b")
    inside = np.eye(1, size + 1)[0]
    for tail in tails[1:]:
        inside = np.convolve(inside, step)[: size + 1] * (tail > gamma)
    return round(abs(1 - inside[size] / poisson.pmf(size, size)), 10)  # the rest is rounding error
