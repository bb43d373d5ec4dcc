"""A linear-Gaussian state-space model, learned by EM (Shumway and Stoffer 1982).

The E-step is the Kalman smoother. The M-step regresses each state on the one before and on the
inputs, and each output on its state, in expectation.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from gpssm_ppl.inference.gaussian_filter import exact_moments, run_filter, smooth
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.binding import Affine
from gpssm_ppl.models.state_space import Conditional, Gaussian, StateSpace
from gpssm_ppl.numerics.chain import Moments
from gpssm_ppl.numerics.optimise import has_settled
from gpssm_ppl.numerics.progress import report
from gpssm_ppl.numerics.runtime import compiled
from gpssm_ppl.starts.constants import stabilised
from gpssm_ppl.starts.lags import delay_states
from gpssm_ppl.starts.subspace import most_lags, principal_components, subspace_states

TOLERANCE = 1e-3  # nats a time step, over 20 iterations
FLOOR = 1e-10  # on noise variances


class LinearModel(NamedTuple):
    initial: Gaussian
    mean: Affine
    process_cov: Any
    readout: Affine
    observation_cov: Any


@compiled
def _expectation(model: LinearModel, batch: Batch) -> tuple[Moments, Array]:
    system = StateSpace(
        model.initial,
        Conditional(*model.mean, model.process_cov),
        Conditional(*model.readout, model.observation_cov),
    )
    filtered = run_filter(exact_moments, system, batch)
    return smooth(filtered), filtered.log_likelihood.sum()


def _regression(
    inputs: np.ndarray, targets: np.ndarray, input_cov: Any, cross_cov: Any, target_cov: Any
) -> tuple[Affine, np.ndarray]:
    """Least squares in expectation, given summed covariances of the leading inputs and targets."""
    basis, size = np.c_[inputs, np.ones(len(inputs))], len(input_cov)
    spread, together = np.einsum("ti,tj", basis, basis), np.einsum("ti,tj", targets, basis)
    spread[:size, :size] += input_cov
    together[:, :size] += cross_cov
    matrix = np.linalg.solve(spread + FLOOR * len(basis) * np.eye(len(spread)), together.T).T
    left = np.einsum("ti,tj", targets, targets) + target_cov - matrix @ together.T
    cov = (left + left.T) / (2 * len(basis)) + FLOOR * np.eye(len(left))
    return Affine(matrix[:, :-1], matrix[:, -1]), cov


def _maximisation(batch: Batch, q: Moments) -> LinearModel:
    later = np.flatnonzero(~batch.first)
    mean, process_cov = _regression(
        np.hstack([q.mean[later - 1], batch.drive[later]]),
        q.mean[later],
        q.cov[later - 1].sum(0),
        q.cross_cov[later].sum(0),
        q.cov[later].sum(0),
    )
    readouts, noises = zip(
        *(
            _regression(q.mean[seen], y[seen, None], q.cov[seen].sum(0), 0.0, 0.0)
            for y, seen in zip(batch.y.T, batch.observed.T, strict=True)
        ),
        strict=True,
    )
    readout = Affine(*map(np.concatenate, zip(*readouts, strict=True)))
    states = q.mean[batch.real]
    initial = Gaussian(states.mean(0), np.diag(4 * states.var(0) + 1e-2))
    return LinearModel(initial, mean, process_cov, readout, np.diag(np.ravel(noises).clip(FLOOR)))


def _em(batch: Batch, states: np.ndarray, iterations: int) -> tuple[LinearModel, np.ndarray, bool]:
    padded, size = batch.padded(), states.shape[1]
    blur = np.broadcast_to(1e-3 * np.eye(size), (len(states), size, size))
    model, trace = _maximisation(batch, Moments(states, blur, 0 * blur)), []
    for iteration in range(iterations):
        q, log_likelihood = jax.device_get(_expectation(model, padded))
        model = _maximisation(padded, q)
        trace.append(log_likelihood)
        report(f"iteration {iteration + 1}, log-likelihood {log_likelihood:.1f}")
        if has_settled(trace, TOLERANCE * len(states)):
            return model, np.array(trace), True
    return model, np.array(trace), False


def fit_linear(
    batch: Batch, state_dim: int, max_iterations: int
) -> tuple[LinearModel, np.ndarray, bool]:
    """The model, its log-likelihood at each iteration, and whether that settled."""
    lags = min(most_lags(batch), max(10, state_dim))
    if lags * batch.y.shape[1] >= state_dim:
        states = subspace_states(batch, state_dim, lags, outputs_first=False)
    else:
        wide = delay_states(batch, max(state_dim, batch.y.shape[1]))
        states = principal_components(wide, state_dim)
    model, trace, converged = _em(batch, states, max_iterations)
    return model._replace(mean=stabilised(model.mean, model.initial.mean)), trace, converged
