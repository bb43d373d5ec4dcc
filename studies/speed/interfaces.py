"""Each call that users make, from Python, the first time and the second."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import gpssm_ppl as gp
from gpssm_ppl.numerics.progress import listening
from studies.speed.clock import driven_chain, leads, timed


def _twice(call: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    """A long call is not repeated, as compilation is a small part of it."""
    cold, result = timed(call)
    return {"cold": cold, "warm": timed(call)[0] if cold < 30 else np.nan}, result


def growth(x: Any, u: Any) -> Any:
    return numpyro.sample("rate", dist.Beta(2.0, 2.0)) * x + 0.7 * jnp.tanh(u)


def python_calls(
    rows: int, sequences: int, settings: dict[str, Any], backends: list[str]
) -> dict[str, Any]:
    """The default fit, other backends from one start, and then the other calls on the first."""
    model, times = gp.GPSSM(**settings), {}
    data = [driven_chain(rows // sequences + 30, model.state_dim, s) for s in range(sequences)]
    if model.likelihood == "poisson":
        rng = np.random.default_rng(0)
        data = [gp.Series(rng.poisson(np.exp(1 + s.y)), s.u) for s in data]
    train, later = [series[:-30] for series in data], [series[-30:] for series in data]
    times["bind"], model = _twice(partial(gp.bind, model, train))
    times["fit"], fit = _twice(partial(gp.fit, model, train))
    for name in backends:
        times[f"fit {name}"] = _twice(partial(gp.fit, model, train, name, starts=1))[0]
    with TemporaryDirectory() as folder:
        path = Path(folder) / "fit.nc"
        calls = {
            f"forecast {method}": partial(fit.forecast, 30, train[0], later[0].u, method=method)
            for method in ("sample", "moments")
        }
        calls["update"] = partial(fit.update, later)
        calls["states"] = partial(fit.states, train[0][-250:])
        calls["save"] = partial(fit.save, path, overwrite=True)
        calls["load"] = partial(gp.load, path, mean=settings.get("mean"))
        times |= {name: _twice(call)[0] for name, call in calls.items()}
    return {(name, run): both[run] for name, both in times.items() for run in both}


def long_fit(rows: int, states: int) -> dict[str, float]:
    fit = gp.fit(gp.GPSSM(states), driven_chain(rows, states, 0))
    return {"seconds": fit.seconds, "converged": fit.converged}


def whole_jobs(rows: int, replicates: int, backends: list[str]) -> dict[str, Any]:
    data, times = driven_chain(2 * rows, 1, 0), {}
    with TemporaryDirectory() as folder:
        path = Path(folder) / "long.csv"
        pd.DataFrame(np.random.default_rng(0).random((1000 * rows, 2))).to_csv(path, index=False)
        times[f"read_csv, {1000 * rows:,} rows"] = _twice(lambda: gp.read_csv(path, 0, 1))[0]
        compare = partial(gp.compare, gp.GPSSM(), data[:rows], data[rows:], backends)
        times[f"compare, {rows} rows"], result = _twice(compare)
        times["save_report"] = _twice(partial(result.save_report, folder, overwrite=True))[0]
    sbc = partial(gp.sbc, gp.GPSSM(1, 8), backends[0], replicates=replicates, workers=1)
    times[f"sbc, {replicates} replicates"] = _twice(sbc)[0]
    return {(name, run): both[run] for name, both in times.items() for run in both}


def one_iteration(backend: str, rows: int, states: int) -> dict[str, float]:
    """The median time between a fit's first dozen reports of progress."""
    data = driven_chain(rows, states, 0)
    fit = partial(gp.fit, gp.bind(gp.GPSSM(states), data, start=leads(data, states)), data, backend)
    stamps: list[float] = []
    with suppress(StopIteration), listening(lambda _: _stamp(stamps)):
        fit(tolerance=1e-30)
    return {"milliseconds": 1e3 * np.median(np.diff(stamps))}


def _stamp(stamps: list[float]) -> None:
    stamps.append(time.perf_counter())
    if len(stamps) > 12:
        raise StopIteration
