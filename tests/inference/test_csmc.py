"""Conditional SMC against the forward-backward algorithm on a grid, and `frigola`'s windows."""

import jax
import numpy as np
import pytest
from scipy.stats import norm

import gpssm_ppl as gp
from gpssm_ppl.inference import csmc
from gpssm_ppl.numerics.runtime import compiled, in_float64

GRID = np.linspace(-6, 6, 601)
DATA = gp.Series([0.4, -1.1, np.nan, 0.9, 1.6, -0.3])
ENDS = (0.5, -0.2)  # of a window
CHAINS, SWEEPS, PARTICLES = 3000, 30, 4


@in_float64
def setting(emission):
    """A system whose f and g bend, and whose variance changes much from place to place."""
    model, batch = gp.GPSSM(1, 5, emission=emission).prepare(DATA)
    sites = {"lengthscale": [[1.0]], "signal_sd": [0.8]}
    sites |= {f"emission_{name}": value for name, value in sites.items()}
    sites |= {"process_noise": [0.4], "observation_noise": [0.5]}
    sites |= {"v": [[0.5, -1.5, 1.2, -1.0, 0.3]], "emission_v": [[-0.5, 0.6, -0.3, 0.9, 0.0]]}
    sites = {name: np.array(value) for name, value in sites.items()}
    covs = dict.fromkeys(("v", "emission_v"), np.diag([0.1, 0.6, 0.02, 0.5, 0.1])[None])

    def build():
        system = model.state_space(sites).given(sites, covs)
        return system, [part.predict(GRID[:, None]) for part in system[1:3]]

    system, on_grid = jax.device_get(compiled(build)())
    return system, batch, np.array(on_grid)[..., 0]


def grid_moments(on_grid, exact, windowed, trace_term=1.0):
    """E x_t, E x_t² and E x_t x_{t+1}."""

    def density(value, mean, variance, noise):
        if exact:
            return norm.pdf(value, mean, np.sqrt(variance + noise**2))
        return norm.pdf(value, mean, noise) * np.exp(-trace_term * variance / noise**2 / 2)

    step = density(GRID[:, None], *on_grid[0], 0.4).T
    seen = np.nan_to_num(density(DATA.y, *on_grid[1], 0.5), nan=1.0)
    if windowed:
        seen[[0, -1]] = np.isclose(GRID, np.array(ENDS)[:, None])
    forward, backward = [norm.pdf(GRID) * seen[0]], [seen[-1]]
    for later, earlier in zip(seen[1:], seen[-2::-1], strict=True):
        forward.append(forward[-1] @ step * later)
        backward.insert(0, step @ backward[0] * earlier)
    pairs = np.array(forward)[:-1, :, None] * step * np.array(backward)[1:, None]
    pairs /= pairs.sum((1, 2), keepdims=True)
    marginals = np.vstack([pairs.sum(2), pairs[-1].sum(0)])
    return np.concatenate([marginals @ GRID, marginals @ GRID**2, pairs @ GRID @ GRID])


@compiled(static_argnames=("exact", "windowed"))
def sweep_all(system, batch, paths, random, exact, windowed):
    def one(path, random):
        if not windowed:
            return csmc.sweep(system, batch, path, random, exact=exact)
        inner = batch.rows(slice(1, None))
        swept = csmc.sweep(system, inner, path[1:], random, exact=exact, before=path[0])
        return path.at[1:].set(swept)

    return jax.vmap(one)(paths, random)


@pytest.mark.parametrize(
    ("emission", "exact", "windowed"),
    [
        ("identity", False, False),
        ("identity", True, False),
        ("gp", False, False),
        ("gp", True, False),
        ("gp", False, True),
    ],
)
def test_sweeps_reach_the_grid_solution(emission, exact, windowed):
    system, batch, on_grid = setting(emission)
    rng, paths = np.random.default_rng(0), np.zeros((CHAINS, len(DATA), 1))
    paths[:, [0, -1], 0] = ENDS
    for _ in range(SWEEPS):
        random = csmc.randomness(rng, (CHAINS, len(DATA) - windowed, 1), 1, PARTICLES)
        paths = in_float64(sweep_all)(system, batch, paths, random, exact, windowed)
    x = np.asarray(paths)[..., 0]
    values = np.hstack([x, x**2, x[:, 1:] * x[:, :-1]])

    def distance(expected):
        return (abs(values.mean(0) - expected) / (values.std(0) / CHAINS**0.5 + 1e-9)).max()

    assert distance(grid_moments(on_grid, exact, windowed)) < 4
    assert distance(grid_moments(on_grid, not exact, windowed)) > 8
    if not exact:
        assert distance(grid_moments(on_grid, exact, windowed, trace_term=0.0)) > 8


@pytest.mark.slow
def test_frigolas_mini_batches_reach_the_answer_of_the_whole_series():
    """One seed cannot show a bias: two fits of the whole series differ by up to 0.4 sds of f."""
    rng, x = np.random.default_rng(0), np.zeros(190)
    for t in range(1, len(x)):
        x[t] = 2 * np.sin(2 * x[t - 1]) + 0.3 * rng.normal()
    y = x + 0.15 * rng.normal(size=len(x))
    data = [gp.Series(y[:70]), gp.Series(np.where(np.arange(120) % 17 == 5, np.nan, y[70:]))]
    model = gp.bind(gp.GPSSM(1, 12, priors={"observation_noise": 0.15}), data, start=y[:, None])
    both = [
        [gp.fit(model, data, "frigola", window=rows, seed=seed) for seed in range(6)]
        for rows in (512, 16)
    ]
    assert all(fit.converged for fit in both[1])
    whole, windowed = (fits[0].objective_trace[-20:].std() for fits in both)
    assert windowed > whole  # it did take the series in parts
    noises = (np.mean([fit.posterior.sites["process_noise"] for fit in fits]) for fits in both)
    np.testing.assert_allclose(*noises, rtol=0.1)
    points = np.linspace(-2, 2, 9)
    for draws in (gp.Fit.states, lambda fit: fit.transition(points)):
        expected, found = (np.array([draws(fit) for fit in fits]) for fits in both)
        sd = expected.std(1).mean(0)
        shift = (found.mean((0, 1)) - expected.mean((0, 1))) / sd
        assert np.sqrt(np.mean(shift**2)) < 0.4
        assert np.mean(found.std(1) / sd) == pytest.approx(1, abs=0.15)
