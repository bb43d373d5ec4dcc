"""Mapping a function over cells of settings, in parallel, keeping each result as it arrives."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from gpssm_ppl.data.files import FilePath, atomic_path, check_writable
from gpssm_ppl.numerics.progress import listening_as, report
from gpssm_ppl.runner.keys import cell_key
from gpssm_ppl.runner.workers import Outcome, check_workers, run_calls

Settings = Mapping[str, Any]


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
    cells = grid(cells) if isinstance(cells, Mapping) else list(cells)
    rows = []
    for cell, outcome in zip(
        cells, outcomes(function, cells, cache, workers, cluster), strict=True
    ):
        results = outcome.result if isinstance(outcome.result, list) else [outcome.result]
        for result in results or [None]:
            columns = result if isinstance(result, dict | None) else {"result": result}
            rows.append(labels(cell) | {"error": outcome.error} | (columns or {}))
    table = pd.DataFrame(rows)
    return table.assign(error=table.pop("error"))


def grid(axes: Mapping[str, Iterable]) -> list[dict[str, Any]]:
    """Every combination of the values, the last changing fastest."""
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ValueError(f"{name} must be a list of values, not {values!r}.")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def labels(cell: Settings) -> dict[str, Any]:
    """The settings that fit in a table."""
    return {name: value for name, value in cell.items() if pd.api.types.is_scalar(value)}


def outcomes(
    function: Callable[..., Any],
    cells: Sequence[Settings],
    cache: FilePath | None,
    workers: int | None,
    cluster: str | None,
) -> list[Outcome]:
    """Each cell's outcome, from the cache if it succeeded before."""
    check_workers(workers, cluster)
    if not cells or not all(isinstance(cell, Mapping) for cell in cells):
        raise ValueError("There must be at least one cell, and each must be a dict of settings.")
    paths = _paths(function, cells, Path(cache).expanduser()) if cache is not None else []
    found = {place: outcome for place, path in enumerate(paths) if (outcome := _stored(path))}
    missing = [place for place in range(len(cells)) if place not in found]
    if paths and missing:
        check_writable(paths[missing[0]], overwrite=True)
    calls = [partial(function, **cells[place]) for place in missing]
    with closing(run_calls(calls, workers, cluster)) as finished:
        for _ in missing:
            report(status := f"{len(found)} of {len(cells)} cells done")
            with listening_as(status):
                position, outcome = next(finished)
            place = missing[position]
            found[place] = outcome
            if paths:
                record = {"settings": labels(cells[place]), "outcome": outcome._asdict()}
                with atomic_path(paths[place], overwrite=True) as temporary:
                    temporary.write_text(json.dumps(record, default=str))
    return [found[place] for place in range(len(cells))]


def _paths(function: Callable[..., Any], cells: Sequence[Settings], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    code = cell_key(function)
    return [folder / f"{cell_key(code, cell)}.json" for cell in cells]


def _stored(path: Path) -> Outcome | None:
    """None if the cell is absent, damaged or failed: all three are run again."""
    try:
        outcome = Outcome(**json.loads(path.read_text())["outcome"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return None if outcome.error else outcome
