"""Cundy's variational family as a NumPyro guide, and its bound as a NumPyro loss.

    q = δ(θ) q(x) q(v) p(f | x, v)

q(x) is a Gaussian Markov chain and q(v) is the optimum for it. The model's `f_residual` keeps its
prior, which is what p(f | x, v) means in those coordinates. Any ELBO of NumPyro's estimates the
number that `ClosedFormELBO` computes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer.elbo import ELBO

from gpssm_ppl.data.series import Data, as_sequences
from gpssm_ppl.fitting.bind import with_start
from gpssm_ppl.inference.driver import Problem
from gpssm_ppl.inference.variational import Position, objective, to_unconstrained
from gpssm_ppl.models.batch import Units
from gpssm_ppl.models.distributions import TimeSeriesDistribution
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.chain import Chain
from gpssm_ppl.numerics.linalg import gram, inverse_factor, matvec
from gpssm_ppl.numerics.runtime import require_float64

_objective = jax.jit(objective)  # SVI first runs a guide uncompiled, one operation at a time


class MarkovChain(TimeSeriesDistribution):
    parts: Chain

    def from_noise(self, noise: Array) -> Array:
        return self.parts.colour(noise)

    def standardised_log_prob(self, value: Array) -> Array:
        return (
            dist.Normal().log_prob(self.parts.whiten(value)).sum() - self.parts.log_scales().sum()
        )


class InducingValues(TimeSeriesDistribution):
    """N(mean, F Fᵀ) for each GP. NumPyro's own would factor a stack, which can deadlock."""

    def __init__(self, mean: Array, factor: Array) -> None:
        super().__init__(factor, Units(mean, 1.0), jnp.ones(mean.shape, bool))

    def from_noise(self, noise: Array) -> Array:
        return matvec(self.parts, noise)

    def standardised_log_prob(self, value: Array) -> Array:
        whitener, log_det = inverse_factor(gram(self.parts))
        return dist.Normal().log_prob(matvec(whitener, value)).sum() - log_det.sum()


class GaussianMarkovGuide:
    """The guide for `model` on `data`. Z stays where the model has it."""

    def __init__(self, model: GPSSM, data: Data) -> None:
        require_float64()
        model, self.batch = model.prepare(data)
        self.model = with_start(model, as_sequences(data))
        problem = Problem(self.model, self.batch, None)
        free, chain = problem.free, problem.chain
        self.start = {f"x_{name}": a for name, a in to_unconstrained(chain)._asdict().items()}
        self.start |= {f"{name}_unconstrained": value for name, value in free.items()}
        self.free_names = list(free)

    def evaluate(self, params: dict[str, Array]) -> tuple[Array, dict[str, Any]]:
        """The bound plus the log prior at these parameters, with the sites and q(x) behind it."""
        chain = Chain(*(params[f"x_{name}"] for name in Chain._fields))
        free = {name: params[f"{name}_unconstrained"] for name in self.free_names}
        position = Position(chain, free, self.model.binding.inducing)
        return _objective(position, self.model, self.batch)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the model's arguments, and ignores them: it was made for one data set."""
        params = {name: numpyro.param(name, jnp.asarray(a)) for name, a in self.start.items()}
        found, priors = self.evaluate(params)[1], self.model.hyperparameters()
        for name in self.free_names:
            # With the Jacobian, the point is the prior's mode in unconstrained coordinates.
            value, raw = found["sites"][name], params[f"{name}_unconstrained"]
            log_jacobian = jnp.sum(
                priors[name].given(found["sites"]).transform.log_abs_det_jacobian(raw, value)
            )
            numpyro.sample(name, dist.Delta(value, -log_jacobian, event_dim=value.ndim))
        for name, factor in found["factors"].items():
            numpyro.sample(name, InducingValues(found["sites"][name], factor))
        everywhere = jnp.ones(found["chain"].mean.shape, bool)
        numpyro.sample("f_residual", dist.Normal().expand(everywhere.shape).to_event())
        numpyro.sample("x", MarkovChain(found["chain"], self.model.binding.scaling.x, everywhere))
        if "emission_v" in found["factors"]:
            numpyro.sample("g_residual", dist.Normal().expand(self.batch.y.shape).to_event())


class ClosedFormELBO(ELBO):
    """The negative ELBO of a `GaussianMarkovGuide`, with no sampling."""

    def loss(
        self, rng_key: Any, param_map: dict, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> Array:
        if not isinstance(guide, GaussianMarkovGuide):
            raise TypeError("ClosedFormELBO needs a GaussianMarkovGuide.")
        return -guide.evaluate(param_map)[0]
