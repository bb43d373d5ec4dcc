"""Hyperparameters: their shapes, units and default priors, and unconstrained coordinates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import AffineTransform, Transform, biject_to

from gpssm_ppl.models.batch import Scaling, Units

TRANSITION_SITES = ("lengthscale", "signal_sd", "process_noise", "observation_noise")
EMISSION_SITES = {
    "identity": (),
    "linear": ("emission_matrix", "emission_offset", "observation_correlation"),
    "gp": ("emission_lengthscale", "emission_signal_sd"),
}


class Hyperparameter(NamedTuple):
    prior: Any  # a distribution over the whole array, or the array's fixed value
    units: Units

    @property
    def is_free(self) -> bool:
        return isinstance(self.prior, Distribution)

    @property
    def transform(self) -> Transform:
        """From unconstrained coordinates of order one to values in the data's units."""
        support = self.prior.support
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        return AffineTransform(*self.units) if support is constraints.real else biject_to(support)


def point_units(scaling: Scaling, input_lags: int) -> Units:
    """The units of the transition's argument [x, u, earlier u]."""
    parts = [scaling.x] + [scaling.u] * (input_lags + 1)
    return Units(*(jnp.concatenate(side) for side in zip(*parts, strict=True)))


def hyperparameters(
    scaling: Scaling, emission: str, input_lags: int, chosen: Mapping[str, Any]
) -> dict[str, Hyperparameter]:
    """Each site's prior in the data's units: the chosen one, or a weak one at the data's scale."""
    x, y, a = scaling.x.scale, scaling.y.scale, point_units(scaling, input_lags).scale

    def positive(scale: Array, median: float, spread: float) -> Hyperparameter:
        return Hyperparameter(dist.LogNormal(jnp.log(median * scale), spread), Units(0.0, scale))

    def lengthscales(scale: Array, outputs: int) -> Hyperparameter:
        # Distances between points grow as the root of the dimension.
        return positive(jnp.tile(scale, (outputs, 1)), 1.5 * len(scale) ** 0.5, 1.0)

    def real(center: Array | float, scale: Array) -> Hyperparameter:
        return Hyperparameter(dist.Normal(center, 2 * scale), Units(center, scale))

    sites = {
        "lengthscale": lengthscales(a, len(x)),
        "signal_sd": positive(x, 0.5, 1.5),
        "process_noise": positive(x, 0.1, 1.5),
        "observation_noise": positive(y, 0.1, 1.5),
    }
    if emission == "linear":
        correlation = dist.LKJCholesky(len(y)) if len(y) > 1 else jnp.eye(1)
        sites["emission_matrix"] = real(0.0, y[:, None] / x)
        sites["emission_offset"] = real(scaling.y.center, y)
        sites["observation_correlation"] = Hyperparameter(
            correlation, Units(0.0, jnp.ones((len(y), len(y))))
        )
    elif emission == "gp":
        sites["emission_lengthscale"] = lengthscales(x, len(y))
        sites["emission_signal_sd"] = positive(y, 0.5, 1.5)
    return {
        name: Hyperparameter(_fitted(name, chosen.get(name, prior), units.scale.shape), units)
        for name, (prior, units) in sites.items()
    }


def _fitted(name: str, prior: Any, shape: tuple[int, ...]) -> Any:
    """The prior or fixed value, broadcast to its site's shape."""
    given = prior.shape() if isinstance(prior, Distribution) else np.shape(prior)
    if len(given) > len(shape) or any(
        n not in (1, m) for n, m in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"The prior for {name!r} has shape {given}, but the site has {shape}.")
    if not isinstance(prior, Distribution):
        return jnp.broadcast_to(prior, shape)
    return prior.expand(shape[: len(shape) - prior.event_dim]).to_event()


def checked_priors(priors: Mapping[str, Any], emission: str | None) -> dict[str, Any]:
    """The user's priors, with numbers as float arrays, or an error that names the faulty one."""
    extra = EMISSION_SITES[emission] if emission else EMISSION_SITES["linear"]
    checked = {}
    for name, prior in priors.items():
        if name not in TRANSITION_SITES + extra:
            sites = ", ".join(TRANSITION_SITES + extra)
            raise ValueError(f"There is no hyperparameter {name!r}. This model has: {sites}.")
        must_be_positive = name not in EMISSION_SITES["linear"]
        if isinstance(prior, Distribution):
            support = getattr(prior.support, "base_constraint", prior.support)
            lowest = np.min(getattr(support, "lower_bound", -np.inf))
            if prior.is_discrete or (must_be_positive and lowest < 0):
                raise ValueError(f"The prior for {name!r} must be continuous on positive values.")
            checked[name] = prior
            continue
        if np.asarray(prior).dtype.kind not in "iuf":
            raise ValueError(f"The prior for {name!r} must be a NumPyro distribution or numbers.")
        checked[name] = value = np.array(prior, float)
        if not np.isfinite(value).all() or (must_be_positive and (value <= 0).any()):
            kind = "finite and positive" if must_be_positive else "finite"
            raise ValueError(f"A fixed {name!r} must be {kind}, not {prior}.")
        if name == "observation_correlation" and not _is_correlation_factor(value):
            raise ValueError(
                f"A fixed {name!r} must be the lower Cholesky factor of a correlation matrix."
            )
    return checked


def _is_correlation_factor(value: np.ndarray) -> bool:
    factor = np.atleast_2d(value)
    unit_rows = np.allclose((factor**2).sum(-1), 1)
    return unit_rows and not np.triu(factor, 1).any() and bool((np.diag(factor) > 0).all())


def constrain(
    sites: Mapping[str, Hyperparameter], free: Mapping[str, Array]
) -> tuple[dict[str, Array], Array]:
    """Every site's value, and the log prior density of the unconstrained coordinates `free`."""
    values, log_prior = {}, jnp.zeros(())
    for name, site in sites.items():
        if not site.is_free:
            values[name] = site.prior
            continue
        values[name] = value = site.transform(free[name])
        log_jacobian = site.transform.log_abs_det_jacobian(free[name], value)
        log_prior += site.prior.log_prob(value) + jnp.sum(log_jacobian)
    return values, log_prior


def unconstrain(
    sites: Mapping[str, Hyperparameter], values: Mapping[str, Array]
) -> dict[str, Array]:
    """Unconstrained coordinates of the free sites. A value outside its prior is moved inside."""
    free = {}
    for name, site in sites.items():
        if site.is_free:
            raw = site.transform.inv(values[name])
            free[name] = jnp.where(jnp.isfinite(raw), raw, 0.0)
    return free
