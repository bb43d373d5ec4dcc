"""Coordinates in which f and g stay put while the kernels, noises or states change.

f is linear in its coefficients w: the linear mean's entries and v, both scaled to have the prior
N(0, I). At fixed w, a new lengthscale is a wholly new f, which the data reject. So regress the
steps of a path on their features, which gives w ~ N(m, C Cᵀ), and hold fixed

    ξ = C⁻¹ (w - m).

That keeps the values of f where the path determines them, and w where it does not (a partly centred
parameterisation: Papaspiliopoulos, Roberts and Sköld 2007). A learned emission is treated alike.
m and C depend on no coefficient, so the change of variables has the Jacobian det C.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import StateSpace, step_inputs
from gpssm_ppl.numerics.linalg import diagonal, transpose
from gpssm_ppl.numerics.sparse_gp import Evidence

LINEAR = {"v": ("mean_matrix", "mean_offset"), "emission_v": ("emission_matrix", "emission_offset")}


def centred_sites(model: GPSSM, free: dict[str, Any]) -> list[str]:
    """The coefficients. Those with a prior of the user's may not be linear in their coordinates."""
    names = (name for v, linear in LINEAR.items() for name in (*linear, v))
    return [name for name in names if name in free and name not in model.priors]


def white_variances(model: GPSSM, variances: dict[str, Any]) -> dict[str, Any]:
    return variances | {n: np.ones_like(variances[n]) for n in centred_sites(model, variances)}


class Block(NamedTuple):
    """The coefficients of f or g, as (output, coefficient) arrays: value = centre + spread w."""

    names: list[str]
    centre: Array
    spread: Array
    evidence: Evidence

    def _joined(self, free: dict[str, Any]) -> Array:
        return jnp.hstack([free[name].reshape(len(self.centre), -1) for name in self.names])

    def _parted(self, joined: Array, like: dict[str, Any]) -> dict[str, Array]:
        cuts = np.cumsum([like[name].size // len(joined) for name in self.names])[:-1]
        parts = zip(self.names, jnp.split(joined, cuts, 1), strict=True)
        return {name: part.reshape(like[name].shape) for name, part in parts}

    def whiten(self, free: dict[str, Any]) -> dict[str, Array]:
        _, mean, factor = self.evidence.collapse()
        gap = (self._joined(free) - self.centre) / self.spread - mean
        pull = gap + jnp.einsum("oij,oj->oi", self.evidence.quadratic, gap)
        return self._parted(jnp.einsum("oij,oi->oj", factor, pull), free)  # C⁻¹ = Cᵀ precision

    def colour(self, white: dict[str, Any]) -> tuple[dict[str, Array], Array]:
        _, mean, factor = self.evidence.collapse()
        w = mean + jnp.einsum("oij,oj->oi", factor, self._joined(white))
        log_jacobian = jnp.log(jnp.diagonal(factor, 0, 1, 2)).sum()
        return self._parted(self.centre + self.spread * w, white), log_jacobian


def blocks(
    model: GPSSM, system: StateSpace, names: list[str], batch: Batch, path: Array, blur: Any
) -> list[Block]:
    """The regressions on a path, where each state's steps have `blur` more variance."""
    peak, sites, found = system.read(batch).peak, model.hyperparameters(), []
    unseen = jnp.mean(blur) + (0.0 if peak.variance is None else peak.variance)
    problems = {
        "v": (system.transition, step_inputs(path, batch), path, ~batch.first[:, None], blur),
        "emission_v": (system.emission, path, peak.target, batch.observed, unseen),
    }
    for v, (part, points, targets, counted, variance) in problems.items():
        if not (own := [name for name in (*LINEAR[v], v) if name in names]):
            continue
        outputs, columns = targets.shape[1], []
        variance = variance + diagonal(part.noise_cov)
        for name, field in zip(LINEAR[v], ("matrix", "offset"), strict=True):
            if name in own:
                prior, units = sites[name].prior, sites[name].units
                centre, spread = units.standardise(prior.mean), prior.variance**0.5 / units.scale
                part = replace(part, **{field: centre})
                regressors = points if field == "matrix" else jnp.ones((len(points), 1))
                centre, spread = centre.reshape(outputs, -1), spread.reshape(outputs, -1)
                columns.append((centre, spread, spread[:, None] * regressors))
        if v in own:
            features = part.gp.features(points)
            variance += jnp.maximum(part.gp.amplitude**2 - (features**2).sum(-1).T, 0.0)
            columns.append((0 * part.gp.weights, jnp.ones_like(part.gp.weights), features))
        centre, spread, features = (jnp.concatenate(a, -1) for a in zip(*columns, strict=True))
        weighted = features * (counted / variance).T[..., None]
        linear = jnp.einsum("opi,po->oi", weighted, targets - part.prior_mean(points))
        evidence = Evidence(0.0, linear, transpose(weighted) @ features)
        found.append(Block(own, centre, spread, evidence))
    return found


def whiten(
    model: GPSSM, free: dict[str, Any], batch: Batch, path: Array, blur: Any = 0.0
) -> dict[str, Any]:
    """`free` with ξ in place of the coefficients."""
    system = model.state_space(model.constrain(free)[0])
    for block in blocks(model, system, centred_sites(model, free), batch, path, blur):
        free = free | block.whiten(free)
    return free


def colour(
    model: GPSSM, white: dict[str, Any], batch: Batch, path: Array, blur: Any = 0.0
) -> tuple[dict[str, Any], StateSpace, Array]:
    """The inverse of `whiten`, a system with its kernels, and the log Jacobian."""
    system, total = model.state_space(model.constrain(white)[0]), jnp.zeros(())
    for block in blocks(model, system, centred_sites(model, white), batch, path, blur):
        coefficients, log_jacobian = block.colour(white)
        white, total = white | coefficients, total + log_jacobian
    return white, system, total
