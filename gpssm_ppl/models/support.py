"""Checks, before any long work, that the user's functions and data suit one another."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, Independent

from gpssm_ppl.data.series import Series
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.user_code import Traced
from gpssm_ppl.numerics.runtime import in_float64

ALIKE = 1e-5  # in standard deviations: outputs that differ by less are one
COUNTS = "whole numbers from zero up", lambda y: (y >= 0) & (y % 1 == 0)
SUPPORTS = {
    "poisson": COUNTS,
    "negative_binomial": COUNTS,
    "lognormal": ("numbers above zero", lambda y: y > 0),
}


def _row(code: Traced, signal: ArrayLike) -> Distribution:
    row = code({}, signal)
    while isinstance(row, Independent):
        row = row.base_dist
    return row


def _any_signal(code: Traced) -> np.ndarray:
    return np.linspace(0.4, 0.6, code.sizes[0])


@in_float64
def check_code(model: GPSSM) -> None:
    """Refuse a mean or a likelihood that returns what no backend could use."""
    if mean := model.code.get("mean"):
        result = jax.eval_shape(lambda: mean({}, *map(np.ones, mean.sizes)))
        if (shape := getattr(result, "shape", None)) != (model.state_dim,):
            raise ValueError(
                f"mean(x, u) must return an array of shape ({model.state_dim},), not {shape}."
            )
    if not (code := model.code.get("likelihood")):
        return
    signal = _any_signal(code)
    if not isinstance(row := jax.eval_shape(lambda: _row(code, signal)), Distribution):
        raise ValueError("likelihood(signal) must return a NumPyro distribution.")
    apart = "must make the outputs independent, each depending on its own entry of the signal"
    if row.event_shape or row.batch_shape not in ((), (1,), signal.shape):
        raise ValueError(
            f"likelihood(signal) {apart}, but its distribution has shape {row.shape()} and event "
            f"shape {row.event_shape}. Correlate outputs through emission='linear' instead."
        )

    def log_prob(at: Array) -> Array:
        row = _row(code, at).expand(at.shape)
        return row.log_prob(jax.lax.stop_gradient(row.sample(jax.random.key(0))))

    if len(signal) > 1:
        slopes = np.nan_to_num(jax.jit(jax.jacfwd(log_prob))(signal))
        if (slopes - np.diag(np.diag(slopes))).any():
            raise ValueError(f"likelihood(signal) {apart}. Mix states by the emission instead.")


def check_distinct_outputs(sequences: Sequence[Series]) -> None:
    """Refuse an output that those before it determine: its noise would have no lower limit."""
    y = np.concatenate([series.y for series in sequences])
    y, names = y[~np.isnan(y).any(1)], sequences[0].output_names
    if len(y) <= len(names) + 1:
        return
    centred = y - y.mean(0)
    left = np.abs(np.diag(np.linalg.qr(centred, "r")))
    if (copies := left < ALIKE * np.linalg.norm(centred, axis=0)).any():
        place = copies.argmax()
        earlier = ", ".join(map(repr, names[:place]))
        raise ValueError(
            f"Output {names[place]!r} is a linear function of {earlier}, noise and all, so it adds "
            "nothing. Leave it out."
        )


@in_float64
def check_support(model: GPSSM, sequences: Sequence[Series]) -> None:
    """Refuse, by its row, a value to which the model's likelihood gives no probability."""
    if code := model.code.get("likelihood"):
        row = _row(code, jnp.asarray(_any_signal(code)))
        name, takes, holds = type(row).__name__, f"values in {row.support}", row.support
    elif model.likelihood in SUPPORTS:
        name, (takes, holds) = model.likelihood, SUPPORTS[str(model.likelihood)]
    else:
        return
    for place, series in enumerate(sequences):
        if (outside := ~(np.isnan(series.y) | np.asarray(holds(series.y)))).any():
            at, column = np.argwhere(outside)[0]
            label = place if series.name is None else series.name
            where = f" of sequence {label!r}" * (len(sequences) > 1)
            raise ValueError(
                f"Row {at} (time {series.index[at]}){where} has {series.output_names[column]!r} = "
                f"{series.y[at, column]:g}, but the {name} likelihood takes only {takes}. Correct "
                "it, mark it as missing, or choose another with likelihood=."
            )
