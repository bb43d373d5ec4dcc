"""A comparison as one self-contained HTML page, saved with its tables and fits."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpssm_ppl import __version__
from gpssm_ppl.calibration.comparison import SCORES, Comparison
from gpssm_ppl.calibration.levels import NOISES
from gpssm_ppl.data.files import FilePath, write_table
from gpssm_ppl.reporting import plots, style
from gpssm_ppl.reporting.findings import findings, why_no_distances
from gpssm_ppl.reporting.folder import PAGE, TABLES, comparison_files, fit_files, staged
from gpssm_ppl.reporting.posterior_plots import most_nonlinear

SHOWN = 2  # outputs that get fans, and states that get a slice of f
HEADINGS = {
    "rmse": "RMSE",
    "nll": "NLL",
    "crps": "CRPS",
    "joint_nll": "joint NLL",
    "coverage_90": "90% coverage",
    "coverage_90_recalibrated": "recalibrated",
    "width_90": "90% width",
}

Drawing = Callable[..., Axes]


class Picture(NamedTuple):
    description: str
    svg: str  # in base 64


def save_report(comparison: Comparison, folder: FilePath, overwrite: bool = False) -> Path:
    labels = list(comparison.outcomes)
    with staged(folder, comparison_files(labels), overwrite) as stage:
        (stage / PAGE).write_text(render(comparison), encoding="utf-8")
        for file, attribute in TABLES.items():
            if (table := getattr(comparison, attribute)) is not None:
                write_table(table.reset_index(), stage / file)
        for label, fit in comparison.fits.items():
            fit.save(stage / fit_files(labels)[label])
    return Path(folder).expanduser() / PAGE


def render(comparison: Comparison) -> str:
    pages = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined
    )
    fits, outputs = comparison.backend_fits, comparison.holdout.output_names
    main_columns = [*SCORES, "joint_nll", "stacking_weight", "seconds"]
    summaries = {label: fit.summary() for label, fit in fits.items()}
    return pages.get_template("report.html").render(
        comparison=comparison,
        version=__version__,
        shown=SHOWN,
        findings=findings(comparison),
        why_no_distances=why_no_distances(comparison),
        scores=table_as_text(comparison.table, main_columns).assign(
            status=comparison.brief().status
        ),
        by_output=table_as_text(comparison.by_output, [*SCORES]) if len(outputs) > 1 else None,
        levels=table_as_text(comparison.levels),
        distances=table_as_text(comparison.distances),
        noises=pd.DataFrame({label: _with_interval(table) for label, table in summaries.items()}),
        diagnostics={
            label: {name: _number(value, ".4g") for name, value in fit.diagnostics.items()}
            for label, fit in comparison.fits.items()
        },
        pictures=_forecast_pictures(comparison) | _posterior_pictures(comparison),
    )


def _forecast_pictures(comparison: Comparison) -> dict[str, list[Picture]]:
    if not comparison.scores:
        return {}
    fans = []
    for output in comparison.holdout.output_names[:SHOWN]:
        fan = partial(plots.plot_rolling_forecasts, comparison, output=output)
        drawings = {label: partial(fan, label) for label in comparison.scores}
        fans += _alike(f"Forecasts of {output}", drawings)
    by_horizon = partial(plots.plot_by_horizon, comparison)
    calibration: dict[str, Drawing] = {
        "Coverage by level": partial(plots.plot_calibration, comparison),
        "PIT histogram": partial(plots.plot_pit, comparison),
        "Coverage by horizon": partial(by_horizon, "coverage_90"),
        "Recalibrated coverage by horizon": partial(by_horizon, "coverage_90_recalibrated"),
        "RMSE by horizon": partial(by_horizon, "rmse"),
        "NLL by horizon": partial(by_horizon, "nll"),
    }
    return {"fans": fans, "calibration": titled_pictures(calibration)}


def _posterior_pictures(comparison: Comparison) -> dict[str, list[Picture]]:
    if not (fits := comparison.backend_fits):
        return {}
    truth = comparison.truth[0].system if comparison.truth else None
    transitions, size = [], comparison.model.state_dim
    for state in range(min(size, SHOWN)):
        along = most_nonlinear(next(iter(fits.values())), state)
        cut = partial(plots.plot_transition, state=state, along=along, truth=truth)
        drawings = {label: partial(cut, fit) for label, fit in fits.items()}
        transitions += _alike(f"Transition of x{state}", drawings)
    noises = {
        site.replace("_", " ").capitalize(): partial(plots.plot_noise, fits, site, truth=truth)
        for site in NOISES
    }
    grids = {label: partial(plots.plot_dependencies, fit) for label, fit in fits.items()}
    levels = {"Coverage at each level": partial(plots.plot_levels, comparison)} if truth else {}
    return {
        "transitions": transitions,
        "noises": titled_pictures(noises, height=max(2.8, 0.12 * size * len(fits))),
        "dependencies": titled_pictures(grids, width=2.8, height=min(8, 0.6 + 0.55 * size)),
        "levels": titled_pictures(levels),
    }


def _draw(title: str, drawing: Drawing, width: float = 3.8, height: float = 2.8) -> Axes:
    ax = drawing(ax=Figure((width, height)).subplots())
    ax.set_title(style.plain(title), fontsize="medium", fontweight="bold", y=1)
    return ax


def _picture(description: str, ax: Any) -> Picture:
    file = BytesIO()
    # Unless they are listed, labels longer than their axis are cut off.
    texts = [ax.title, ax.xaxis.label, ax.yaxis.label, *filter(None, [ax.get_legend()])]
    ax.figure.savefig(file, format="svg", bbox_inches="tight", bbox_extra_artists=texts)
    return Picture(description, b64encode(file.getvalue()).decode())


def titled_pictures(drawings: Mapping[str, Drawing], **size: float) -> list[Picture]:
    return [_picture(title, _draw(title, drawing, **size)) for title, drawing in drawings.items()]


def _alike(subject: str, drawings: Mapping[str, Drawing]) -> list[Picture]:
    """One picture a method, all on the same scales. The page's text stands for their legends."""
    panels = {label: _draw(label, drawing, 4.0, 2.6) for label, drawing in drawings.items()}
    limits = np.array([ax.axis() for ax in panels.values()])
    for ax in panels.values():
        ax.axis((limits[:, 0].min(), limits[:, 1].max(), limits[:, 2].min(), limits[:, 3].max()))
        if legend := ax.get_legend():
            legend.remove()
    return [_picture(f"{subject} by {label}", ax) for label, ax in panels.items()]


def _number(value: Any, form: str = ".3g") -> str:
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else format(value, form)


def table_as_text(table: pd.DataFrame | None, columns: list[str] | None = None) -> Any:
    """Those columns as text, each value beside its standard error if it has one."""
    if table is None or table.empty:
        return None
    text = {}
    for name in columns or table.columns:
        share = name.startswith(("coverage", "stacking"))
        form = ".0%" if share else ".2f" if name.endswith("nll") else ""
        cells = table[name].map(partial(_number, form=form or ".3g"))
        if f"{name}_se" in table:
            errors = table[f"{name}_se"].map(partial(_number, form=form or ".2g"))
            cells += errors.where(errors == "", " ± " + errors)
        text[HEADINGS.get(name, name.replace("_", " "))] = cells
    return pd.DataFrame(text)


def _with_interval(summary: pd.DataFrame) -> pd.Series:
    text = summary.map(_number)
    return (
        text["sd"] + " (" + text["5%"] + " to " + text["95%"] + ")" if "5%" in text else text["sd"]
    )
