"""A comparison as one self-contained HTML page, saved with its tables and fits."""

from functools import partial
from pathlib import Path

import pandas as pd

from gpssm_ppl.calibration.comparison import SCORES, Comparison
from gpssm_ppl.data.files import FilePath, write_table
from gpssm_ppl.models.sites import NOISES
from gpssm_ppl.reporting import plots
from gpssm_ppl.reporting.advice import best_backend
from gpssm_ppl.reporting.findings import findings, why_no_distances
from gpssm_ppl.reporting.folder import PAGE, TABLES, comparison_files, fit_files, staged
from gpssm_ppl.reporting.pages import (
    Drawing,
    Picture,
    as_text,
    pictures_to_one_scale,
    render_page,
    table_as_text,
    titled_pictures,
)
from gpssm_ppl.reporting.posterior_plots import most_nonlinear

SHOWN = 2  # outputs that get fans, and states that get a slice of f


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
    fits, outputs = comparison.backend_fits, comparison.holdout.output_names
    main_columns = [*SCORES, "joint_nll", "stacking_weight", "seconds"]
    summaries = {label: fit.summary() for label, fit in fits.items()}
    return render_page(
        "report.html",
        comparison=comparison,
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
            label: {name: as_text(value, ".4g") for name, value in fit.diagnostics.items()}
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
        fans += pictures_to_one_scale(f"Forecasts of {output}", drawings)
    by_horizon = partial(plots.plot_by_horizon, comparison)
    calibration: dict[str, Drawing] = {
        "Coverage by level": partial(plots.plot_calibration, comparison),
        "PIT histogram": partial(plots.plot_pit, comparison),
        "Coverage by horizon": partial(by_horizon, "coverage_90"),
        "Recalibrated coverage by horizon": partial(by_horizon, "coverage_90_recalibrated"),
        "RMSE by horizon": partial(by_horizon, "rmse"),
        "NLL by horizon": partial(by_horizon, "nll"),
    }
    best = best_backend(comparison) or comparison.table.nll.idxmin()
    extreme = partial(plots.plot_extreme_forecast, comparison, best)
    period: dict[str, Drawing] = {
        "RMSE over time": partial(plots.plot_over_time, comparison, "rmse"),
        "Coverage over time": partial(plots.plot_over_time, comparison),
        f"Best forecast of {best}": partial(extreme, worst=False),
        f"Worst forecast of {best}": extreme,
    }
    titled = {"period": titled_pictures(period), "calibration": titled_pictures(calibration)}
    return {"fans": fans} | titled


def _posterior_pictures(comparison: Comparison) -> dict[str, list[Picture]]:
    if not (fits := comparison.backend_fits):
        return {}
    truth = comparison.truth[0].system if comparison.truth else None
    transitions, size = [], comparison.model.state_dim
    for state in range(min(size, SHOWN)):
        along = most_nonlinear(next(iter(fits.values())), state)
        cut = partial(plots.plot_transition, state=state, along=along, truth=truth)
        drawings = {label: partial(cut, fit) for label, fit in fits.items()}
        transitions += pictures_to_one_scale(f"Transition of x{state}", drawings)
    noises = {
        site.replace("_", " ").capitalize(): partial(plots.plot_noise, fits, site, truth=truth)
        for site in NOISES
        if site in next(iter(fits.values())).posterior.sites
    }
    grids = {label: partial(plots.plot_dependencies, fit) for label, fit in fits.items()}
    levels = {"Coverage at each level": partial(plots.plot_levels, comparison)} if truth else {}
    return {
        "transitions": transitions,
        "noises": titled_pictures(noises, height=max(2.8, 0.12 * size * len(fits))),
        "dependencies": titled_pictures(grids, width=2.8, height=min(8, 0.6 + 0.55 * size)),
        "levels": titled_pictures(levels),
    }


def _with_interval(summary: pd.DataFrame) -> pd.Series:
    text = summary.map(as_text)
    middle = text.iloc[:, 0]
    return middle + " (" + text["5%"] + " to " + text["95%"] + ")" if "5%" in text else middle
