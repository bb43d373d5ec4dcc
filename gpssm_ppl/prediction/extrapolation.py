"""Inputs beyond those of training, where a point estimate of their slopes would mislead.

An input that hardly moved has a slope that is nearly all noise. While it stays in its range that
costs nothing, so each slope's doubt is added only when it leaves: the covariance of a regression on
the training inputs, under the linear mean's prior and the noise of one step.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpssm_ppl.data.series import Series
from gpssm_ppl.models.batch import ROUNDING, Batch
from gpssm_ppl.models.sites import MEAN_SD
from gpssm_ppl.models.state_space import StateSpace


class ExtrapolationWarning(UserWarning):
    """An input that was constant in training has moved, and the fit cannot know its effect."""


def moves(u: np.ndarray) -> np.ndarray:
    """Whether each of (time, input) columns varies by more than rounding."""
    return np.ptp(u, 0) > ROUNDING * np.abs(u).max(0)


def leave_range(training: Sequence[Series], u: np.ndarray) -> bool:
    """Whether any of `u` lies over a standard deviation outside the training inputs."""
    seen = np.concatenate([series.u for series in training])
    new = ~moves(seen) & moves(np.vstack([seen[:1], u]))
    for name, value in zip(np.array(training[0].input_names)[new], seen[0, new], strict=True):
        warnings.warn(
            f"The input {str(name)!r} was always {value:g} in training, and here it moves. The fit "
            "knows nothing of its effect: refit on data in which it varies.",
            ExtrapolationWarning,
            stacklevel=5,
        )
    beyond = np.maximum(u - seen.max(0), seen.min(0) - u) > seen.std(0)
    return bool((beyond & (moves(seen) | new)).any())


def with_doubtful_slopes(
    systems: StateSpace, training: Batch, linear_mean: bool, rng: np.random.Generator
) -> StateSpace:
    """A stack of systems, each with its own draw of the errors in its inputs' slopes."""
    process, seen = (np.einsum("sii->si", part.noise_cov) for part in systems[1:3])
    seen = seen + (0.1 if systems.likelihood else 0.0)  # such a likelihood's noise is not in there

    def errors(inputs: np.ndarray, variances: np.ndarray, prior_sd: float) -> np.ndarray:
        values, axes = np.linalg.eigh(inputs.T @ inputs)
        noise = rng.standard_normal((*variances.shape, len(axes)))
        noise[1::2] = -noise[:-1:2]
        return noise / np.sqrt(values.clip(0) / variances[..., None] + prior_sd**-2) @ axes.T

    if linear_mean:
        matrix: Any = np.array(systems.transition.matrix)
        noise = (process + seen.mean(-1, keepdims=True)) * (process > 0)
        matrix[..., systems.state_dim :] += errors(training.drive, noise + 1e-300, MEAN_SD)
        systems = systems._replace(transition=replace(systems.transition, matrix=matrix))
    if systems.feedthrough is not None:
        noise = seen + process.mean(-1, keepdims=True)
        systems = systems._replace(
            feedthrough=systems.feedthrough + errors(training.inputs, noise, 2)
        )
    return systems
