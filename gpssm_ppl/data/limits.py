"""The sizes this library accepts, checked before any long work starts."""

from numbers import Integral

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
    """Refuse work, described by `what`, that needs more memory than the machine has."""
    total = psutil.virtual_memory().total
    if num_bytes > total:
        raise ValueError(
            f"{what} would need about {num_bytes / 1e9:,.1f} GB of memory, "
            f"but this machine has {total / 1e9:,.1f} GB."
        )


def check_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ValueError(f"seed must be a whole number from 0 up, got {seed!r}.")
    return int(seed)
