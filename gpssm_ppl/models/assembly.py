"""From a bound model and its sites' values to the standardised system."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from gpssm_ppl.models.likelihoods import FAMILIES, Likelihood
from gpssm_ppl.models.sites import input_units
from gpssm_ppl.models.state_space import Conditional, KnownMean, StateSpace
from gpssm_ppl.numerics.linalg import gram, spectral_radius
from gpssm_ppl.numerics.sparse_gp import SparseGP

if TYPE_CHECKING:
    from gpssm_ppl.models.gpssm import GPSSM

LARGEST_POLE = 0.999  # slow enough to follow an integrator for hundreds of steps
FREE_POLE = 0.995  # up to which the mean's matrix is left as it is


def held_stable(matrix: Array) -> Array:
    """The linear mean with its states' block shrunk, smoothly, to keep poles in LARGEST_POLE."""
    size, room = len(matrix), LARGEST_POLE - FREE_POLE
    radius = jnp.maximum(spectral_radius(matrix[:, :size]), FREE_POLE)
    shrink = (FREE_POLE + room * jnp.tanh((radius - FREE_POLE) / room)) / radius
    return jnp.concatenate([shrink * matrix[:, :size], matrix[:, size:]], 1)


def likelihood_of(model: "GPSSM", values: Mapping[str, Any]) -> Likelihood:
    """The model's likelihood, which is not Gaussian, at these values."""
    family = model.code.get("likelihood") or FAMILIES[str(model.likelihood)]
    own = {
        name: values[name]
        for name, site in model.hyperparameters().items()
        if site.role == "likelihood" or name == "observation_noise"
    }
    return Likelihood(family, own, model.binding.scaling.y, model.binding.signal_limits)


def assemble(model: "GPSSM", values: Mapping[str, Array], noisy_v: bool) -> StateSpace:
    """A linear mean that `values` leaves out is the binding's."""
    binding, sites = model.binding, model.hyperparameters()
    own = {n: site.units.standardise(values[n]) for n, site in sites.items() if n in values}

    def gp(prefix: str, noise: Array | None) -> SparseGP:
        hypers = own[f"{prefix}lengthscale"], own[f"{prefix}signal_sd"]
        nugget = noise**2 if noisy_v and noise is not None else None
        return SparseGP.prior(model.kernel, binding.inducing[f"{prefix}v"], *hypers, nugget)

    known, q = None, own["process_noise"]
    if code := model.code.get("mean"):
        units = binding.scaling.x, input_units(binding.scaling, model.input_lags)
        known = KnownMean(code, {name: values[name] for name in code.sites}, *units)
    matrix = own.get("mean_matrix", binding.mean.matrix)
    if model.has_gp and "mean_matrix" in own and sites["mean_matrix"].is_free:
        matrix = held_stable(matrix)
    offset = own.get("mean_offset", binding.mean.offset)
    f = gp("", q) if model.has_gp else None
    transition = Conditional(matrix, offset, jnp.diag(q**2), f, known)

    likelihood = None if model.likelihood == "gaussian" else likelihood_of(model, values)
    r = jnp.zeros_like(binding.readout.offset) if likelihood else own["observation_noise"]
    g = gp("emission_", None if likelihood else r) if model.emission == "gp" else None
    emission = Conditional(
        own.get("emission_matrix", binding.readout.matrix),
        own.get("emission_offset", binding.readout.offset),
        gram(r[:, None] * own.get("observation_correlation", jnp.eye(len(r)))),
        g.given(own["emission_v"]).mean_alone() if g and likelihood else g,
    )
    shifts = own.get("feedthrough"), own.get("sequence_offset")
    return StateSpace(binding.initial, transition, emission, likelihood, *shifts)
