"""Filters, smoothers and forecasts of linear models against dense Gaussian algebra."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal, norm

import gpssm_ppl as gp
from gpssm_ppl.inference import gaussian_filter
from gpssm_ppl.inference.linearisation import linearise
from gpssm_ppl.inference.variational import infer_states
from gpssm_ppl.models.binding import Affine
from gpssm_ppl.models.state_space import collapse, path_evidence
from gpssm_ppl.numerics.chain import Chain, colour_all

RULES = ["exact_moments", "bound_moments", "quadrature"]


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


class Linear(NamedTuple):
    """x' = matrix [x, u] + noise, from x ~ N(0, I). Two outputs have offsets and correlation."""

    matrix: np.ndarray
    readout: np.ndarray
    process_sd: float
    observation_sd: float
    offset = np.array([5.0, -3.0])
    correlation = np.array([[1.0, 0.8], [0.8, 1.0]])

    def joint(self, u):
        """The mean of all states and then all outputs of one sequence, and a covariance factor."""
        size, steps = len(self.matrix), len(u)
        spread = np.linalg.inv(
            np.eye(size * steps) - np.kron(np.eye(steps, k=-1), self.matrix[:, :size])
        )
        mean = spread @ np.r_[np.zeros(size), (u[:-1] @ self.matrix[:, size:].T).ravel()]
        factor = spread * np.repeat([1.0] + [self.process_sd] * (steps - 1), size)
        read = np.vstack([np.eye(size * steps), np.kron(np.eye(steps), self.readout)])
        noise = np.kron(np.eye(steps), self.observation_sd * np.linalg.cholesky(self.correlation))
        noise = np.vstack([np.zeros((size * steps, 2 * steps)), noise])
        offset = np.r_[np.zeros(size * steps), np.tile(self.offset, steps)]
        return read @ mean + offset, np.hstack([read @ factor, noise])

    def simulate(self, steps, rng):
        u = rng.normal(size=(steps, 1))
        mean, factor = self.joint(u)
        return (mean + factor @ rng.normal(size=len(mean)))[-2 * steps :].reshape(steps, 2), u

    def given(self, y, u):
        """Mean and covariance of states and outputs given what is observed, and its density."""
        mean, factor = self.joint(u)
        cov, values = factor @ factor.T, y[~np.isnan(y)]
        seen = len(mean) - y.size + np.flatnonzero(~np.isnan(y))
        inner = cov[np.ix_(seen, seen)]
        gain = np.linalg.solve(inner, cov[seen]).T
        evidence = multivariate_normal(mean[seen], inner).logpdf(values)
        return mean + gain @ (values - mean[seen]), cov - gain @ cov[seen], evidence

    def posterior(self):
        """The same model as a GP-SSM whose GP is switched off."""
        size = len(self.matrix)
        model = gp.GPSSM(size, 2, emission="linear").data_free(2, 1)
        mean = Affine(self.matrix, np.zeros(size))
        sites = {
            "v": np.zeros((size, 2)),
            "lengthscale": np.ones((size, size + 1)),
            "signal_sd": np.full(size, 1e-12),
            "process_noise": np.full(size, self.process_sd),
            "observation_noise": np.full(2, self.observation_sd),
            "observation_correlation": np.linalg.cholesky(self.correlation),
            "emission_matrix": self.readout,
            "emission_offset": self.offset,
        }
        model = model.replace(binding=model.binding._replace(mean=mean))
        return gp.Posterior.from_point(model, sites, np.zeros((1, 1, size)))

    def prepared(self, sequences):
        posterior = self.posterior()
        system = jax.tree.map(lambda leaf: np.asarray(leaf)[0], posterior.marginal_systems(1))
        return system, posterior.model.prepare([gp.Series(*s) for s in sequences])[1]


STABLE = Linear(
    np.array([[0.8, 0.4, 1.0], [-0.3, 0.7, -0.5]]), np.array([[1.0, 0.5], [-0.4, 1.2]]), 0.3, 0.5
)


