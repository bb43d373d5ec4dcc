"""Hyperparameters: their shapes, units and priors, and unconstrained coordinates.

This is the one table of the built-in sites. Other modules ask a site for its role and dimensions.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import AffineTransform, Transform, biject_to

from gpssm_ppl.models.batch import Scaling, Units
from gpssm_ppl.models.user_code import Traced

if TYPE_CHECKING:
    from gpssm_ppl.models.gpssm import GPSSM

MEAN_SD = 0.1  # of the linear mean's standardised entries, about the start's estimate
NOISES = ("process_noise", "observation_noise")
PROGRAM_SITES = ("v", "emission_v", "x", "f", "y", "f_residual", "g_residual")


class Site(NamedTuple):
    """What is known of a hyperparameter without computing anything."""

    role: str  # "kernel", "noise", "linear mean", "readout", "mean" or "likelihood"
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    is_free: bool


class Hyperparameter(NamedTuple):
    prior: Any  # a distribution over the whole array, or the array's fixed value
    units: Units
    role: str
    dims: tuple[str, ...]
    prior_given: Callable[[Mapping[str, Array]], Any] | None = None  # of the sites before it

    @property
    def is_free(self) -> bool:
        return isinstance(self.prior, Distribution)

    @property
    def transform(self) -> Transform:
        """From unconstrained coordinates of order one to values in the data's units."""
        support = _entry_support(self.prior)
        return AffineTransform(*self.units) if support is constraints.real else biject_to(support)

    def given(self, values: Mapping[str, Array]) -> "Hyperparameter":
        return self._replace(prior=self.prior_given(values)) if self.prior_given else self


def _entry_support(prior: Distribution) -> Any:
    support = prior.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def input_units(scaling: Scaling, input_lags: int) -> Units:
    """The units of [u, earlier u]."""
    return Units(*(side.__array_namespace__().tile(side, input_lags + 1) for side in scaling.u))


def hyperparameters(model: "GPSSM") -> dict[str, Hyperparameter]:
    """Each site's prior in the data's units: the chosen one, or a weak one at the data's scale."""
    sites = _built_in(model)
    for code in model.code.values():
        if taken := code.sites.keys() & {*sites, *PROGRAM_SITES}:
            raise ValueError(f"The model has a site {min(taken)!r} already. Rename {code.role}'s.")
        sites |= _users(code)
    if unknown := [name for name in model.priors if name not in sites]:
        raise ValueError(
            f"There is no hyperparameter {unknown[0]!r}. This model has: {', '.join(sites)}."
        )
    for name, chosen in model.priors.items():
        prior = _fitted(name, chosen, sites[name].units.scale.shape)
        sites[name] = sites[name]._replace(prior=prior, prior_given=None)
    return sites


