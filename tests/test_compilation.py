"""Fresh data of a similar size reuse compiled code, and leave nothing behind on the device."""

import gc
from contextlib import contextmanager

import jax
import numpy as np
import pytest
from small_problem import problem, short_fit

import gpssm_ppl as gp

pytestmark = pytest.mark.filterwarnings("ignore::gpssm_ppl.CalibrationWarning")


@contextmanager
def compilations():
    """The functions that are lowered inside, whether or not a cache on disk then serves them."""
    names = []

    def listen(event, _, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def fit_and_forecast(backend, seed, lengths=(20, 11), horizon=3):
    model, data = problem(noise_prior=0.5 + seed / 100, seed=seed, lengths=lengths)
    fit = short_fit(model, data, backend, seed=seed)
    fit.forecast(horizon, data[0], np.zeros(horizon), seed=seed)


def test_compilations_are_seen():
    with compilations() as names:
        jax.jit(lambda x: x + 1)(1)
    assert len(names) == 1


@pytest.mark.parametrize("backend", [*gp.backends(), "constant", "linear", "gp-narx"])
@pytest.mark.slow
def test_a_second_fit_and_forecast_compile_nothing(backend):
    fit_and_forecast(backend, 0)
    with compilations() as names:
        # NUTS runs on the unpadded model, so only the total length must stay.
        fit_and_forecast(backend, 1, (12, 19) if backend == "nuts" else (26,), horizon=7)
    assert names == []


@pytest.mark.slow
def test_twenty_fits_leave_no_arrays_behind():
    counts = []
    for seed in range(20):
        fit_and_forecast(("variational", "pgas", "gpil", "frigola")[seed % 4], seed)
        if seed in (3, 19):
            gc.collect()
            counts.append(len(jax.live_arrays()))
    assert counts[1] <= counts[0]
