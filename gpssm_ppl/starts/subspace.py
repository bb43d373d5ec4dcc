"""States from linear subspace identification (Van Overschee and De Moor 1996).

Regress the next outputs on the recent past and on the next inputs. The part of that prediction
which comes from the past is a linear function of the state, so its leading principal components
are a basis for the state.
"""

import numpy as np

from gpssm_ppl.models.batch import Batch
from gpssm_ppl.starts.lags import delayed, filled_outputs, regress


def principal_components(values: np.ndarray, count: int) -> np.ndarray:
    """The leading components, at unit variance."""
    centred = values - values.mean(0)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :count]
    components = centred @ (axes * np.sign(axes.sum(0) + 1e-12))
    return components / (components.std(0) + 1e-12)


def most_lags(batch: Batch) -> int:
    """The longest past for which the regression keeps two rows for each coefficient."""
    lengths = np.diff(np.flatnonzero(batch.first), append=len(batch.y))
    width = batch.y.shape[1] + 2 * batch.drive.shape[1]
    usable = [n for n in range(1, 41) if np.maximum(lengths - 2 * n, 0).sum() > 2 * n * width]
    return max(usable, default=0)


def subspace_states(batch: Batch, state_dim: int, lags: int, outputs_first: bool) -> np.ndarray:
    """States from `lags` steps of past and future. With `outputs_first`, they begin with y."""
    y = filled_outputs(batch)
    past = np.hstack([delayed(np.hstack([y, batch.drive]), batch, lag) for lag in range(lags)])
    sequence = np.cumsum(batch.first)
    rows = np.arange(lags - 1, len(y) - lags)
    rows = rows[sequence[rows - lags + 1] == sequence[rows + lags]]
    ahead = rows[:, None] + np.arange(1, lags + 1)
    known = np.hstack([past[rows], batch.drive[ahead].reshape(len(rows), -1)])
    matrix = regress(known, y[ahead].reshape(len(rows), -1))[0]
    predicted = past @ matrix[:, : past.shape[1]].T
    if not outputs_first:
        return principal_components(np.hstack([y, predicted]), state_dim)
    unexplained = predicted - y @ regress(y, predicted)[0].T
    return np.hstack([y, principal_components(unexplained, state_dim - y.shape[1]) * y.std()])