def _built_in(model: "GPSSM") -> dict[str, Hyperparameter]:
    binding, sites = model.binding, {}
    scaling = binding.scaling
    x, y = scaling.x.scale, scaling.y.scale
    a = jnp.concatenate([x, input_units(scaling, model.input_lags).scale])

    def add(name: str, role: str, dims: str, prior: Any, units: Units) -> None:
        prior = _fitted(name, prior, units.scale.shape)
        sites[name] = Hyperparameter(prior, units, role, tuple(dims.split()))

    def positive(scale: Array, median: float, spread: float) -> tuple[Distribution, Units]:
        return dist.LogNormal(jnp.log(median * scale), spread), Units(0.0, scale)

    def lengthscales(scale: Array, outputs: int) -> tuple[Distribution, Units]:
        # Distances between points grow as the root of the dimension.
        return positive(jnp.tile(scale, (outputs, 1)), 1.5 * len(scale) ** 0.5, 1.0)

    def real(center: Any, scale: Array, mean: Any = 0.0, sd: float = 2.0) -> tuple[Any, Units]:
        return dist.Normal(center + mean * scale, sd * scale), Units(center, scale)

    if model.has_gp:
        add("lengthscale", "kernel", "state argument", *lengthscales(a, len(x)))
        add("signal_sd", "kernel", "state", *positive(x, *binding.amplitude))
    add("process_noise", "noise", "state", *positive(x, 0.1, 1.5))
    if model.likelihood in ("gaussian", "student_t", "lognormal"):
        add("observation_noise", "noise", "output", *positive(y, 0.1, 1.5))
    if model.likelihood == "student_t":  # above 2, so that forecasts have a variance
        freedom = dist.Pareto(2.0, 1.0)
        add("degrees_of_freedom", "likelihood", "output", freedom, Units(0.0, jnp.ones_like(y)))
    if model.likelihood == "negative_binomial":
        add("concentration", "likelihood", "output", *positive(jnp.ones_like(y), 10.0, 1.5))
    if model.mean == "linear":
        matrix = real(0.0, x[:, None] / a, binding.mean.matrix, MEAN_SD)
        add("mean_matrix", "linear mean", "state argument", *matrix)
        offset = real(scaling.x.center, x, binding.mean.offset, MEAN_SD)
        add("mean_offset", "linear mean", "state", *offset)
    if model.emission == "linear":
        add("emission_matrix", "readout", "output state", *real(0.0, y[:, None] / x))
        add("emission_offset", "readout", "output", *real(scaling.y.center, y))
    if model.emission == "linear" and model.likelihood == "gaussian":
        correlation = dist.LKJCholesky(len(y)) if len(y) > 1 else jnp.eye(1)
        units = Units(0.0, jnp.ones((len(y), len(y))))
        add("observation_correlation", "readout", "output other_output", correlation, units)
    if model.emission == "gp":
        add("emission_lengthscale", "kernel", "output state", *lengthscales(x, len(y)))
        add("emission_signal_sd", "kernel", "output", *positive(y, 0.5, 1.5))
    if model.emission == "gp" and model.likelihood != "gaussian":
        ones = jnp.ones((len(y), model.num_inducing))
        add("emission_v", "readout", "output inducing", *real(0.0, ones, sd=1.0))
    if model.feedthrough:
        add("feedthrough", "readout", "output input", *real(0.0, y[:, None] / scaling.u.scale))
    if model.sequence_offsets:
        # Unlike a log-normal it keeps a point estimate of the spread away from zero.
        add("offset_spread", "readout", "output", dist.InverseGamma(1.5, y), Units(0.0, y))
        levels = Units(0.0, y * jnp.ones_like(binding.offsets))
        add("sequence_offset", "readout", "sequence output", dist.Normal(0.0, y), levels)
        sites["sequence_offset"] = sites["sequence_offset"]._replace(
            prior_given=lambda values: _fitted(
                "sequence_offset", dist.Normal(0.0, values["offset_spread"]), levels.scale.shape
            )
        )
    return sites


def _users(code: Traced) -> dict[str, Hyperparameter]:
    def prior(name: str, values: Mapping[str, Array]) -> Distribution:
        return code.priors(values)[name].to_event()

    return {
        name: Hyperparameter(
            prior(name, {}),
            units,
            code.role,
            tuple(f"{name}_dim_{axis}" for axis in range(units.scale.ndim)),
            partial(prior, name),
        )
        for name, units in code.sites.items()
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


POSITIVE_SITES = (
    *("lengthscale", "signal_sd", "process_noise", "observation_noise", "degrees_of_freedom"),
    *("concentration", "emission_lengthscale", "emission_signal_sd", "offset_spread"),
)
OTHER_SITES = (
    *("mean_matrix", "mean_offset", "emission_matrix", "emission_offset", "emission_v"),
    *("observation_correlation", "feedthrough", "sequence_offset"),
)


def checked_priors(priors: Mapping[str, Any], names: Collection[str] | None) -> dict[str, Any]:
    """The user's priors, with numbers as float arrays, or an error that names the faulty one.

    `names` holds every site that the model could have, if that is known.
    """
    checked = {}
    for name, prior in priors.items():
        if names is not None and name not in names:
            raise ValueError(f"There is no hyperparameter {name!r}. There are: {', '.join(names)}.")
        must_be_positive = name in POSITIVE_SITES
        if isinstance(prior, Distribution):
            lowest = np.min(getattr(_entry_support(prior), "lower_bound", -np.inf))
            if prior.is_discrete or (must_be_positive and lowest < 0):
                where = " on positive values" * must_be_positive
                raise ValueError(f"The prior for {name!r} must be continuous{where}.")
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
    values: dict[str, Array] = {}
    log_prior = jnp.zeros(())
    for name, site in sites.items():
        if not site.is_free:
            values[name] = site.prior
            continue
        site = site.given(values)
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
            raw = site.given(values).transform.inv(values[name])
            free[name] = jnp.where(jnp.isfinite(raw), raw, 0.0)
    return free
