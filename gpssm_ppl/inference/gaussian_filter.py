"""Assumed-density filtering and Rauch-Tung-Striebel smoothing.

A rule turns a Gaussian state and a `Conditional` into the mean and covariance of the output and
its cross-covariance with the state. The filter applies the rule to f, then to g, and conditions
on the observed entries as if all were jointly Gaussian (Deisenroth, Huber and Hanebeck 2009).
On a linear model every rule gives the Kalman filter.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.inference.chain import Moments
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.state_space import (
    Conditional,
    Gaussian,
    StateSpace,
    log_normal,
    observed_precision,
    or_initial,
    with_inputs,
)
from gpssm_ppl.numerics.expectations import moment_match
from gpssm_ppl.numerics.linalg import (
    cholesky,
    diagonal_matrix,
    invert,
    matmul,
    matvec,
    sandwich,
    symmetrise,
    transpose,
)

# (part, state, inputs) -> (output, Cov(output, state))
Rule = Callable[[Conditional, Gaussian, Array], tuple[Gaussian, Array]]


def _matched(part: Conditional, state: Gaussian, drive: Array) -> tuple[Gaussian, Array, Array]:
    """The output through f's expected slope, and the covariance that the slope leaves out."""
    point = with_inputs(state.mean, drive)
    mean, slope = part.prior_mean(point[None])[0], part.matrix[:, : len(state.mean)]
    left_out = jnp.zeros_like(part.noise_cov)
    if part.gp is not None:
        deviation, gp_slope, left_out = moment_match(part.gp, point, state.cov)
        mean, slope = mean + deviation, slope + gp_slope
    cov = sandwich(slope, state.cov) + part.noise_cov
    return Gaussian(mean, cov), matmul(slope, state.cov), left_out


def exact_moments(part: Conditional, state: Gaussian, drive: Array) -> tuple[Gaussian, Array]:
    """Closed-form moment matching, for the squared-exponential kernel and a linear mean."""
    output, cross_cov, left_out = _matched(part, state, drive)
    return Gaussian(output.mean, output.cov + left_out), cross_cov


def bound_moments(part: Conditional, state: Gaussian, drive: Array) -> tuple[Gaussian, Array]:
    """Cundy's eqs. 4.13-4.18. They omit the uncertainty about f and the effect of its bends."""
    return _matched(part, state, drive)[:2]


def _nodes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Hermite nodes and weights in one or two dimensions, and the cubature rule above."""
    if size > 2:
        return size**0.5 * np.vstack([np.eye(size), -np.eye(size)]), np.full(2 * size, 0.5 / size)
    nodes, weights = np.polynomial.hermite_e.hermegauss(15 if size == 1 else 4)
    grid = np.array(list(itertools.product(range(len(nodes)), repeat=size)))
    return nodes[grid], (weights / weights.sum())[grid].prod(-1)


def quadrature(part: Conditional, state: Gaussian, drive: Array) -> tuple[Gaussian, Array]:
    """Moments by quadrature, for any kernel and mean."""
    if part.gp is None:
        return exact_moments(part, state, drive)
    nodes, weights = map(jnp.asarray, _nodes(len(state.mean)))
    offsets = matvec(cholesky(state.cov), nodes)
    values, variance = part.predict(with_inputs(state.mean + offsets, drive))
    mean = matvec(values.T, weights)
    weighted = weights * (values - mean).T
    cov = matmul(weighted, values - mean) + diagonal_matrix(matvec(variance.T, weights))
    return Gaussian(mean, cov + part.noise_cov), matmul(weighted, offsets)


class Filtered(NamedTuple):
    state: Gaussian  # given the outputs up to each time
    predicted: Gaussian  # given the outputs before it
    cross_cov: Array  # of the predicted state with the filtered one before
    output: Gaussian  # y_t given the outputs before it
    log_likelihood: Array


def run_filter(
    rule: Rule, system: StateSpace, batch: Batch, before: Gaussian | None = None
) -> Filtered:
    """Filter a batch. `before` is the state ahead of a first row that continues a sequence."""

    def step(previous: Gaussian, row: Batch) -> tuple[Gaussian, Filtered]:
        moved, cross_cov = rule(system.transition, previous, row.drive)
        predicted = or_initial(system, row.first, moved)
        output, output_cross = rule(system.emission, predicted, jnp.zeros(0))
        gain = matmul(transpose(output_cross), observed_precision(output.cov, row.observed)[0])
        state = Gaussian(
            predicted.mean + matvec(gain, row.y - output.mean),
            symmetrise(predicted.cov - matmul(gain, output_cross)),
        )
        log_likelihood = log_normal(row.y, output, row.observed)
        return state, Filtered(state, predicted, cross_cov * ~row.first, output, log_likelihood)

    return jax.lax.scan(step, system.initial if before is None else before, batch)[1]


def smooth(filtered: Filtered) -> Moments:
    """The Rauch-Tung-Striebel pass, with the filter's cross-covariances."""
    gains = matmul(transpose(filtered.cross_cov), invert(filtered.predicted.cov)[0])

    def step(correction: Gaussian, row: tuple) -> tuple[Gaussian, Moments]:
        state, predicted, gain = row
        mean, cov = state.mean + correction.mean, state.cov + correction.cov
        earlier = Gaussian(matvec(gain, mean - predicted.mean), sandwich(gain, cov - predicted.cov))
        return earlier, Moments(mean, cov, matmul(cov, transpose(gain)))

    nothing = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), filtered.state)
    return jax.lax.scan(step, nothing, (filtered.state, filtered.predicted, gains), reverse=True)[1]
