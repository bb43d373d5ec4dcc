"""Our own short versions of two rival methods, not their authors' programs.

Each learns one state from a standardised series, and returns f and g for the unscented filter.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value

from studies.gpil.filters import Map

GRID = np.linspace(-6, 6, 1201)
HIDDEN = 20


def _kernel(a: Array, b: Array, lengthscale: Array, amplitude: Array) -> Array:
    return amplitude**2 * jnp.exp(-(((a[:, None] - b) / lengthscale) ** 2) / 2)


def _regressions(x: Array, y: Array) -> dict[str, tuple[Array, Array]]:
    return {"f": (x[:-1], x[1:]), "g": (x, y)}


def _gpdm_model(y: Array) -> None:
    x = numpyro.sample("x", dist.Normal().expand(y.shape).to_event().mask(False))
    numpyro.sample("first", dist.Normal(), obs=x[0])
    for name, (points, targets) in _regressions(x, y).items():
        prior = dist.LogNormal(jnp.log(jnp.array([0.5, 1.0, 0.1])), 1.0).to_event()
        *shape, noise = numpyro.sample(name, prior)
        cov = _kernel(points, points, *shape) + (noise**2 + 1e-6) * jnp.eye(len(points))
        numpyro.sample(f"{name}_targets", dist.MultivariateNormal(0.0, cov), obs=targets)


def gpdm(y: np.ndarray, steps: int, seed: int) -> list[Map]:
    """The GP dynamical model: f and g integrated out, and the most probable states."""
    start = {"x": y} | dict.fromkeys("fg", np.array([0.5, 1.0, 0.1]))
    guide = autoguide.AutoDelta(_gpdm_model, init_loc_fn=init_to_value(values=start))
    best, maps = guide.median(_optimised(_gpdm_model, guide, y, steps, seed)), []
    for name, (points, targets) in _regressions(best["x"], y).items():
        *shape, noise = best[name]
        cov = _kernel(points, points, *shape) + (noise**2 + 1e-6) * np.eye(len(points))
        near = np.asarray(_kernel(points, GRID, *shape))
        weights = np.linalg.solve(cov, near)
        variance = shape[1] ** 2 - (weights * near).sum(0) + noise**2
        maps.append(Map.tabulated(GRID, np.asarray(targets @ weights), np.asarray(variance)))
    return maps


def _network(x: Array, weights: Array) -> Array:
    slopes, offsets, heights = weights
    return x + jnp.tanh(3 * (x[:, None] * slopes + offsets)) @ heights


def _ndfa_model(y: Array) -> None:
    x = numpyro.sample("x", dist.Normal().expand(y.shape).to_event().mask(False))
    numpyro.sample("first", dist.Normal(), obs=x[0])
    for name, (points, targets) in _regressions(x, y).items():
        weights = numpyro.sample(name, dist.Normal().expand((3, HIDDEN)).to_event())
        noise = numpyro.sample(f"{name}_noise", dist.LogNormal(np.log(0.1), 1.0))
        fitted = dist.Normal(_network(points, weights), noise).to_event()
        numpyro.sample(f"{name}_targets", fitted, obs=targets)


def ndfa(y: np.ndarray, steps: int, seed: int) -> list[Map]:
    """Nonlinear dynamic factor analysis: tanh networks, and a fully factorised Gaussian guide."""
    rng = np.random.default_rng(seed)
    start = {name: rng.normal(0, [[1], [1], [0.01]], (3, HIDDEN)) for name in "fg"}
    start |= {"x": y, "f_noise": 0.5, "g_noise": 0.1}
    guide = autoguide.AutoNormal(
        _ndfa_model, init_loc_fn=init_to_value(values=start), init_scale=0.01
    )
    parameters = _optimised(_ndfa_model, guide, y, steps, seed)
    draws, maps = guide.sample_posterior(jax.random.key(seed), parameters, sample_shape=(200,)), []
    for name in "fg":
        curves = np.asarray(jax.vmap(_network, (None, 0))(GRID, draws[name]))
        noise = float(np.mean(draws[f"{name}_noise"] ** 2))
        maps.append(Map.tabulated(GRID, curves.mean(0), curves.var(0) + noise))
    return maps


def _optimised(
    model: Callable, guide: autoguide.AutoGuide, y: np.ndarray, steps: int, seed: int
) -> dict:
    adam = numpyro.optim.Adam(lambda step: 0.01 * 0.1 ** (step / steps))
    svi = SVI(model, guide, adam, Trace_ELBO())
    return svi.run(jax.random.key(seed), steps, y, progress_bar=False).params
