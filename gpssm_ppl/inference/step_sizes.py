"""First guesses at how closely the states pin each parameter, which scale every backend's steps."""

from typing import Any

import numpy as np

from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM

KERNEL_STEP = 0.05  # the variance of a log lengthscale or amplitude
INDUCING_STEP = 0.1  # that of a standardised inducing input


def hyperparameter_steps(model: GPSSM, batch: Batch, sites: dict[str, Any]) -> dict[str, Any]:
    """A first guess at each unconstrained hyperparameter's variance, given the states."""
    counts = np.maximum(batch.observed.sum(0), 1)
    noise = np.asarray(sites["observation_noise"]) / model.binding.scaling.y.scale
    return dict.fromkeys(sites, KERNEL_STEP) | {
        "process_noise": 0.5 / batch.length,
        "observation_noise": 0.5 / counts,
        "observation_correlation": 1 / batch.length,
        "emission_matrix": (noise**2 / counts)[:, None],
        "emission_offset": noise**2 / counts,
    }
