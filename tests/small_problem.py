"""One small problem for the tests that run whole fits, so that they share compiled code."""

import warnings
from functools import cache

import numpy as np
import numpyro.distributions as dist
import pandas as pd

import gpssm_ppl as gp

SHORT_RUNS = {
    "pgas": {"warmup": 30, "max_draws": 40},
    "nuts": {"chains": 1, "warmup": 200, "draws": 200},
}
OBSERVATION_SD = 0.4


def known_physics(x, u):
    return 0.5 * x + u


def records(outputs=1, lengths=(20, 11), seed=0):
    """Dated sequences with an input and gaps, and their states end to end."""
    rng, sequences, states = np.random.default_rng(seed), [], []
    for length in lengths:
        u, x = rng.normal(size=length), np.zeros(length)
        for t in range(1, length):
            x[t] = known_physics(x[t - 1], u[t - 1]) + np.sin(x[t - 1]) / 2 + rng.normal(0, 0.5)
        y = np.array([50, -7]) + np.outer(x, [1, -2]) + rng.normal(0, OBSERVATION_SD, (length, 2))
        y[4], y[7, 0], y[9, 1] = np.nan, np.nan, np.nan
        days = pd.date_range("2024-02-01", periods=length)
        names = {"output_names": ["level", "flow"][:outputs], "input_names": "valve"}
        sequences.append(gp.Series(y[:, :outputs], u, index=days, **names))
        states.append(x)
    return sequences, np.concatenate(states)[:, None]


def problem(emission="identity", noise_prior=0.5, settings=None, **data_options):
    """A bound model with one chosen prior and one fixed value, and its data."""
    data, states = records(2 if emission == "linear" else 1, **data_options)
    priors = {
        "process_noise": dist.LogNormal(np.log(noise_prior), 0.2),
        "observation_noise": OBSERVATION_SD,
    }
    model = gp.GPSSM(1, 6, emission=emission, priors=priors, **settings or {})
    return gp.bind(model, data, start=states + 50 * (emission != "linear")), data


def short_fit(model, data, backend, **options):
    with warnings.catch_warnings(action="ignore", category=gp.ConvergenceWarning):
        return gp.fit(model, data, backend, **SHORT_RUNS.get(backend, {}) | options)


@cache
def plain_fit(backend):
    return short_fit(*problem(), backend)


def known_fit(data, priors=None, mean="linear", **fields):
    """A fit made by hand, with no inference: x' = x / 2 + u and y = x, with tiny noises."""
    model = gp.GPSSM(1, 6, mean=mean, priors=priors).data_free(1, 1)
    line = model.binding.mean._replace(matrix=np.array([[0.5, 1.0]]) * (mean == "linear"))
    model = model.replace(binding=model.binding._replace(mean=line))
    sites = dict.fromkeys(("process_noise", "observation_noise"), np.array([1e-3]))
    sites |= {"signal_sd": [1e-4], "lengthscale": np.ones((1, 2)), "v": np.zeros((1, 6))}
    paths = np.zeros((2, sum(map(len, data)), 1))
    posterior = gp.Posterior.from_point(model, sites, paths, {"v": np.eye(6)[None]}, **fields)
    return gp.Fit("by hand", posterior, tuple(data), 0.0)
