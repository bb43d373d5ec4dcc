"""Simple forecasters to compare against. Each is a special case of the GP-SSM, so that it is
filtered, forecast, scored and saved by the same code as any backend.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gpssm_ppl.data.series import Series
from gpssm_ppl.fitting.linear import LinearModel, fit_linear
from gpssm_ppl.inference.gaussian_filter import quadrature
from gpssm_ppl.inference.posterior import Posterior, draw_paths
from gpssm_ppl.inference.registry import BASELINE_NAMES, Backend
from gpssm_ppl.inference.starting import delayed, filled_outputs, in_own_units, smoothed_chain
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.binding import Affine
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Gaussian
from gpssm_ppl.numerics.optimise import maximise
from gpssm_ppl.numerics.runtime import compiled, host_rng
from gpssm_ppl.numerics.sparse_gp import SparseGP, point_evidence
from gpssm_ppl.starts.constants import scaled, spread_points

NO_SIGNAL = 1e-12  # the amplitude of a GP that is switched off
NO_NOISE = 1e-5


def _linear_shell(model: GPSSM, data: list[Series]) -> tuple[GPSSM, Batch]:
    shell = GPSSM(model.state_dim, 1, emission="linear", input_lags=model.input_lags)
    return scaled(shell, data).prepare(data)


def _linear_posterior(
    shell: GPSSM, batch: Batch, linear: LinearModel, key: Array, **fields: Any
) -> Posterior:
    """A linear model as a GP-SSM, in the coordinates where its process noise is diagonal."""
    size = shell.state_dim
    variances, axes = np.linalg.eigh(linear.process_cov)
    matrix = axes.T @ np.hstack([linear.mean.matrix[:, :size] @ axes, linear.mean.matrix[:, size:]])
    initial = Gaussian(
        axes.T @ linear.initial.mean, np.diag(np.diag(axes.T @ linear.initial.cov @ axes))
    )
    mean = Affine(matrix, axes.T @ linear.mean.offset)
    shell = shell.replace(binding=shell.binding._replace(initial=initial, mean=mean))
    noise = np.sqrt(np.diag(linear.observation_cov))
    own = {
        "lengthscale": np.ones_like(matrix),
        "signal_sd": np.full(size, NO_SIGNAL),
        "process_noise": np.sqrt(variances),
        "observation_noise": noise,
        "observation_correlation": np.linalg.cholesky(linear.observation_cov) / noise[:, None],
        "emission_matrix": linear.readout.matrix @ axes,
        "emission_offset": linear.readout.offset,
    }
    sites = in_own_units(shell, own) | {"v": np.zeros((size, 1))}
    no_paths = np.zeros((0, batch.length, size))
    systems = Posterior.from_point(shell, sites, no_paths).marginal_systems(1)
    system = jax.tree.map(lambda leaf: np.asarray(leaf)[0], systems)
    chain = smoothed_chain(quadrature, system, batch.padded())
    return Posterior.from_point(shell, sites, draw_paths(chain, batch, host_rng(key)), **fields)


def constant(model: GPSSM, data: list[Series], key: Array) -> Posterior:
    """The training mean and standard deviation of each output, at every horizon."""
    shell, batch = _linear_shell(model, data)
    size, outputs = shell.state_dim, batch.y.shape[1]
    nothing = LinearModel(
        Gaussian(np.zeros(size), np.eye(size)),
        Affine(np.zeros((size, size + batch.drive.shape[1])), np.zeros(size)),
        np.eye(size),
        Affine(np.zeros((outputs, size)), np.zeros(outputs)),
        np.eye(outputs),
    )
    return _linear_posterior(shell, batch, nothing, key)


def linear(
    model: GPSSM, data: list[Series], key: Array, *, max_iterations: int = 1000
) -> Posterior:
    """A stable linear-Gaussian model with as many states, learned by EM from a subspace start."""
    shell, batch = _linear_shell(model, data)
    fitted, trace, converged = fit_linear(batch, shell.state_dim, max_iterations)
    fields = {"converged": converged, "iterations": len(trace), "objective_trace": trace}
    return _linear_posterior(shell, batch, fitted, key, **fields)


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


def gp_narx(
    model: GPSSM, data: list[Series], key: Array, *, order: int = 2, num_inducing: int = 40
) -> Posterior:
    """A GP regression of each output on the last `order` outputs and inputs (Cundy's eq. 2.25)."""
    outputs = data[0].y.shape[1]
    size = order * outputs
    shell = GPSSM(size, num_inducing, mean="zero", emission="identity", input_lags=order - 1)
    shell = scaled(shell, data)
    y_units = shell.binding.scaling.y
    scaling = shell.binding.scaling._replace(x=jax.tree.map(lambda a: np.tile(a, order), y_units))
    shell, batch = shell.replace(binding=shell.binding._replace(scaling=scaling)).prepare(data)

    states = np.hstack([delayed(filled_outputs(batch), batch, lag) for lag in range(order)])
    points = np.hstack([np.roll(states, 1, 0), batch.drive])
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
    shift = Affine(np.eye(size, width, -outputs), np.zeros(size))
    inducing = {"v": with_lag_states(best.position["inducing"], 0.0)}
    shell = shell.replace(binding=shell.binding._replace(mean=shift, inducing=inducing))
    own = {
        "lengthscale": with_lag_states(lengthscale, 1.0),
        "signal_sd": with_lag_states(amplitude, NO_SIGNAL),
        "process_noise": with_lag_states(noise, NO_NOISE),
        "observation_noise": np.full(outputs, NO_NOISE),
    }
    return Posterior.from_point(
        shell,
        in_own_units(shell, own) | {"v": with_lag_states(best.extra[0], 0.0)},
        states[None],
        {"v": with_lag_states(best.extra[1], 0.0)},
        converged=best.converged,
        iterations=len(best.trace) - 1,
        objective_trace=best.trace,
    )


BASELINES = dict(zip(BASELINE_NAMES, map(Backend, (constant, linear, gp_narx)), strict=True))
