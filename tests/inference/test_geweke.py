"""Geweke's (2004) joint-distribution test of one `pgas` iteration.

Chains start at draws of the NumPyro model's prior, and alternate between the sampler and fresh
outputs. An exact sampler leaves them at the prior, so no statistic may drift.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

import gpssm_ppl as gp
from gpssm_ppl.inference import joint_move, pgas
from gpssm_ppl.inference.step_sizes import step_sizes
from gpssm_ppl.models.state_space import log_joint
from gpssm_ppl.numerics.chain import Linearised
from gpssm_ppl.numerics.linalg import diagonal
from gpssm_ppl.numerics.runtime import compiled, in_float64

LIMIT = 4.0  # in standard errors: one in 16,000 for each of a few dozen statistics
PRIORS = {
    "lengthscale": dist.LogNormal(0.3, 0.3),
    "signal_sd": dist.LogNormal(-0.3, 0.3),
    "process_noise": dist.LogNormal(-1.6, 0.5),
    "observation_noise": dist.LogNormal(-1.4, 0.5),
}


def drop_jacobian(patch, share):
    """Take a share of log |∂x/∂z| out of the joint move. It is traced, to save a compilation."""
    conditionals, factors = Linearised.conditionals, []

    def noting_the_factor(self):
        parts = conditionals(self)
        factors.append(parts[2])
        return parts

    patch.setattr(Linearised, "conditionals", noting_the_factor)
    patch.setattr(
        joint_move,
        "log_joint",
        lambda *args: log_joint(*args) - share * jnp.log(diagonal(factors[-1])).sum(-1),
    )


@compiled
def run_model(model, batch, given, keys):
    """The model's sites, of which those that are not given are drawn."""

    def one(given, key):
        program = handlers.seed(handlers.condition(model, given), key)
        trace = handlers.trace(program).get_trace(batch, observe=False, integrate_f=True)
        return {name: site["value"] for name, site in trace.items()}

    return jax.vmap(one)(given, keys)


@compiled
def iterate(model, batch, tunings, sites, random, fault):
    def one(sites, random):
        seen = batch._replace(y=sites["y"] * batch.observed)
        draw, _, stats = pgas.iterate(model, seen, as_draw(model, sites), tunings, random, 0.0)
        return model.values(draw.free) | draw.v | {"x": draw.path}, stats

    with pytest.MonkeyPatch.context() as patch:
        drop_jacobian(patch, fault)
        return jax.vmap(one)(sites, random)


def as_draw(model, sites):
    v = {"v": sites["v"]}
    return joint_move.Draw(sites["x"], v, model.unconstrain(sites))


@compiled
def statistics(model, batch, sites):
    """Two moments of each site, and of the residuals that tie the sites together."""

    def one(sites):
        x, v, free = as_draw(model, sites)
        system = model.state_space(sites).given(v)
        step = system.transition.output(jnp.hstack([jnp.roll(x, 1, 0), batch.drive]))
        seen = batch._replace(y=sites["y"] * batch.observed)
        residuals = {
            "step": (x - step.mean) / diagonal(step.cov) ** 0.5 * ~batch.first[:, None],
            "fit": jnp.arcsinh(system.log_likelihood(seen, x)),
            "x": x * batch.real[:, None],
        }
        values = residuals | free | v
        return {f"{n}^{power}": (a**power).mean() for n, a in values.items() for power in (1, 2)}

    return jax.vmap(one)(sites)


@in_float64
def drifts(model, data, fault=0.0, chains=1500, rounds=12):
    """Each statistic's change in standard errors, and the sampler's mean acceptance rates."""
    model, batch = model.prepare(data)
    batch, rng = batch.padded(batch.length + 1), np.random.default_rng(0)
    keys = jax.random.split(jax.random.key(0), (rounds + 1, chains))
    sites = run_model(model, batch, {}, keys[0])
    first = statistics(model, batch, sites)
    draws = jax.device_get(jax.jit(jax.vmap(partial(as_draw, model)))(sites))
    free = jax.tree.map(lambda a: a.mean(0), draws.free)
    typical = batch._replace(y=np.median(sites["y"], 0) * batch.observed)
    steps = step_sizes(model, typical, free, draws.path[0])
    tunings = pgas.first_tunings(steps, free)
    for key in keys[1:]:
        random = pgas.randomness(rng, steps.sites, batch, draws, 4)
        moved, stats = iterate(model, batch, tunings, sites, random, fault)
        last = statistics(model, batch, moved | {"y": sites["y"]})
        sites = run_model(model, batch, moved, key)
    changes = {name: np.asarray(last[name]) - np.asarray(first[name]) for name in first}
    scores = {name: a.mean() / a.std() * chains**0.5 for name, a in changes.items() if a.any()}
    return scores, {name: np.mean(np.asarray(a)) for name, a in stats.items()}


MODEL = gp.GPSSM(2, 4, priors=PRIORS)
DATA = [gp.Series([0, 0, np.nan, 0, 0], [1, -1, 0.5, 0, 1]), gp.Series([0, 0, 0], [-1, 0.3, 0])]


def bent(x, u):
    limit = numpyro.sample("limit", dist.LogNormal(-0.5, 0.3))
    return numpyro.sample("keep", dist.Uniform(0.0, limit)) * jnp.tanh(x) + 0.3 * u


OPEN = gp.GPSSM(
    1,
    4,
    mean=bent,
    likelihood="poisson",
    feedthrough=True,
    sequence_offsets=True,
    priors={name: prior for name, prior in PRIORS.items() if name != "observation_noise"}
    | {"feedthrough": dist.Normal(0.0, 0.3), "offset_spread": dist.LogNormal(-0.7, 0.3)},
)


@pytest.mark.parametrize(
    ("model", "count"),
    [(MODEL, 20), (OPEN, 24)],
    ids=["a hidden state", "counts and the user's sites"],
)
@pytest.mark.slow
def test_pgas_leaves_the_joint_distribution_alone(model, count):
    scores, rates = drifts(model, DATA)
    assert len(scores) == count
    assert all(abs(score) < LIMIT for score in scores.values()), scores
    # A sampler that stood still would pass too.
    for move in ("states_renewed", "hyper_acceptance", "joint_acceptance"):
        assert rates[move] > 0.4, rates


@pytest.mark.slow
def test_a_joint_move_without_its_jacobian_does_not():
    scores, _ = drifts(MODEL, DATA, fault=1.0)
    assert max(map(abs, scores.values())) > 2 * LIMIT
