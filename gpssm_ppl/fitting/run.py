"""`fit`: check, bind, and run one backend from each start."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from gpssm_ppl.data.limits import check_seed
from gpssm_ppl.data.series import Data, Series, as_sequences
from gpssm_ppl.fitting.autoregression import autoregression, suits
from gpssm_ppl.fitting.baselines import BASELINES
from gpssm_ppl.fitting.bind import as_model, bind, check_model, with_start
from gpssm_ppl.fitting.result import Fit
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.inference.registry import BACKENDS, DEFAULT, Backend
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.progress import within
from gpssm_ppl.numerics.runtime import in_float64
from gpssm_ppl.numerics.threads import in_threads
from gpssm_ppl.starts.trials import starting_at_its_end
from gpssm_ppl.starts.weights import summing_to_one, weighed

POOLED_ROWS = 30_000  # rows times starts, beyond which a fit runs from fewer of them
LEAD_ROWS = 2048  # up to which a pool's lead, which gives f and the sites, works as if alone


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
    """Raise at once whatever `fit` would refuse. `options` may hold `starts`."""
    options = dict(options or {})
    starts = options.pop("starts", None)
    if starts is not None and (type(starts) is not int or starts < 1):
        raise ValueError(f"starts must be a whole number from 1 up, not {starts!r}.")
    method_named(backend).check_options(backend, options)
    check_seed(seed)
    check_model(as_model(model), as_sequences(data))


@in_float64
def fit(
    model: GPSSM,
    data: Data,
    backend: str = DEFAULT,
    *,
    starts: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Fit:
    """Fit `model` to a Series, or a list of them, with the backend or baseline of that name.

    It runs from at most `starts` of the model's starts, and pools the results. By default that is
    all of them, fewer on a long series, or the lead alone for samplers and backends of your own.
    Further keywords are the backend's options. An unbound model is bound to the data first.
    """
    check_fit(model, data, backend, seed, options | {"starts": starts})
    began, model, sequences = time.perf_counter(), as_model(model), as_sequences(data)
    models = [model]
    if backend not in BASELINES:
        if not model.has_gp:
            raise ValueError("This model is a pool's autoregression. Use its fit's update instead.")
        model = with_start(model, sequences) if model.binding else bind(model, sequences)
        rivals = [rival.replace(priors=model.priors) for rival in model.rivals]
        affordable = POOLED_ROWS // sum(map(len, sequences)) * method_named(backend).pools
        models = [model, *rivals][: starts or max(affordable, 1)]
        if backend == DEFAULT and rivals and not starts and suits(model, sequences):
            models.append(model.replace(num_inducing=0))
    fitted = fit_from(models, sequences, backend, seed, options)
    return replace(fitted, seconds=time.perf_counter() - began)


def fit_from(
    models: Sequence[GPSSM],
    sequences: list[Series],
    backend: str,
    seed: int,
    options: dict,
    weights: np.ndarray | None = None,
) -> Fit:
    """The pool of a backend's runs from these starts. One that fails is dropped, unless all do.

    With `weights`, the starts are where the members of an earlier fit ended.
    """
    method = method_named(backend)
    short_lead = len(models) > 1 and sum(map(len, sequences)) > LEAD_ROWS

    def attempt(place: int) -> Posterior | FloatingPointError:
        chosen = method.defaults(place > 0 or short_lead, weights is not None) | options
        key = jax.random.fold_in(jax.random.key(seed), place) if place else jax.random.key(seed)
        try:
            with within(f"start {place + 1} of {len(models)}, " * (len(models) > 1)):
                return _run(backend, models[place], sequences, key, chosen)
        except FloatingPointError as error:
            return error

    results = in_threads(attempt, range(len(models)), models[0].threads if method.pools else 1)
    errors = [result for result in results if isinstance(result, FloatingPointError)]
    posteriors = [result for result in results if isinstance(result, Posterior)]
    if errors and not any(posterior.model.has_gp for posterior in posteriors):
        raise errors[0]
    if weights is None:
        members, shares = weighed(posteriors, sequences)
    else:
        succeeded = [isinstance(result, Posterior) for result in results]
        members, shares = tuple(posteriors), summing_to_one(weights[succeeded])
    lead = members[0]
    if len(models) > 1:
        counts = {
            "starts": sum(model.has_gp for model in models),
            "starts_failed": len(errors),
            "starts_pooled": sum(member.model.has_gp for member in members),
        }
        lead = replace(lead, diagnostics=lead.diagnostics | counts)
    fitted = Fit(backend, lead, tuple(sequences), 0.0, members[1:], shares, options)
    if not fitted.converged:
        why = lead.diagnostics.get("stopped", f"it stopped at {lead.iterations} iterations")
        warnings.warn(
            f"The {backend} fit did not converge: {why}.", ConvergenceWarning, stacklevel=4
        )
    return fitted


def _run(backend: str, model: GPSSM, sequences: list[Series], key: Any, options: dict) -> Posterior:
    run = partial(method_named(backend).run, **options) if model.has_gp else autoregression
    posterior = run(model, sequences, key)
    if not isinstance(posterior, Posterior):
        raise TypeError(f"The backend {backend!r} must return a Posterior, not {type(posterior)}.")
    for name, values in (posterior.sites | {"x": posterior.states}).items():
        if not np.isfinite(values).all():
            raise FloatingPointError(f"The {backend} fit failed: its {name!r} is not finite.")
    if backend in BASELINES or not model.has_gp:
        return posterior
    batch = posterior.model.prepare(sequences)[1]
    return replace(posterior, model=starting_at_its_end(posterior, batch))
