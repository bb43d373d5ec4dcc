"""Timing, and the data to be timed on."""

import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import jax
import numpy as np

import gpssm_ppl as gp


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def warm_seconds(call: Callable[[], Any], repeats: int = 9) -> float:
    """The median over calls after the one that compiles."""
    call()
    return float(np.median([timed(call)[0] for _ in range(repeats)]))


def _with_peak(function: Callable[..., dict], *arguments: Any) -> dict:
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("ignore")
    found = function(*arguments)
    print("Timed", function.__name__, *arguments, file=sys.stderr)
    return found | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


def in_new_process(function: Callable[..., dict], *arguments: Any) -> dict:
    """The function's figures and its peak memory, with nothing compiled beforehand."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def leads(data: gp.Series, states: int) -> np.ndarray:
    """A start that needs no search: each row's output and those after it."""
    return np.hstack([np.roll(data.y, -lead, 0) for lead in range(states)])


def driven_chain(length: int, states: int, seed: int) -> gp.Series:
    """A row of saturating tanks, driven at one end and seen at the other."""
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.standard_normal(length), 5)[:length]
    x, shocks = np.zeros((length, states)), rng.normal(0, 0.05, (length, states))
    for t in range(1, length):
        x[t] = 0.6 * x[t - 1] + 0.7 * np.tanh(np.r_[x[t - 1, 1:], u[t - 1]]) + shocks[t]
    return gp.Series(x[:, 0] + rng.normal(0, 0.05, length), u)
