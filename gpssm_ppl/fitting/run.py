"""`fit`: check, bind, and run one backend."""

import time
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gpssm_ppl.data.limits import check_seed
from gpssm_ppl.data.series import Data, as_sequences
from gpssm_ppl.fitting.baselines import BASELINES
from gpssm_ppl.fitting.bind import bind, check_model
from gpssm_ppl.fitting.result import Fit
from gpssm_ppl.inference.posterior import Posterior, require_closed_form
from gpssm_ppl.inference.registry import BACKENDS, Backend
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.runtime import in_float64


class ConvergenceWarning(UserWarning):
    """A fit stopped before it met its own test of convergence."""


def method_named(name: str) -> Backend:
    """A backend or a baseline."""
    methods = BACKENDS | BASELINES
    if not isinstance(name, str) or name not in methods:
        raise ValueError(f"There is no backend {name!r}. Choose from: {', '.join(methods)}.")
    return methods[name]


def check_fit(
    model: GPSSM, data: Data, backend: str, seed: int = 0, options: Mapping[str, Any] | None = None
) -> None:
    """Raise at once whatever `fit` would refuse."""
    method = method_named(backend)
    method.check_options(backend, options or {})
    check_seed(seed)
    check_model(model, as_sequences(data))
    if method.closed_form:
        require_closed_form(model, f"The {backend} backend")


@in_float64
def fit(model: GPSSM, data: Data, backend: str, *, seed: int = 0, **options: Any) -> Fit:
    """Fit `model` to a Series, or a list of them, with the backend or baseline of that name.

    Further keywords are the backend's options. An unbound model is bound to the data first.
    """
    check_fit(model, data, backend, seed, options)
    began, sequences = time.perf_counter(), as_sequences(data)
    if backend not in BASELINES and not model.binding:
        model = bind(model, sequences)
    posterior = method_named(backend).run(model, sequences, jax.random.key(seed), **options)
    if not isinstance(posterior, Posterior):
        raise TypeError(f"The backend {backend!r} must return a Posterior, not {type(posterior)}.")
    for name, values in (posterior.sites | {"x": posterior.states}).items():
        if not np.isfinite(values).all():
            raise FloatingPointError(f"The {backend} fit failed: its {name!r} is not finite.")
    if not posterior.converged:
        why = posterior.diagnostics.get(
            "stopped", f"it stopped at {posterior.iterations} iterations"
        )
        warnings.warn(
            f"The {backend} fit did not converge: {why}.", ConvergenceWarning, stacklevel=3
        )
    return Fit(backend, posterior, tuple(sequences), time.perf_counter() - began)
