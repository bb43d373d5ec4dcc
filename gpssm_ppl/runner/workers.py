"""Running calls in this process, in local processes of one core each, or on a Dask cluster.

Local workers are fresh interpreters, since a process that forks after using JAX hangs.
"""

import json
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import cycle, islice
from numbers import Integral
from threading import Lock
from typing import Any, NamedTuple

import cloudpickle
import joblib
import pandas as pd
import psutil
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from gpssm_ppl import __version__
from gpssm_ppl.inference.registry import BACKENDS
from gpssm_ppl.numerics.runtime import enable_compilation_cache, in_float64
from gpssm_ppl.runner.keys import user_backends

Call = Callable[[], Any]
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
_TURN = Lock()  # a Dask worker may have several threads, but NumPyro has one stack of handlers


class Outcome(NamedTuple):
    """What a call returned, as JSON holds it, or why it failed."""

    result: Any = None
    error: str = ""
    traceback: str = ""
    seconds: float = 0.0


def check_workers(workers: int | None, cluster: str | None) -> None:
    if workers is not None and cluster is not None:
        raise ValueError("Give workers or cluster, not both: a cluster has its own workers.")
    if workers is not None and (not isinstance(workers, Integral) or workers < 1):
        raise ValueError(f"workers must be a whole number from 1 up, not {workers!r}.")
    if cluster is not None and not (isinstance(cluster, str) and cluster):
        raise ValueError(f"cluster must be the address of a Dask scheduler, not {cluster!r}.")


def run_calls(
    calls: Sequence[Call], workers: int | None, cluster: str | None
) -> Generator[tuple[int, Outcome], None, None]:
    """Each call's position and outcome, as it finishes."""
    count = min(workers or joblib.cpu_count(), len(calls))
    if cluster and calls:
        yield from _on_cluster(calls, cluster)
    elif count > 1 or (calls and (workers or 1) > 1):
        yield from _on_cores(calls, count)
    else:
        yield from enumerate(map(_attempt, calls))


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return value.reset_index(drop=value.index.names == [None]).to_dict("records")
    if isinstance(value, pd.Series):
        return value.to_dict()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A cell's result must hold numbers, text or arrays, not {type(value)}.")


def _failure(error: BaseException) -> Outcome:
    return Outcome(
        None, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
    )


@in_float64
def _attempt(call: Call) -> Outcome:
    began = time.perf_counter()
    try:
        # Through JSON, so that a fresh result is the same as a stored one.
        outcome = Outcome(json.loads(json.dumps(call(), default=_plain)))
    except Exception as error:
        outcome = _failure(error)
    return outcome._replace(seconds=time.perf_counter() - began)


def _packed(call: Call) -> bytes:
    return cloudpickle.dumps((call, user_backends()))


def _attempt_packed(packed: bytes, version: str) -> Outcome:
    def call() -> Any:
        if version != __version__:
            raise RuntimeError(f"A worker has gpssm_ppl {__version__}, and the study {version}.")
        # Unpacked here, JAX arrays keep their 64 bits and a missing module fails only this cell.
        unpacked, backends = cloudpickle.loads(packed)
        BACKENDS.update(backends)
        return unpacked()

    with _TURN:
        enable_compilation_cache()
        return _attempt(call)


def _hold_to(core: int | None) -> None:
    """JAX sizes its thread pools by the cores that it may use, and has no setting for them."""
    if core is not None:
        psutil.Process().cpu_affinity([core])


def _on_cores(calls: Sequence[Call], count: int) -> Iterator[tuple[int, Outcome]]:
    """Each worker is a pool of its own, so that one that dies takes only its cell with it."""
    allowed = getattr(psutil.Process(), "cpu_affinity", lambda: [None])()  # macOS has none
    cores = list(islice(cycle(allowed), count))

    def start(core: int | None) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, initializer=_hold_to, initargs=(core,), env=ONE_THREAD)

    pools, waiting = [start(core) for core in cores], enumerate(calls)
    running: dict[Future, tuple[int, int]] = {}

    def feed(worker: int) -> None:
        for position, call in islice(waiting, 1):
            future = pools[worker].submit(_attempt_packed, _packed(call), __version__)
            running[future] = worker, position

    try:
        for worker in range(count):
            feed(worker)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, position = running.pop(future)
                error = future.exception()
                if isinstance(error, BrokenProcessPool):
                    pools[worker].shutdown()
                    pools[worker] = start(cores[worker])
                yield position, _failure(error) if error else future.result()
                feed(worker)
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=bool(running))


def _on_cluster(calls: Sequence[Call], address: str) -> Iterator[tuple[int, Outcome]]:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise ImportError("A cluster needs Dask: pip install 'dask[distributed]'.") from None

    with Client(address, set_as_default=False) as client:
        positions = {
            client.submit(_attempt_packed, _packed(call), __version__, pure=False): position
            for position, call in enumerate(calls)
        }
        for future in as_completed(positions, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:  # its workers died
                outcome = _failure(error)
            yield positions[future], outcome
