"""Expectations of the squared-exponential kernel under Gaussian inputs.

Only the leading inputs (the states) are uncertain. In lengthscale units, for a ~ N(b, S),

    E exp(-c/2 |a - z|²) = det(I + cS)^(-1/2) exp(-c/2 (z - b)ᵀ (I + cS)⁻¹ (z - b)).

With c = 1 this is E k(a, z), which gives Ψ1. Since k(a, z) k(a, z') is exp(-|z - z'|²/4) times
the same form with c = 2 at the midpoint of z and z', it gives Ψ2 too (Cundy 2017, eqs. 4.4 and
4.5). The exponent is quadratic in z, so all times and points take one matrix product:
(time × monomial) @ (monomial × point).

For any other kernel, or beside a mean function that is not linear, `at_nodes` gives the points and
targets of a quadrature in place of these formulas.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.numerics.linalg import (
    cholesky,
    diagonal_matrix,
    invert,
    matmul,
    matvec,
    sandwich,
    transpose,
)
from gpssm_ppl.numerics.quadrature import normal_nodes
from gpssm_ppl.numerics.sparse_gp import Evidence, SparseGP

WHOLE_ENTRIES = 600_000  # of Ψ2's (output, time, pair) terms, up to which all are kept at once
CHUNK_ENTRIES, LEAST_CHUNK = 130_000, 32  # in each chunk of more, to fit the cache; and its rows


class Regression(NamedTuple):
    """Jointly Gaussian inputs and targets of a GP, one pair for each time."""

    input_mean: Array  # (time, input)
    input_cov: Array  # (time, state, state)
    target_mean: Array  # (time, output)
    target_var: Array  # (time, output)
    cross_cov: Array  # (time, output, state)
    weight: Array  # (time, output): 0 where there is no target


def _overlap(
    gp: SparseGP, mean: Array, cov: Array, points: Array, log_scale: Array | float, c: int
) -> tuple[Array, Array]:
    """The module's formula times exp(log_scale), as (output, time, point), and (I + cS)⁻¹."""
    size = cov.shape[-1]
    scale = gp.lengthscale[:, None]
    mean, points = mean / scale, points / scale
    cov = cov / (scale[..., :size, None] * scale[..., None, :size])
    precision, log_det = invert(jnp.eye(size) + c * cov)
    pull = jnp.concatenate([matvec(precision, mean[..., :size]), mean[..., size:]], -1)
    per_time = -(log_det + c * (pull * mean).sum(-1))[..., None] / 2
    per_point = (log_scale - c / 2 * (points[..., size:] ** 2).sum(-1))[..., None]

    quadratic = -c / 2 * precision * (2 - jnp.eye(size))
    rows = [quadratic[..., i, i:] for i in range(size)]
    products = [points[..., i, None] * points[..., i:size] for i in range(size)]
    coefficients = jnp.concatenate([*rows, c * pull, per_time, jnp.ones_like(per_time)], -1)
    monomials = jnp.concatenate([*products, points, jnp.ones_like(per_point), per_point], -1)
    # The floor changes nothing that counts, and leads XLA to vectorise the exponential.
    return jnp.exp(jnp.maximum(coefficients @ transpose(monomials), -700.0)), precision


def _singles(gp: SparseGP, mean: Array, cov: Array) -> tuple[Array, Array]:
    """E k(a, z) as (output, time, inducing), and (Λ + S)⁻¹ in the inputs' own units."""
    expected, precision = _overlap(gp, mean, cov, gp.inducing, 0.0, c=1)
    scale = gp.lengthscale[:, None, : cov.shape[-1]]
    return expected, precision / (scale[..., :, None] * scale[..., None, :])


def _pairs(gp: SparseGP, mean: Array, cov: Array) -> Array:
    """E k(a, z) k(a, z') as (output, time, pair), over the upper triangle of pairs."""
    first, second = (gp.inducing[:, index] for index in np.triu_indices(gp.inducing.shape[1]))
    apart = (((first - second) / gp.lengthscale[:, None]) ** 2).sum(-1)
    return _overlap(gp, mean, cov, (first + second) / 2, -apart / 4, c=2)[0]


def _target_terms(gp: SparseGP, data: Regression) -> tuple[Array, Array, Array]:
    """Factors of E[target k(a, z)] = E k(a, z) · (coefficientsᵀ [1, z]), by Stein's lemma."""
    size = data.input_cov.shape[-1]
    expected, precision = _singles(gp, data.input_mean, data.input_cov)
    slope = matvec(precision, jnp.swapaxes(data.cross_cov, 0, 1))
    intercept = data.target_mean.T - (slope * data.input_mean[:, :size]).sum(-1)
    basis = jnp.concatenate([jnp.ones_like(gp.inducing[..., :1]), gp.inducing[..., :size]], -1)
    return expected, jnp.concatenate([intercept[..., None], slope], -1), basis


