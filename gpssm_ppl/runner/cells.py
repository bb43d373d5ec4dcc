"""Mapping a function over cells of settings, in parallel, keeping each result as it arrives."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, product
from operator import length_hint
from typing import Any

import pandas as pd

from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.limits import LIMITS, check_memory
from gpssm_ppl.numerics.progress import listening_as, report
from gpssm_ppl.runner.store import Store
from gpssm_ppl.runner.workers import Attempt, check_workers, run_calls

Settings = Mapping[str, Any]
CELL_BYTES = 1500  # for the settings, the call and the row of the smallest cell


def run_cells(
    function: Callable[..., Any],
    cells: Iterable[Settings] | Mapping[str, Iterable],
    *,
    cache: FilePath | None = None,
    workers: int | None = None,
    cluster: str | None = None,
) -> pd.DataFrame:
    """Call `function(**cell)` for each cell, and gather what it returns in one table.

    Args:
        function: Returns one row as a dict, or several as a DataFrame or a list of dicts.
        cells: A list of settings, or a dict of lists, which stands for all their combinations.
        cache: A folder that keeps finished cells, so that a later call skips them.
        workers: Local processes, by default one for each core. 1 runs in this process.
        cluster: The address of a Dask scheduler to use instead.

    Returns:
        The settings that are numbers or text, the results, and `error`, empty if all went well.
    """
    cells = grid(cells) if isinstance(cells, Mapping) else listed(cells)
    rows = []
    for cell, attempt in zip(
        cells, attempts(function, cells, cache, workers, cluster), strict=True
    ):
        results = attempt.result if isinstance(attempt.result, list) else [attempt.result]
        for result in results or [None]:
            columns = result if isinstance(result, dict | None) else {"result": result}
            rows.append(labels(cell) | {"error": attempt.error} | (columns or {}))
    table = pd.DataFrame(rows)
    return table.assign(error=table.pop("error"))


def grid(axes: Mapping[str, Iterable]) -> list[dict[str, Any]]:
    """Every combination of the values, the last changing fastest."""
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ValueError(f"{name} must be a list of values, not {values!r}.")
    lists = [listed(values) for values in axes.values()]
    check_cells(math.prod(map(len, lists)))
    return [dict(zip(axes, values, strict=True)) for values in product(*lists)]


def listed(values: Iterable, kind: str = "cells") -> list:
    """At most as many values as there may be cells, or fits. They may be endless."""
    check_cells(length_hint(values), kind)
    found = list(islice(values, LIMITS[kind] + 1))
    check_cells(len(found), kind)
    return found


def check_cells(count: int, kind: str = "cells") -> None:
    """Refuse too many cells, or fits, before any is made."""
    if count > LIMITS[kind]:
        raise ValueError(
            f"That makes {count:,} {kind} or more, and one run takes at most {LIMITS[kind]:,}."
        )
    check_memory(f"{count:,} {kind}", count * CELL_BYTES)


def labels(cell: Settings) -> dict[str, Any]:
    """The settings that fit in a table."""
    return {name: value for name, value in cell.items() if pd.api.types.is_scalar(value)}


def attempts(
    function: Callable[..., Any],
    cells: Sequence[Settings],
    cache: FilePath | None,
    workers: int | None,
    cluster: str | None,
) -> list[Attempt]:
    """Each cell's attempt, from the cache if it succeeded before."""
    check_workers(workers, cluster)
    if not cells or not all(isinstance(cell, Mapping) for cell in cells):
        raise ValueError("There must be at least one cell, and each must be a dict of settings.")
    store = None if cache is None else Store(cache, function, cells)
    found = store.load() if store else {}
    missing = [place for place in range(len(cells)) if place not in found]
    calls = [partial(function, **cells[place]) for place in missing]
    with closing(run_calls(calls, workers, cluster, watch=bool(store))) as finished:
        for _ in missing:
            report(status := f"{len(found)} of {len(cells)} cells done")
            with listening_as(status):
                position, attempt = next(finished)
            place = missing[position]
            found[place] = attempt._replace(used=None)
            if store:
                store.save(place, labels(cells[place]), attempt)
    return [found[place] for place in range(len(cells))]
