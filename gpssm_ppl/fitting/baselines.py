"""Simple forecasters to compare against. Each is a special case of the GP-SSM, so that it is
filtered, forecast, scored and saved by the same code as any backend.

They get the model's likelihood, feedthrough and offsets. Each is first fitted as a Gaussian model
of the signals. Under another likelihood, all its sites but the GP's then climb the filter's
likelihood of the outputs themselves.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.data.limits import LIMITS
from gpssm_ppl.data.series import Series
from gpssm_ppl.fitting.linear import LinearModel, fit_linear
from gpssm_ppl.inference.gaussian_filter import quadrature, run_filter
from gpssm_ppl.inference.posterior import Posterior, draw_paths
from gpssm_ppl.inference.registry import BASELINE_NAMES, Backend
from gpssm_ppl.inference.starting import smoothed_chain
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.binding import Affine
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Gaussian, step_inputs
from gpssm_ppl.numerics.optimise import maximise
from gpssm_ppl.numerics.runtime import compiled, host_rng
from gpssm_ppl.numerics.sparse_gp import SparseGP, point_evidence
from gpssm_ppl.starts.constants import LIKELIHOOD_STARTS, in_own_units, spread_points
from gpssm_ppl.starts.lags import delayed, filled_outputs
from gpssm_ppl.starts.signals import Training, scaled, training_rows

NO_SIGNAL = 1e-12  # the amplitude of a GP that is switched off
NO_NOISE = 1e-5


def _shell(model: GPSSM, data: list[Series], **settings: Any) -> tuple[GPSSM, Training]:
    """A model with these settings, which sees the outputs as `model` does."""
    model = model if model.binding else scaled(model, data)
    sites = model.sites()
    priors = {
        name: prior for name, prior in model.priors.items() if sites[name].role == "likelihood"
    }
    shared = {
        name: getattr(model, name) for name in ("likelihood", "feedthrough", "sequence_offsets")
    }
    shell = scaled(GPSSM(**shared | settings, priors=priors), data)
    return shell, training_rows(shell, data)


@compiled
@partial(jax.value_and_grad, has_aux=True)
def _filter_density(moving: dict, shell: GPSSM, sites: dict, batch: Batch) -> tuple[Array, dict]:
    values, log_prior = shell.constrain(shell.unconstrain(sites) | moving)
    system = shell.state_space(sites | values).given(sites)
    return run_filter(quadrature, system, batch).log_likelihood.sum() + log_prior, values


def _posterior(
    shell: GPSSM,
    training: Training,
    own: dict[str, Any],
    factors: dict[str, Any],
    key: Array,
    **fields: Any,
) -> Posterior:
    """From standardised sites, which were fitted to the signals."""
    outputs, padded = training.batch.y.shape[1], training.batch.padded()
    guesses = {name: np.full(outputs, value) for name, value in LIKELIHOOD_STARTS.items()}
    sites = in_own_units(shell, guesses | training.shifts | own) | {"v": own["v"]}
    if shell.likelihood != "gaussian":
        if "observation_noise" in sites:
            least = 0.3 * sites["process_noise"][0] * shell.binding.scaling.y.scale
            least = least / shell.binding.scaling.x.scale[0]
            sites["observation_noise"] = np.maximum(sites["observation_noise"], least)
        free, roles = jax.device_get(shell.unconstrain(sites)), shell.sites()
        moving = {name: value for name, value in free.items() if roles[name].role != "kernel"}
        density = partial(_filter_density, shell=shell, sites=sites, batch=padded)
        sites |= maximise(density, moving, max_iterations=200, tolerance=0.05).extra
    point = Posterior.from_point(shell, sites, np.zeros((0, 1, shell.state_dim)), factors, **fields)
    system = jax.tree.map(lambda leaf: np.asarray(leaf)[0], point.marginal_systems(1))
    paths = draw_paths(smoothed_chain(quadrature, system, padded), padded, host_rng(key))
    return replace(point, states=shell.binding.scaling.x.restore(paths)[None])


def _linear_shell(model: GPSSM, data: list[Series], **settings: Any) -> tuple[GPSSM, Training]:
    shape = {"state_dim": model.state_dim, "input_lags": model.input_lags}
    return _shell(model, data, **shape | settings, num_inducing=1, emission="linear")


def _linear_posterior(
    shell: GPSSM, training: Training, linear: LinearModel, key: Array, **fields: Any
) -> Posterior:
    """A linear model as a GP-SSM, in the coordinates where its process noise is diagonal."""
    size = shell.state_dim
    variances, axes = np.linalg.eigh(linear.process_cov)
    matrix = axes.T @ np.hstack([linear.mean.matrix[:, :size] @ axes, linear.mean.matrix[:, size:]])
    initial = Gaussian(
        axes.T @ linear.initial.mean, np.diag(np.diag(axes.T @ linear.initial.cov @ axes))
    )
    shell = shell.with_constants(initial=initial, mean=Affine(matrix, axes.T @ linear.mean.offset))
    noise = np.sqrt(np.diag(linear.observation_cov))
    own = {
        "v": np.zeros((size, 1)),
        "lengthscale": np.ones_like(matrix),
        "signal_sd": np.full(size, NO_SIGNAL),
        "process_noise": np.sqrt(variances),
        "observation_noise": noise,
        "observation_correlation": np.linalg.cholesky(linear.observation_cov) / noise[:, None],
        "mean_matrix": matrix,
        "mean_offset": shell.binding.mean.offset,
        "emission_matrix": linear.readout.matrix @ axes,
        "emission_offset": linear.readout.offset,
    }
    if shell.likelihood == "gaussian" or not matrix.any():  # nothing is left to learn of it
        held = in_own_units(shell, own, only=("mean_matrix", "mean_offset"))
        shell = shell.replace(priors=shell.priors | held)
    return _posterior(shell, training, own, {}, key, **fields)


def constant(model: GPSSM, data: list[Series], key: Array) -> Posterior:
    """The training mean and standard deviation of each output, at every horizon."""
    outputs = data[0].y.shape[1]
    size = max(model.state_dim, min(outputs, LIMITS["state_dim"]))
    shell, training = _linear_shell(model, data, state_dim=size, feedthrough=False)
    # Under a likelihood with no noise of its own, states that forget at once supply the spread.
    share = 0.0 if shell.likelihood == "gaussian" else 0.5
    nothing = LinearModel(
        Gaussian(np.zeros(size), np.eye(size)),
        Affine(np.zeros((size, size + training.batch.drive.shape[1])), np.zeros(size)),
        np.eye(size),
        Affine(share * np.eye(outputs, size), np.zeros(outputs)),
        (1 - share) * np.eye(outputs),
    )
    return _linear_posterior(shell, training, nothing, key)


def linear(
    model: GPSSM, data: list[Series], key: Array, *, max_iterations: int = 1000
) -> Posterior:
    """A stable linear-Gaussian model with as many states, learned by EM from a subspace start."""
    shell, training = _linear_shell(model, data)
    fitted, trace, converged = fit_linear(training.signals, shell.state_dim, max_iterations)
    fields = {"converged": converged, "iterations": len(trace), "objective_trace": trace}
    return _linear_posterior(shell, training, fitted, key, **fields)


@compiled
@partial(jax.value_and_grad, has_aux=True)
def _regression_bound(position: dict, points: Array, targets: Array, weight: Array) -> tuple:
    """Titsias's collapsed bound for GP regression, with a broad prior on log hyperparameters."""
    logs = position["logs"]
    lengthscale, amplitude, noise = (jnp.exp(value) for value in logs)
    gp = SparseGP.prior("se", position["inducing"], lengthscale, amplitude)
    evidence = point_evidence(gp, points, targets, weight, noise**2, exact=False)
    bound, mean, factor = evidence.collapse()
    return bound - sum((value**2).sum() for value in logs) / (2 * 2.0**2), (mean, factor)


