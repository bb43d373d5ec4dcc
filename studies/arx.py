"""The yardstick for measured records: a linear ARX model, by least squares.

It has an intercept and one order, up to 15, for outputs and inputs, chosen by BIC.
"""

import numpy as np
from scipy.signal import lfilter
from scipy.stats import norm

import gpssm_ppl as gp

MOST_LAGS = 15


def _regressors(y: np.ndarray, u: np.ndarray, order: int, rows: np.ndarray) -> np.ndarray:
    lags = rows[:, None] - np.arange(1, order + 1)
    return np.c_[y[lags], u[lags].reshape(len(rows), -1), np.ones(len(rows))]


def _least_squares(y: np.ndarray, u: np.ndarray, order: int, first: int) -> tuple:
    columns = _regressors(y, u, order, np.arange(first, len(y)))
    weights = np.linalg.lstsq(columns, y[first:])[0]
    return weights, y[first:] - columns @ weights


def scores(data: gp.Series, cut: int, origins: np.ndarray, horizon: int) -> dict[str, float]:
    """RMSE and CRPS of its Gaussian forecasts, from a fit to the rows before `cut`."""
    y, u = data.y[:, 0], data.u

    def bic(order: int) -> float:
        weights, errors = _least_squares(y[:cut], u, order, MOST_LAGS)
        return len(errors) * np.log(np.mean(errors**2)) + len(weights) * np.log(len(errors))

    order = min(range(1, MOST_LAGS + 1), key=bic)
    weights, errors = _least_squares(y[:cut], u, order, order)
    response = lfilter([1], np.r_[1, -weights[:order]], np.eye(horizon)[0])
    sd = np.sqrt(errors @ errors / (len(errors) - len(weights)) * np.cumsum(response**2))
    misses = []
    for origin in origins:
        path = y.copy()
        for row in range(origin, origin + horizon):
            path[row] = (_regressors(path, u, order, np.array([row])) @ weights).item()
        misses.append((y - path)[origin : origin + horizon])
    z = np.array(misses) / sd
    crps = sd * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    return {"rmse": np.sqrt(np.mean(np.square(misses))), "crps": crps.mean()}
