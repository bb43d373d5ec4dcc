"""Each call that users make, from Python and from the shell, the first time and the second."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import gpssm_ppl as gp
from gpssm_ppl.numerics.progress import listening
from studies.speed.clock import driven_chain, timed

LONG = 50_000  # rows, above which a variational fit is cut short
GPSSM = str(Path(sys.executable).with_name("gpssm"))


def _twice(call: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    """A long call is not repeated, as compilation is a small part of it."""
    cold, result = timed(call)
    return {"cold": cold, "warm": timed(call)[0] if cold < 30 else np.nan}, result


def python_calls(
    rows: int, states: int, inducing: int, sequences: int, backends: list[str]
) -> dict[str, Any]:
    """Every backend's fit, and then the other calls on the first one's."""
    data = [driven_chain(rows // sequences, states, seed) for seed in range(sequences)]
    fresh, times, fits = driven_chain(min(rows, 500) + 30, states, sequences), {}, []
    times["bind"], model = _twice(lambda: gp.bind(gp.GPSSM(states, inducing), data))
    for name in backends:
        options = {"max_iterations": 20} if name == "variational" and rows > LONG else {}
        times[f"fit {name}"], fit = _twice(partial(gp.fit, model, data, name, **options))
        fits.append(fit)
    fit, history, inputs = fits[0], fresh[:-30], fresh.u[-30:]
    with TemporaryDirectory() as folder:
        path = Path(folder) / "fit.nc"
        calls = {
            f"forecast {method}": partial(fit.forecast, 30, history, inputs, method=method)
            for method in ("sample", "moments", "bound")
        }
        calls["states"] = partial(fit.states, history)
        calls["save"] = partial(fit.save, path, overwrite=True)
        calls["load"] = partial(gp.load, path)
        times |= {name: _twice(call)[0] for name, call in calls.items()}
    return {(name, run): both[run] for name, both in times.items() for run in both}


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
    leads = np.hstack([np.roll(data.y, -lead, 0) for lead in range(states)])
    fit = partial(gp.fit, gp.bind(gp.GPSSM(states), data, start=leads), data, backend)
    stamps: list[float] = []
    with suppress(StopIteration), listening(lambda _: _stamp(stamps)):
        fit(tolerance=1e-30)
    return {"milliseconds": 1e3 * np.median(np.diff(stamps))}


def _stamp(stamps: list[float]) -> None:
    stamps.append(time.perf_counter())
    if len(stamps) > 12:
        raise StopIteration


def _shell(command: list[str], folder: str, cache: str, cores: set[int] | None = None) -> float:
    settings = {"JAX_COMPILATION_CACHE_DIR": "", "XDG_CACHE_HOME": str(Path(folder) / cache)}
    hold = partial(os.sched_setaffinity, 0, cores) if cores else None
    options = {"cwd": folder, "env": os.environ | settings, "preexec_fn": hold}
    return timed(lambda: subprocess.run(command, check=True, capture_output=True, **options))[0]


def shell_calls(quick: bool) -> pd.DataFrame:
    """Whole processes. The second run finds the first one's compiled code on disk."""
    table = "four.csv --outputs y --inputs u --state-dim 4"
    lines = [
        "--help",
        "simulate kink --length 600 --out kink.csv --overwrite",
        "fit kink.csv --outputs y --backend variational --out kink.nc --overwrite",
        "forecast kink.nc",
        f"fit {table} --backend variational --out four.nc --overwrite",
        "compare kink",
    ]
    commands = {"import gpssm_ppl": [sys.executable, "-c", "import gpssm_ppl"]}
    commands |= {f"gpssm {line}": [GPSSM, *line.split()] for line in lines[: 2 if quick else None]}
    with TemporaryDirectory() as folder:
        data = driven_chain(300, 4, 0)
        pd.DataFrame({"u": data.u[:, 0], "y": data.y[:, 0]}).to_csv(Path(folder) / "four.csv")
        times = {
            name: [_shell(command, folder, f"cache{number}") for _ in range(2)]
            for number, (name, command) in enumerate(commands.items())
        }
    return pd.DataFrame(times, ["cold", "warm"]).T


def two_workers(replicates: int) -> dict[str, float]:
    """SBC on two workers, and on one that is held to one core, with start-up included."""
    command = [GPSSM, "sbc", "--backends", "frigola", "--replicates"]
    with TemporaryDirectory() as folder:
        _shell([*command, "2", "--workers", "2"], folder, "cache")  # compiles for both
        command += [str(replicates), "--workers"]
        one_core = {min(os.sched_getaffinity(0))}
        return {
            "ours": _shell([*command, "2"], folder, "cache"),
            "theirs": _shell([*command, "1"], folder, "cache", one_core),
        }
