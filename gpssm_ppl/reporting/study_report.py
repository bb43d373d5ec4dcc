"""A study, or a simulation-based calibration, as one self-contained HTML page with its tables."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from gpssm_ppl.calibration.levels import NOISES
from gpssm_ppl.calibration.sbc import SBC
from gpssm_ppl.data.files import FilePath, write_table
from gpssm_ppl.reporting import style
from gpssm_ppl.reporting.folder import PAGE, staged
from gpssm_ppl.reporting.pages import picture, render_page, table_as_text, titled_pictures
from gpssm_ppl.reporting.ranks import plot_ranks
from gpssm_ppl.runner.study import Study


def save_study(study: Study, folder: FilePath, overwrite: bool) -> Path:
    pictures, tables, cells = {}, {}, study.cells
    for level, rows in study.table.groupby("level", sort=False):
        tables[level] = table_as_text(study.summary(level))
        scored = rows[rows["error"] == ""]
        height = 1.2 + 0.1 * len(tables[level]) + 0.2 * len(_settings(scored).unique())
        drawings = {
            title: partial(_plot_seeds, scored, score) for title, score in _shown(level).items()
        }
        pictures[level] = titled_pictures(drawings, height=height) if len(scored) else []
    counts = {"cells": len(cells), "not_converged": study.summary()["not_converged"].sum()}
    page = _render("study.html", cells["error"], pictures=pictures, tables=tables, **counts)
    return _save(folder, overwrite, page, {"study.csv": study.table})


def save_sbc(result: SBC, folder: FilePath, overwrite: bool) -> Path:
    ranks = [] if result.ranks.empty else [picture("Rank ECDFs", plot_ranks(result, Figure))]
    page = _render(
        "sbc.html",
        result.fits["error"],
        result=result,
        pictures={"ranks": ranks},
        summary=table_as_text(result.summary),
        tests=table_as_text(result.table),
    )
    tables = {"sbc.csv": result.table, "ranks.csv": result.fits.join(result.ranks)}
    return _save(folder, overwrite, page, {name: t.reset_index() for name, t in tables.items()})


def _render(template: str, errors: pd.Series, **values: Any) -> str:
    return render_page(template, failures=errors[errors != ""].value_counts(), **values)


def _save(folder: FilePath, overwrite: bool, page: str, tables: dict[str, pd.DataFrame]) -> Path:
    with staged(folder, [*tables, PAGE], overwrite) as stage:
        (stage / PAGE).write_text(page, encoding="utf-8")
        for file, table in tables.items():
            write_table(table, stage / file)
    return Path(folder).expanduser() / PAGE


def _shown(level: str) -> dict[str, str]:
    if level in NOISES:
        return {"Estimate, and the truth in black": "estimate"}
    return {"RMSE": "rmse", "90% coverage": "coverage_90"}


def _settings(rows: pd.DataFrame) -> pd.Series:
    """Each row's data and model as text, without what all the rows share."""
    axes = rows.loc[:, :"model"]  # type: ignore[misc]
    named = [
        axes[name].map(("{}" if name in ("data", "model") else f"{name}={{}}").format, "ignore")
        for name in [name for name in axes if axes[name].nunique(dropna=False) > 1] or ["data"]
    ]
    parts = zip(*named, strict=True)
    return pd.Series([", ".join(filter(pd.notna, row)) for row in parts], rows.index)


def _plot_seeds(rows: pd.DataFrame, score: str, ax: Axes) -> Axes:
    """One marker a seed, on a line for each setting of the data and model."""
    places, settings = pd.factorize(_settings(rows))
    labels = list(rows["backend"].unique())
    looks = style.line_styles({label: label for label in labels})
    style.axes(ax)
    for label, shift in zip(labels, np.linspace(-0.5, 0.5, len(labels) + 2)[1:], strict=False):
        own = (rows["backend"] == label).to_numpy()
        looks[label]["linestyle"] = ""
        ax.plot(rows[score][own], places[own] + shift, **looks[label])
    if score == "estimate":
        ax.vlines(rows["truth"], places - 0.4, places + 0.4, style.TRUTH, linewidth=1)
    if score == "coverage_90":
        ax.axvline(0.9, color=style.TRUTH, linewidth=1)
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("true values in the interval" if score == "coverage_90" else "the data's units")
    ax.set_yticks(range(len(settings)), map(style.plain, settings))
    ax.set_ylim(len(settings) - 0.5, -0.5)
    style.legend(ax)
    return ax
