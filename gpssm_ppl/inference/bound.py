"""The evidence lower bound for a Gaussian Markov q(x), in closed form.

With q(x, f, v) = q(x) q(v) p(f | x, v) (Frigola 2015; Cundy 2017, eqs. 2.12-2.20 and 4.2-4.10),

    bound = E log p(x_0) + H[q(x)] + Σ E log p(y_t | x_t)
          + Σ E log N(x_{t+1} | f(a_t), Q) - KL[q(v) ‖ p(v)].

The last line is quadratic in v and sees q(x) only through Ψ1 and Ψ2. In training, q(v) is set to
its optimum ("collapsed"). For a new sequence it is held fixed and the KL term is dropped.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gpssm_ppl.inference.chain import Chain, Moments
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.state_space import (
    Conditional,
    Gaussian,
    StateSpace,
    log_independent,
    observed_precision,
    step_inputs,
)
from gpssm_ppl.numerics.expectations import Regression, expected_errors, expected_evidence
from gpssm_ppl.numerics.linalg import diagonal, matmul, sandwich, transpose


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
        targets.mean - part.prior_mean(inputs.mean),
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
    targets = Gaussian(batch.y, jnp.zeros_like(system.emission.noise_cov))
    cross_cov = jnp.zeros((*batch.y.shape, system.state_dim))
    inputs = Gaussian(q.mean, q.cov)
    return _residual_regression(system.emission, inputs, targets, cross_cov, batch.observed)


def linear_likelihood(emission: Conditional, batch: Batch, q: Moments) -> Array:
    """Σ E log N(y_t | C x_t + d, R) over the observed entries (eq. 4.8)."""
    precision, log_det = observed_precision(emission.noise_cov, batch.observed)
    error = batch.y - emission.prior_mean(q.mean)
    scatter = error[:, :, None] * error[:, None] + sandwich(emission.matrix, q.cov)
    return -(log_det.sum() + (precision * scatter).sum()) / 2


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
        part = system.functions[site]
        evidence = expected_evidence(part.gp, data, diagonal(part.noise_cov))
        value, means[site], factors[site] = evidence.collapse()
        return value

    transition = collapsed("v", transition_regression(system, batch, q))
    if system.emission.gp is None:
        likelihood = linear_likelihood(system.emission, batch, q)
    else:
        likelihood = collapsed("emission_v", emission_regression(system, batch, q))
    return Bound(transition, likelihood, *_state_terms(system, batch, chain, q)), means, factors


def fixed_bound(system: StateSpace, batch: Batch, chain: Chain) -> Bound:
    """The bound for a new sequence, with the system's own q(v) held fixed (eq. 4.3)."""
    q = chain.moments()

    def expected(part: Conditional, data: Regression) -> Array:
        error, variance = expected_errors(part.gp, data)
        noise = diagonal(part.noise_cov)
        return -(data.weight * (jnp.log(2 * jnp.pi * noise) + (error + variance) / noise)).sum() / 2

    transition = expected(system.transition, transition_regression(system, batch, q))
    if system.emission.gp is None:
        likelihood = linear_likelihood(system.emission, batch, q)
    else:
        likelihood = expected(system.emission, emission_regression(system, batch, q))
    return Bound(transition, likelihood, *_state_terms(system, batch, chain, q))
