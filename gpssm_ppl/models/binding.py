"""The constants of a model that data may settle, and their data-free values."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from gpssm_ppl.models.batch import Batch, Scaling, Units
from gpssm_ppl.models.state_space import Gaussian

DATA_FREE_DECAY = 0.5  # the linear mean's state matrix is this times I until data say otherwise


class Affine(NamedTuple):
    matrix: Any
    offset: Any


class Binding(NamedTuple):
    """Everything but `scaling` is in standardised units."""

    scaling: Scaling
    initial: Gaussian  # m0 and a diagonal P0
    mean: Affine  # the transition's linear mean on [x, u], or the centre of its prior
    readout: Affine  # the emission's linear mean, unless that is learned
    inducing: dict[str, Any]  # Z of each GP, by the name of its inducing values' site
    offsets: Any = None  # (sequence, output): zeros, which give the offsets' site its shape
    signal_limits: Any = None  # where a likelihood other than the Gaussian is defined
    amplitude: Any = np.array([0.5, 1.5])  # signal_sd's prior median, and its logarithm's sd


class Start(NamedTuple):
    """Where backends begin on one data set."""

    fingerprint: str
    states: np.ndarray  # (time, state), standardised
    sites: dict[str, np.ndarray]  # hyperparameters in the data's units, and each v


def fingerprint(batch: Batch) -> str:
    rows = batch.rows(batch.real)
    parts = rows.y, rows.observed, rows.drive, rows.first, rows.real
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def unit_scaling(outputs: int, inputs: int, state_dim: int) -> Scaling:
    return Scaling(*(Units(np.zeros(n), np.ones(n)) for n in (outputs, inputs, state_dim)))


def fixed_mean(mean: object, state_dim: int, width: int) -> Affine:
    """The linear part of a mean function, before any is estimated."""
    decay = {"linear": DATA_FREE_DECAY, "identity": 1.0}.get(str(mean), 0.0)
    return Affine(decay * np.eye(state_dim, width), np.zeros(state_dim))


def data_free_inducing(outputs: int, count: int, width: int) -> np.ndarray:
    """Points spread evenly over the bulk of a standard normal and a little beyond."""
    if width == 1:
        points = np.linspace(-3.0, 3.0, count)[:, None]
    else:
        from scipy.stats import qmc  # slow to import, and seldom needed

        points = 1.3 * ndtri(qmc.Halton(width, scramble=True, seed=0).random(count))
    return np.tile(points, (outputs, 1, 1))