def in_chunks(function: Callable[[Regression], Any], gp: SparseGP, data: Regression) -> Any:
    """Map over stretches of time. Gradients recompute each one, so that memory stays small."""
    time, (outputs, inducing, _) = len(data.weight), gp.inducing.shape
    per_time = outputs * math.comb(inducing + 1, 2)
    if time * per_time <= WHOLE_ENTRIES:
        return jax.tree.map(lambda leaf: leaf[None], function(data))
    most = max(CHUNK_ENTRIES // per_time, LEAST_CHUNK)
    length = max(n for n in range(1, most + 1) if time % n == 0)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(time // length, length, *leaf.shape[1:]), data)
    return jax.lax.map(jax.checkpoint(function), chunks)


def psi_statistics(gp: SparseGP, data: Regression) -> tuple[Array, Array]:
    """Ψ1 = Σ E[target k(a, Z)] and Ψ2 = Σ E[k(Z, a) k(a, Z)], at unit amplitude and noise."""

    def sums(chunk: Regression) -> tuple[Array, Array]:
        expected, coefficients, basis = _target_terms(gp, chunk)
        weight = chunk.weight.T
        psi1 = ((transpose(expected) @ (weight[..., None] * coefficients)) * basis).sum(-1)
        return psi1, jnp.einsum("ot,otp->op", weight, _pairs(gp, *chunk[:2]))

    psi1, triangle = (terms.sum(0) for terms in in_chunks(sums, gp, data))
    size = psi1.shape[-1]
    pair = np.zeros((size, size), int)
    pair[np.triu_indices(size)] = np.arange(math.comb(size + 1, 2))
    return psi1, triangle[:, np.maximum(pair, pair.T)]


def expected_evidence(gp: SparseGP, data: Regression, noise: Array) -> Evidence:
    """Σ E log N(target | f(a), noise) as a function of v (Cundy's eqs. 2.18 and 2.19)."""
    psi1, psi2 = psi_statistics(gp, data)
    quadratic = gp.whitener @ psi2 @ transpose(gp.whitener) / noise[:, None, None]
    squares = data.target_mean**2 + data.target_var + gp.amplitude**2
    constant = -(data.weight * (jnp.log(2 * jnp.pi * noise) + squares / noise)).sum(0)
    return Evidence(
        (constant + jnp.trace(quadratic, axis1=1, axis2=2)) / 2,
        jnp.einsum("oij,oj->oi", gp.whitener, psi1) / noise[:, None],
        quadratic,
    )


def expected_errors(gp: SparseGP, data: Regression) -> tuple[Array, Array]:
    """E (target - mean of f)² and E variance of f, each (time, output), under the GP's own v."""
    rows, columns = np.triu_indices(gp.inducing.shape[1])
    forms = jnp.stack([gp.weights[:, :, None] * gp.weights[:, None], gp.variance_weights], -1)
    forms = forms[:, rows, columns] * np.where(rows == columns, 1.0, 2.0)[:, None]

    def errors(chunk: Regression) -> tuple[Array, Array]:
        expected, coefficients, basis = _target_terms(gp, chunk)
        agreement = ((expected @ (gp.weights[..., None] * basis)) * coefficients).sum(-1).T
        square, explained = (_pairs(gp, *chunk[:2]) @ forms).T
        error = chunk.target_mean**2 + chunk.target_var - 2 * agreement + square
        return error, gp.amplitude**2 - explained

    error, variance = in_chunks(errors, gp, data)
    return error.reshape(data.weight.shape), variance.reshape(data.weight.shape)


def at_nodes(data: Regression) -> tuple[Array, Array, Array, np.ndarray]:
    """Inputs, and the targets' means given them, as (node, time, ...), then the variance that is
    left in the targets, and the nodes' weights.
    """
    size = data.input_cov.shape[-1]
    nodes, weights = normal_nodes(size)
    offsets = matvec(cholesky(data.input_cov), jnp.asarray(nodes)[:, None])
    gain = matmul(data.cross_cov, invert(data.input_cov)[0])
    known = [(0, 0), (0, 0), (0, data.input_mean.shape[-1] - size)]
    left = data.target_var - (gain * data.cross_cov).sum(-1)
    return (
        data.input_mean + jnp.pad(offsets, known),
        data.target_mean + matvec(gain, offsets),
        left,
        weights,
    )


def moment_match(gp: SparseGP, mean: Array, cov: Array) -> tuple[Array, Array, Array]:
    """E f, the slope J = E ∂f/∂state, and Cov f - J S Jᵀ at one Gaussian input.

    The formulas are those of Deisenroth, Huber and Hanebeck (2009).
    Outputs are correlated through their shared input, and each has its own Z and lengthscales,
    so the products k_a(x, z) k_b(x, z') here have no common midpoint.
    """
    size = cov.shape[-1]
    expected, precision = _singles(gp, mean[None], cov[None])
    terms = gp.weights * expected[:, 0]
    gaps = gp.inducing - mean
    value = terms.sum(-1)
    slope = matvec(precision[:, 0], (terms[..., None] * gaps[..., :size]).sum(1))

    sharpness = gp.lengthscale**-2
    log_near = -(gaps**2 * sharpness[:, None]).sum(-1) / 2
    pulls = (gaps * sharpness[:, None])[..., :size]
    root = jnp.sqrt(sharpness[:, None, :size] + sharpness[None, :, :size])
    scaling = root[..., :, None] * root[..., None, :]
    inverse, log_det = invert(jnp.eye(size) + cov * scaling)
    shrunk = matmul(inverse, cov * scaling) / scaling  # (S⁻¹ + Λa⁻¹ + Λb⁻¹)⁻¹: (a, b, ·, ·)
    steered = matmul(pulls[:, None], shrunk)
    own = log_near[:, None] + (steered * pulls[:, None]).sum(-1) / 2 - log_det[..., None] / 4
    exponent = own[..., None] + jnp.swapaxes(own, 0, 1)[..., None, :]
    products = jnp.exp(exponent + matmul(steered, transpose(pulls)))

    second = jnp.einsum("ai,abij,bj->ab", gp.weights, products, gp.weights)
    variance = gp.amplitude**2 - jnp.einsum("aij,aaij->a", gp.variance_weights, products)
    unexplained = second - jnp.outer(value, value) + diagonal_matrix(variance)
    return value, slope, unexplained - sandwich(slope, cov)
