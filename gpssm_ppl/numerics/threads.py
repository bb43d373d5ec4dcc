"""Independent pieces of work on all cores. Compiled code runs without Python's lock."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from threading import Event, Lock
from typing import TypeVar

import jax
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from gpssm_ppl.numerics.progress import current_listener, listening

Item = TypeVar("Item")
Result = TypeVar("Result")

_BLAS_LOCK = Lock()  # the limit is the whole process's, so it must be restored in order


@cache
def cores() -> int:
    """Those that XLA may use, which in a study's worker is one. An accelerator counts as one."""
    if jax.default_backend() != "cpu":
        return 1
    return int(os.environ.get("PJRT_NPROC") or cpu_count())


@contextmanager
def blas_on_one_thread() -> Iterator[None]:
    """For many small products, where BLAS's threads would only spin against ours and XLA's."""
    with _BLAS_LOCK, threadpool_limits(1, "blas"):
        yield


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], most: int
) -> list[Result]:
    """Each item's result, from at most `most` threads with the caller's listener and settings."""
    items = list(items)
    if min(most, len(items)) <= 1:
        return [function(item) for item in items]
    outer, device, cancelled = current_listener(), jax.default_device.value, Event()

    def listener(message: str) -> None:
        if cancelled.is_set():
            raise KeyboardInterrupt
        outer(message)

    def run(item: Item) -> Result:
        with jax.enable_x64(True), jax.default_device(device), listening(listener):
            return function(item)

    with ThreadPoolExecutor(most) as pool:
        jobs = [pool.submit(copy_context().run, run, item) for item in items]
        try:
            return [job.result() for job in jobs]
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
