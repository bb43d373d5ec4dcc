"""The command line and the output folder that every study shares."""

import argparse
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import gpssm_ppl as gp


def arguments(
    description: str | None,
    parts: Sequence[str] = (),
    *,
    needs_data: bool = False,
    methods: Sequence[str] = (),
    quick_methods: Sequence[str] = (),
    folders: Mapping[str, str] = {},
) -> argparse.Namespace:
    """Parse the command line. A study with `parts` runs those named, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, and simulated data only")
    parser.add_argument("--data-dir", type=Path, help="the folder of benchmark records")
    parser.add_argument("--out", type=Path, default=Path("out/studies"))
    parser.add_argument("--workers", type=int, default=2)
    for flag, meaning in folders.items():
        parser.add_argument(flag, type=Path, help=meaning)
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    if methods:
        parser.add_argument("--methods", nargs="+", choices=methods)
        parser.add_argument("--seeds", type=int, help="how many; five by default")
    given = parser.parse_args()
    if methods:
        usual = (quick_methods or methods[:1]) if given.quick else methods
        given.methods = given.methods or list(usual)
        given.seeds = given.seeds or (1 if given.quick else 5)
    if needs_data and not given.quick and given.data_dir is None:
        parser.error("this study needs --data-dir")
    given.out.mkdir(parents=True, exist_ok=True)
    gp.enable_compilation_cache()
    warnings.simplefilter("ignore", gp.CalibrationWarning)
    warnings.simplefilter("ignore", gp.ConvergenceWarning)  # the tables say which fits converged
    return given


def run(function: Any, cells: Any, given: argparse.Namespace) -> pd.DataFrame:
    """`function(**cell)` for every cell, resumable. Any failure stops the study afterwards."""
    table = gp.run_cells(function, cells, cache=given.out / "cells", workers=given.workers)
    if len(failed := table[table["error"].fillna("") != ""]):
        raise SystemExit(f"Some cells failed:\n{failed.to_string()}")
    return table


def over_seeds(table: pd.DataFrame, rows: Any, ranged: str | None = None) -> pd.DataFrame:
    """Medians over seeds, the share of fits that converged, and the range of one score."""
    groups = table.drop(columns="seed").astype({"converged": float}).groupby(rows, sort=False)
    summary = groups.median(numeric_only=True).assign(converged=groups["converged"].mean())
    if ranged:
        summary = summary.join(groups[ranged].agg(["min", "max"]).add_prefix(f"{ranged}_"))
    return summary


def publish(table: pd.DataFrame, name: str, given: argparse.Namespace) -> None:
    """Print a table and write it as `name`.csv."""
    print(f"\n{name}\n{table.to_string(float_format='{:.4g}'.format)}", flush=True)
    table.to_csv(given.out / f"{name}.csv")