def _order(model: GPSSM, outputs: int, order: int | None) -> int:
    """By default as long a memory as the model's states and lags could hold, and at least two."""
    if order is None:
        wanted = max(2, -(-model.state_dim // outputs), model.input_lags + 1)
        return max(min(wanted, LIMITS["state_dim"] // outputs), 1)
    if type(order) is not int or order < 1:
        raise ValueError(f"gp-narx's order must be a positive whole number, not {order!r}.")
    return order


def gp_narx(
    model: GPSSM,
    data: list[Series],
    key: Array,
    *,
    order: int | None = None,
    num_inducing: int = 40,
) -> Posterior:
    """A GP regression of each output on the last `order` outputs and inputs (Cundy's eq. 2.25)."""
    outputs = data[0].y.shape[1]
    order = _order(model, outputs, order)
    size, settings = order * outputs, {"mean": "zero", "emission": "identity"}
    shell, training = _shell(
        model, data, state_dim=size, num_inducing=num_inducing, input_lags=order - 1, **settings
    )
    scaling, batch = shell.binding.scaling, training.signals
    x_units = jax.tree.map(lambda side: np.tile(side, order), scaling.y)
    shell = shell.with_constants(scaling=scaling._replace(x=x_units))

    states = np.hstack([delayed(filled_outputs(batch), batch, lag) for lag in range(order)])
    points = step_inputs(states, batch)
    complete = batch.observed.all(-1) & ~batch.first
    usable = np.all([delayed(complete, batch, lag) for lag in range(1, order)], 0)
    usable &= ~batch.first & delayed(batch.observed.all(-1), batch, 1)
    usable &= delayed(batch.observed.all(-1), batch, order)
    if not (batch.observed & usable[:, None]).any(0).all():
        raise ValueError(f"gp-narx needs an output after {order} complete rows, and finds none.")
    padding = [(0, len(batch.padded().y) - batch.length), (0, 0)]
    problem = [np.pad(a, padding) for a in (points, batch.y, batch.observed & usable[:, None])]
    width = points.shape[1]
    start = {
        "logs": [
            np.full((outputs, width), np.log(width) / 2),
            np.zeros(outputs),
            -np.ones(outputs),
        ],
        "inducing": np.tile(spread_points(points[usable], num_inducing), (outputs, 1, 1)),
    }
    best = maximise(
        lambda position: _regression_bound(position, *problem),
        start,
        max_iterations=1000,
        tolerance=5e-4 * batch.length,
        label="bound",
    )

    def with_lag_states(values: np.ndarray, fill: float) -> np.ndarray:
        """The other states only pass earlier outputs along."""
        return np.concatenate([values, np.full((size - outputs, *values.shape[1:]), fill)])

    lengthscale, amplitude, noise = map(np.exp, best.position["logs"])
    shell = shell.with_constants(
        mean=Affine(np.eye(size, width, -outputs), np.zeros(size)),
        inducing={"v": with_lag_states(best.position["inducing"], 0.0)},
    )
    own = {
        "v": with_lag_states(best.extra[0], 0.0),
        "lengthscale": with_lag_states(lengthscale, 1.0),
        "signal_sd": with_lag_states(amplitude, NO_SIGNAL),
        "process_noise": with_lag_states(noise, NO_NOISE),
        "observation_noise": np.full(outputs, NO_NOISE),
    }
    factors, trace = {"v": with_lag_states(best.extra[1], 0.0)}, np.array(best.trace)
    fields = {"converged": best.converged, "iterations": len(trace) - 1, "objective_trace": trace}
    if shell.likelihood != "gaussian":
        return _posterior(shell, training, own, factors, key, **fields)
    sites = in_own_units(shell, training.shifts | own) | {"v": own["v"]}
    return Posterior.from_point(shell, sites, states[None], factors, **fields)


BASELINES = dict(zip(BASELINE_NAMES, map(Backend, (constant, linear, gp_narx)), strict=True))
