"""The sizes this library accepts, checked before any long work starts."""

import re
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path

import psutil

LIMITS = {
    "rows": 1_000_000,
    "state_dim": 20,
    "outputs": 50,
    "inputs": 50,
    "input_lags": 100,
    "num_inducing": 500,
    "horizon": 1_000_000,
    "draws": 100_000,
    "fits": 100_000,
    "cells": 1_000_000,
}


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int if it lies between `minimum` and the limit on `name`."""
    limit = LIMITS[name]
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, got {value!r}.")
    count = int(value)
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum:,}, got {count:,}.")
    if count > limit:
        raise ValueError(f"{name} must be at most {limit:,}, got {count:,}.")
    return count


def check_memory(what: str, num_bytes: float) -> None:
    """Refuse work, described by `what`, that needs more memory than this process may have."""
    if num_bytes > (total := memory_limit()):
        raise ValueError(
            f"{what} would need about {num_bytes / 1e9:,.1f} GB of memory, "
            f"but this machine allows {total / 1e9:,.1f} GB."
        )


def memory_limit() -> int:
    """The machine's bytes of memory, or fewer where a container or a batch job is capped."""
    return min([psutil.virtual_memory().total, *_caps(Path("/"))])


@cache
def _caps(root: Path) -> list[int]:
    """Those of this process's Linux control groups, of either version, and of the groups above."""
    caps, mount, groups = [], root / "sys/fs/cgroup", ""
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text()
    for version_1, group in re.findall(r"^\d+:(memory)?:/(.*)", groups, re.M):
        top, name = (mount / "memory", "limit_in_bytes") if version_1 else (mount, "max")
        for level in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # not mounted, or "max"
                caps.append(int((top / level / f"memory.{name}").read_text()))
    return caps


def check_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ValueError(f"seed must be a whole number from 0 up, got {seed!r}.")
    return int(seed)
