"""The evidence lower bound for a Gaussian Markov q(x), in closed form.

With q(x, f, v) = q(x) q(v) p(f | x, v) (Frigola 2015; Cundy 2017, eqs. 2.12-2.20 and 4.2-4.10),

    bound = E log p(x_0) + H[q(x)] + Σ E log p(y_t | x_t)
          + Σ E log N(x_{t+1} | f(a_t), Q) - KL[q(v) ‖ p(v)].

The last line is quadratic in v and sees q(x) only through Ψ1 and Ψ2. In training, q(v) is set to
its optimum ("collapsed"). For a new sequence it is held fixed and the KL term is dropped.

Expectations that have no closed form are taken by quadrature: those of a Matérn kernel, of the
user's mean function, and of a likelihood other than the Gaussian.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.state_space import (
    Conditional,
    Gaussian,
    StateSpace,
    log_independent,
    observed_precision,
    step_inputs,
)
from gpssm_ppl.numerics.chain import Chain, Moments
from gpssm_ppl.numerics.expectations import (
    Regression,
    at_nodes,
    expected_errors,
    expected_evidence,
    in_chunks,
)
from gpssm_ppl.numerics.linalg import diagonal, matmul, sandwich, transpose
from gpssm_ppl.numerics.sparse_gp import Evidence, point_evidence


class Bound(NamedTuple):
    transition: Array
    likelihood: Array
    entropy: Array
    first_state: Array

    @property
    def total(self) -> Array:
        return self.transition + self.likelihood + self.entropy + self.first_state


def _residual_regression(
    part: Conditional, inputs: Gaussian, targets: Gaussian, cross_cov: Array, weight: Array
) -> Regression:
    """What the GP is left to explain, once the linear mean is taken from the targets."""
    matrix = part.matrix[:, : inputs.cov.shape[-1]]
    residual_cross = cross_cov - matmul(matrix, inputs.cov)
    return Regression(
        inputs.mean,
        inputs.cov,
        targets.mean - part.linear(inputs.mean),
        diagonal(targets.cov) - ((cross_cov + residual_cross) * matrix).sum(-1),
        residual_cross,
        weight * jnp.ones_like(targets.mean),
    )


def transition_regression(system: StateSpace, batch: Batch, q: Moments) -> Regression:
    inputs = Gaussian(step_inputs(q.mean, batch), jnp.roll(q.cov, 1, 0))
    targets = Gaussian(q.mean, q.cov)
    counted = ~batch.first[:, None]
    return _residual_regression(system.transition, inputs, targets, q.cross_cov, counted)


def emission_regression(system: StateSpace, batch: Batch, q: Moments) -> Regression:
    targets = Gaussian(batch.y - system.shift(batch), jnp.zeros_like(system.emission.noise_cov))
    cross_cov = jnp.zeros((*batch.y.shape, system.state_dim))
    inputs = Gaussian(q.mean, q.cov)
    return _residual_regression(system.emission, inputs, targets, cross_cov, batch.observed)


def _by_quadrature(part: Conditional, data: Regression) -> tuple[Array, Array, Array, Array]:
    """Flat points and the GP's targets there, each node's weight, and the variance left over."""
    points, targets, left, weights = at_nodes(data)
    points, targets = (a.reshape(-1, a.shape[-1]) for a in (points, targets))
    return points, targets - (part.known(points) if part.known else 0.0), jnp.asarray(weights), left


def evidence_of(part: Conditional, data: Regression) -> Evidence:
    """Σ E log N(target | f(a), noise) as a function of v."""
    noise = diagonal(part.noise_cov)
    if part.has_closed_form:
        return expected_evidence(part.gp, data, noise)

    def sums(chunk: Regression) -> Evidence:
        points, targets, weights, left = _by_quadrature(part, chunk)
        weight = (weights[:, None, None] * chunk.weight).reshape(targets.shape)
        found = point_evidence(part.gp, points, targets, weight, noise, exact=False)
        return found._replace(constant=found.constant - (chunk.weight * left).sum(0) / (2 * noise))

    return jax.tree.map(lambda leaf: leaf.sum(0), in_chunks(sums, part.gp, data))


def errors_of(part: Conditional, data: Regression) -> tuple[Array, Array]:
    """E (target - mean of f)² and E variance of f, each (time, output), under the GP's own v."""
    if part.has_closed_form:
        return expected_errors(part.gp, data)

    def errors(chunk: Regression) -> tuple[Array, Array]:
        points, targets, weights, left = _by_quadrature(part, chunk)
        mean, variance = part.gp.predict(points)
        error, variance = (
            jnp.tensordot(weights, a.reshape(len(weights), *left.shape), 1)
            for a in ((targets - mean) ** 2, variance)
        )
        return error + left, variance

    error, variance = in_chunks(errors, part.gp, data)
    return error.reshape(data.weight.shape), variance.reshape(data.weight.shape)


