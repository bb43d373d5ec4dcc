"""Earlier rows of a batch, and regressions on them."""

import numpy as np

from gpssm_ppl.models.batch import Batch


def filled_outputs(batch: Batch) -> np.ndarray:
    """The outputs with their gaps bridged by straight lines. Only starts may use this."""
    times = np.arange(len(batch.y))
    columns = zip(batch.y.T, batch.observed.T, strict=True)
    return np.stack([np.interp(times, times[s], y[s]) if s.any() else y for y, s in columns], -1)


def delayed(values: np.ndarray, batch: Batch, lag: int) -> np.ndarray:
    """Rows `lag` steps earlier; a sequence's first row stands in for those before it."""
    return values[np.arange(len(values)) - np.minimum(lag, batch.places)]


def delay_states(batch: Batch, state_dim: int) -> np.ndarray:
    """The outputs, then their first, second, … differences, at like scale."""
    blocks = [filled_outputs(batch)]
    while len(blocks) * batch.y.shape[1] < state_dim:
        change = blocks[-1] - delayed(blocks[-1], batch, 1)
        blocks.append(change / (change.std(0) + 1e-12) * blocks[0].std(0))
    return np.hstack(blocks)[:, :state_dim]


def regress(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and offset of least squares, with a ridge that only settles ties."""
    x_center, y_center = inputs.mean(0), targets.mean(0)
    centred = inputs - x_center
    spread = centred.T @ centred
    ridge = 1e-9 * np.diag(np.diag(spread)) + 1e-18 * len(inputs) * np.eye(len(spread))
    matrix = np.linalg.solve(spread + ridge, centred.T @ (targets - y_center)).T
    return matrix, y_center - matrix @ x_center