@pytest.fixture(scope="module")
def gappy():
    """Two sequences with missing channels and rows, and their exact posterior."""
    rng = np.random.default_rng(0)
    sequences = [STABLE.simulate(steps, rng) for steps in (9, 6)]
    for y, _ in sequences:
        y[1::2, 1] = y[4] = np.nan
    sequences[1][0][0] = np.nan
    exact = [(y.size, *STABLE.given(y, u)) for y, u in sequences]
    mean = np.concatenate([mean[:n] for n, mean, _, _ in exact]).reshape(15, 2)
    cov = block_diag(*(cov[:n, :n] for n, _, cov, _ in exact)).reshape(15, 2, 15, 2)
    times = np.arange(15)
    moments = mean, cov[times, :, times], cov[times, :, times - 1]
    with jax.enable_x64(True):
        system, batch = STABLE.prepared(sequences)
    return system, batch.padded(), moments, sum(row[-1] for row in exact)


def assert_moments(found, exact, tolerance):
    for ours, theirs in zip(found, exact, strict=True):
        np.testing.assert_allclose(np.asarray(ours)[: len(theirs)], theirs, atol=tolerance)


def filter_and_smooth(rule, system, batch):
    @jax.jit
    def run(system, batch):
        filtered = gaussian_filter.run_filter(getattr(gaussian_filter, rule), system, batch)
        smoothed = gaussian_filter.smooth(filtered)
        return filtered, smoothed, Chain.from_moments(smoothed)

    return jax.device_get(run(system, batch))


@jax.jit
def information_smoother(system, batch, path):
    chain = linearise(system, batch, path).posterior()
    return chain.moments(), chain


@pytest.mark.parametrize("rule", RULES)
def test_filter_and_smoother(gappy, rule):
    system, batch, exact, evidence = gappy
    filtered, smoothed, _ = filter_and_smooth(rule, system, batch)
    assert_moments(smoothed, exact, 1e-10)
    assert filtered.log_likelihood.sum() == pytest.approx(evidence, abs=1e-9)


def test_linearising_at_any_path(gappy):
    system, batch, exact, _ = gappy
    path = np.random.default_rng(1).normal(size=(len(batch.y), 2))
    assert_moments(information_smoother(system, batch, path)[0], exact, 1e-10)


def test_variational_inference_from_a_poor_start(gappy):
    system, batch, exact, _ = gappy
    identities = np.tile(np.eye(2), (len(batch.y), 1, 1))
    start = Chain(np.zeros((len(batch.y), 2)), 0 * identities, identities)
    # It stops when the bound gains 1e-6 a step, and the bound is quadratic about its optimum.
    assert_moments(jax.jit(Chain.moments)(infer_states(system, batch, start)), exact, 1e-3)


def test_growing_dynamics_with_tiny_noise_keep_covariances_positive():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    growing = Linear(np.c_[1.2 * rotation, np.ones(4)], rng.normal(size=(2, 4)), 1e-3, 1e-3)
    system, batch = growing.prepared([growing.simulate(50, rng)])
    filtered, smoothed, chain = filter_and_smooth("quadrature", system, batch)
    moments, other_chain = jax.device_get(information_smoother(system, batch, np.zeros((50, 4))))
    for cov in (filtered.state.cov, filtered.predicted.cov, smoothed.cov, moments.cov):
        np.testing.assert_allclose(cov, cov.mT, rtol=0, atol=1e-12)
        assert np.linalg.eigvalsh(cov).min() > 0
    # Dense algebra loses all its digits here, but the two smoothers share no recursion.
    np.testing.assert_allclose(smoothed.mean, moments.mean, rtol=0, atol=1e-6)
    np.testing.assert_allclose(smoothed.cov, moments.cov, rtol=0, atol=1e-9)
    for each in (chain, other_chain):
        assert np.isfinite(colour_all(each, rng.normal(size=(5, 50, 4)))).all()