def expected_likelihood(system: StateSpace, batch: Batch, q: Moments) -> Array:
    """Σ E log p(y_t | x_t) over the observed entries, where no v is left to integrate out."""
    emission, likelihood, shift = system.emission, system.likelihood, system.shift(batch)
    if emission.gp is not None:
        points, _, _, weights = at_nodes(emission_regression(system, batch, q))
        return weights @ jax.vmap(lambda x: system.log_likelihood(batch, x).sum())(points)
    mean, cov = emission.linear(q.mean) + shift, sandwich(emission.matrix, q.cov)
    if likelihood:
        return likelihood.expected(mean, diagonal(cov), batch.y, batch.observed).sum()
    precision, log_det = observed_precision(emission.noise_cov, batch.observed)
    scatter = (batch.y - mean)[:, :, None] * (batch.y - mean)[:, None] + cov
    return -(log_det.sum() + (precision * scatter).sum()) / 2  # eq. 4.8


def best_linear_emission(batch: Batch, q: Moments) -> tuple[Array, Array, Array]:
    """The C, d and R that maximise the bound under flat priors (eq. 4.9), from complete rows."""
    weight = batch.observed.all(-1) / batch.observed.all(-1).sum()
    x_center, y_center = weight @ q.mean, weight @ batch.y
    x, y = q.mean - x_center, batch.y - y_center
    spread = (weight * x.T) @ x + jnp.einsum("t,tij->ij", weight, q.cov)
    together = (weight * x.T) @ y
    matrix = transpose(jnp.linalg.solve(spread, together))
    return matrix, y_center - matrix @ x_center, (weight * y.T) @ y - matrix @ together


def _state_terms(system: StateSpace, batch: Batch, chain: Chain, q: Moments) -> tuple[Array, Array]:
    """H[q(x)] and E log p(x_0)."""
    spread = (diagonal(q.cov) / diagonal(system.initial.cov)).sum(-1)
    first_state = log_independent(q.mean, system.initial) - spread / 2
    return (batch.real * chain.entropies()).sum(), ((batch.first & batch.real) * first_state).sum()


def collapsed_bound(
    system: StateSpace, batch: Batch, chain: Chain
) -> tuple[Bound, dict[str, Array], dict[str, Array]]:
    """The training bound (eq. 4.2), and the mean and covariance factor of each optimal q(v)."""
    q, means, factors = chain.moments(), {}, {}

    def collapsed(site: str, data: Regression) -> Array:
        value, means[site], factors[site] = evidence_of(system.functions[site], data).collapse()
        return value

    transition = collapsed("v", transition_regression(system, batch, q))
    if "emission_v" not in system.functions:
        likelihood = expected_likelihood(system, batch, q)
    else:
        likelihood = collapsed("emission_v", emission_regression(system, batch, q))
    return Bound(transition, likelihood, *_state_terms(system, batch, chain, q)), means, factors


def fixed_bound(system: StateSpace, batch: Batch, chain: Chain) -> Bound:
    """The bound for a new sequence, with the system's own q(v) held fixed (eq. 4.3)."""
    q = chain.moments()

    def expected(part: Conditional, data: Regression) -> Array:
        error, variance = errors_of(part, data)
        noise = diagonal(part.noise_cov)
        return -(data.weight * (jnp.log(2 * jnp.pi * noise) + (error + variance) / noise)).sum() / 2

    transition = expected(system.transition, transition_regression(system, batch, q))
    if "emission_v" not in system.functions:
        likelihood = expected_likelihood(system, batch, q)
    else:
        likelihood = expected(system.emission, emission_regression(system, batch, q))
    return Bound(transition, likelihood, *_state_terms(system, batch, chain, q))
