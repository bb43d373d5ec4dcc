"""The closed-form bound against NumPyro's Monte Carlo one, and the steps that climb it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import Adam
from scipy.linalg import block_diag
from scipy.optimize import rosen, rosen_der

import gpssm_ppl as gp
from gpssm_ppl.inference.variational import natural_gradient
from gpssm_ppl.numerics.chain import Chain
from gpssm_ppl.numerics.optimise import maximise
from gpssm_ppl.numerics.runtime import compiled


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def damped(x, u):
    return 300 + numpyro.sample("keep", dist.Beta(2.0, 2.0)) * (x - 300) + u


def problem(emission, state_dim, **settings):
    """Two outputs and an input far from unit scale, with gaps, in two sequences."""
    rng = np.random.default_rng(0)
    u = rng.normal(size=16)
    x = np.column_stack([np.sin(0.9 * np.arange(16)) + 0.3 * np.roll(u, 1), rng.normal(size=16)])
    y = [300, -2] + [40, 0.05] * (x @ [[1, 0.8], [0, 0.3]] + 0.2 * rng.normal(size=(16, 2)))
    states = x[:, :state_dim] if emission == "linear" else y[:, :state_dim].copy()
    y[3], y[6, 0], y[12, 1] = np.nan, np.nan, np.nan
    y = y if emission == "linear" else y[:, :1]
    data = [gp.Series(y[rows], 5 + 9 * u[rows]) for rows in (slice(10), slice(10, None))]
    priors = {"lengthscale": dist.Gamma(2.0, 0.1)}
    model = gp.GPSSM(state_dim, 4, emission=emission, priors=priors, **settings)
    return gp.bind(model, data, start=states), data


OPEN = {"mean": damped, "kernel": "matern52", "likelihood": "student_t", "sequence_offsets": True}


@pytest.mark.parametrize(
    ("emission", "state_dim", "settings"),
    [("linear", 2, {}), ("gp", 1, {"feedthrough": True}), ("identity", 1, OPEN)],
)
@pytest.mark.slow
def test_the_closed_form_is_numpyros_monte_carlo_elbo(emission, state_dim, settings):
    model, data = problem(emission, state_dim, **settings)
    guide, rng = gp.GaussianMarkovGuide(model, data), np.random.default_rng(1)
    params = {name: a + 0.05 * rng.normal(size=a.shape) for name, a in guide.start.items()}
    for noise in ("process_noise", "observation_noise"):  # small ones make sampling imprecise
        params[f"{noise}_unconstrained"] += 1.0

    @compiled
    def losses(params, keys):
        sampled = jax.vmap(lambda key: Trace_ELBO().loss(key, params, model, guide, data))(keys)
        return gp.ClosedFormELBO().loss(None, params, model, guide, data), sampled

    exact, sampled = jax.device_get(losses(params, jax.random.split(jax.random.key(0), 40_000)))
    error = sampled.std() / len(sampled) ** 0.5
    assert error < 0.1  # nats: less than any term that could be left out
    assert abs(sampled.mean() - exact) < 3.5 * error


@pytest.mark.slow
def test_svi_climbs_the_same_bound_with_either_loss():
    model, data = problem("identity", 1)
    guide = gp.GaussianMarkovGuide(model, data)
    gains = []
    for loss in (gp.ClosedFormELBO(), Trace_ELBO(num_particles=16)):
        svi = SVI(model, guide, Adam(0.01), loss)
        params = svi.run(jax.random.key(0), 600, data, progress_bar=False).params
        gains.append(guide.evaluate(params)[0] - guide.evaluate(guide.start)[0])
    assert gains[0] > 3
    assert gains[1] == pytest.approx(gains[0], abs=1)


def test_the_guide_factors_no_stack_of_matrices_at_once():
    model, data = problem("linear", 2)
    guide = gp.GaussianMarkovGuide(model, data)
    loss = jax.grad(lambda params: Trace_ELBO().loss(jax.random.key(0), params, model, guide, data))
    calls = re.findall(
        r"@lapack_\w+.*-> \(?tensor<([\dx]+)xf64", jax.jit(loss).lower(guide.start).as_text()
    )
    assert calls
    assert all(shape.count("x") == 1 for shape in calls)


def test_the_closed_form_needs_its_own_guide():
    with pytest.raises(TypeError, match="GaussianMarkovGuide"):
        gp.ClosedFormELBO().loss(None, {}, gp.GPSSM(), lambda: None)


def test_the_natural_gradient_solves_the_dense_fisher_system():
    batch = gp.GPSSM(2).prepare([gp.Series(np.zeros(3)), gp.Series(np.zeros(2))])[1]
    shape = (5, 2, 2)
    used = Chain(
        np.ones(shape[:2], bool),
        np.broadcast_to(~batch.first[:, None, None], shape),
        np.broadcast_to(np.tri(2, dtype=bool), shape),
    )
    cuts = np.cumsum([mask.sum() for mask in used])

    def as_chain(vector):
        chain = Chain(*(np.zeros(mask.shape) for mask in used))
        for part, mask, entries in zip(chain, used, np.split(vector, cuts[:-1]), strict=True):
            part[mask] = entries
        return chain

    def dense(vector):
        mean, gain, raw = as_chain(vector)
        factor = np.where(np.eye(2), np.exp(raw), raw)
        recursion = np.eye(10) - np.roll(block_diag(*gain), -2, 1)
        root = np.linalg.solve(recursion, block_diag(*factor))
        return np.column_stack([mean.ravel(), root @ root.T])

    at, gradient = 0.5 * np.random.default_rng(0).normal(size=(2, cuts[-1]))
    slopes = np.array([dense(at + h) - dense(at - h) for h in 1e-6 * np.eye(len(at))]) / 2e-6
    relative = np.linalg.solve(dense(at)[:, 1:], slopes)
    fisher = slopes[..., 0] @ relative[..., 0].T
    fisher += np.einsum("aij,bji->ab", relative[..., 1:], relative[..., 1:]) / 2
    found = natural_gradient(batch, as_chain(at), as_chain(gradient))
    for part, expected in zip(found, as_chain(np.linalg.solve(fisher, gradient)), strict=True):
        np.testing.assert_allclose(part, expected, atol=1e-6)


def banana(position):
    return (-rosen(position["x"]), position["x"].sum()), {"x": -rosen_der(position["x"])}


def test_the_optimiser_finds_the_top_of_rosenbrocks_function():
    start = {"x": np.array([-1.2, 1.0])}
    best = maximise(banana, start, max_iterations=500, tolerance=1e-12)
    assert best.converged
    np.testing.assert_allclose(best.position["x"], 1, atol=1e-5)
    assert best.extra == best.position["x"].sum()
    assert (np.diff(best.trace) > 0).all()
    early = maximise(banana, start, max_iterations=3, tolerance=1e-12)
    assert not early.converged
    assert len(early.trace) == 4


def test_a_preconditioner_removes_bad_conditioning():
    curvature, top = np.logspace(0, 8, 50), np.linspace(-0.9, 0.9, 50)

    def bowl(x):
        return (-(curvature * (x - top) ** 2).sum() / 2, None), curvature * (top - x)

    plain, helped = (
        maximise(bowl, np.zeros(50), guess, max_iterations=30, tolerance=0.0).position
        for guess in (None, lambda _, __, gradient: gradient / curvature)
    )
    np.testing.assert_allclose(helped, top, atol=1e-6)
    assert abs(plain - top).max() > 0.1


def test_the_optimiser_backs_away_from_nan_and_refuses_to_start_there():
    def ledge(x):
        return (jnp.log(x) - 100 * x, None), jnp.reciprocal(x) - 100

    best = maximise(ledge, 0.5, max_iterations=200, tolerance=1e-12)
    assert best.position == pytest.approx(0.01, rel=1e-5)
    with pytest.raises(FloatingPointError, match="not finite at the start"):
        maximise(ledge, -1.0, max_iterations=200, tolerance=1e-12)