@pytest.mark.parametrize("method", ["sample", "moments"])
@pytest.mark.parametrize(("process_sd", "observation_sd"), [(1e-3, 1e-3), (0.3, 1e-3)])
def test_forecast_densities_are_kalmans_at_small_noise(method, process_sd, observation_sd):
    linear = STABLE._replace(process_sd=process_sd, observation_sd=observation_sd)
    y, u = linear.simulate(12, np.random.default_rng(0))
    y[3, 0] = y[8, 1] = np.nan
    data = gp.Series(y, u)
    fit = gp.Fit("kalman", linear.posterior(), (data,), 0.0)
    (forecast,) = fit.rolling_forecasts(data, [6], 6, method=method)

    def until(row):
        return linear.given(np.where(np.arange(12)[:, None] < row, y, np.nan), u)

    mean, cov, before = until(6)
    mean, sd = mean[-12:].reshape(6, 2), np.sqrt(np.diag(cov)[-12:]).reshape(6, 2)
    np.testing.assert_allclose(forecast.log_density(y[6:]), norm.logpdf(y[6:], mean, sd), atol=1e-6)
    joint = [until(row)[2] - before for row in range(7, 13)]
    np.testing.assert_allclose(forecast.joint_log_density, joint, atol=1e-6)
    np.testing.assert_allclose(forecast.samples.std(0), sd, rtol=0.15)
    np.testing.assert_allclose(forecast.mean, mean, atol=1e-8)


@pytest.mark.parametrize("observation_noise", [0.01, 0.3])
def test_a_nonlinear_forecasts_density_is_that_of_its_own_draws(observation_noise):
    run = gp.simulate("kink", 60, observation_noise=observation_noise)
    model, batch = gp.GPSSM(1, 12).prepare(run.data)
    sites = {
        "lengthscale": np.ones((1, 1)),
        "signal_sd": np.array([2.0]),
        "process_noise": np.array([0.05]),
        "observation_noise": np.array([observation_noise]),
    }
    _, means, factors = fit_to_path(model, sites, batch, run.states)
    posterior = gp.Posterior.from_point(model, sites | means, run.states[None], factors)
    forecast = gp.Fit("regression", posterior, (run.data,), 0.0).forecast(20, draws=10_000)
    levels = np.linspace(0.02, 0.98, 25)
    pits = [forecast.pit(y) for y in np.quantile(forecast.samples, levels, axis=0)]
    # Chance alone moves the quantiles of 10,000 draws by up to about 0.02.
    assert np.abs(pits - levels[:, None, None]).max() < 0.025


def test_the_joint_density_of_a_nonlinear_forecast_is_that_of_a_grid_filter():
    run, grid = gp.simulate("kink", 90, observation_noise=0.5), np.linspace(-5, 3, 800)
    model, batch = gp.GPSSM(1, 12).prepare(run.data)
    sites = {"lengthscale": np.ones((1, 1)), "signal_sd": np.array([2.0])}
    sites |= {"process_noise": np.array([0.05]), "observation_noise": np.array([0.5])}
    sites |= fit_to_path(model, sites, batch, run.states)[1]
    posterior = gp.Posterior.from_point(model, sites, run.states[None], smoother="particle")
    mean, cov = model.state_space(sites).given(sites).transition.output(grid[:, None])
    steps = norm.pdf(grid, mean, np.sqrt(cov[:, 0]))
    belief, scores = norm.pdf(grid), []
    for y in run.data.y[:, 0]:
        belief = belief / belief.sum() * norm.pdf(y, grid, 0.5)
        scores.append(np.log(belief.sum()))
        belief = belief @ steps
    fit, origins = gp.Fit("known", posterior, (run.data,), 0.0), range(20, 80, 5)
    found = [f.joint_log_density[-1] for f in fit.rolling_forecasts(run.data, origins, 5)]
    errors = np.array(found) - [sum(scores[origin : origin + 5]) for origin in origins]
    assert np.abs(errors).mean() < 0.1  # nats for five values


@jax.jit
def fit_to_path(model, sites, batch, path):
    return collapse(path_evidence(model.state_space(sites), batch, path, exact=True)[0])
