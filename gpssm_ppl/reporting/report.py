"""A comparison as one self-contained HTML page, saved with its tables and fits."""

from functools import partial
from pathlib import Path

import pandas as pd

from gpssm_ppl.calibration.comparison import SCORES, Comparison
from gpssm_ppl.calibration.scores import summarise
from gpssm_ppl.data.files import FilePath, write_table
from gpssm_ppl.fitting.summaries import choices
from gpssm_ppl.models.sites import NOISES
from gpssm_ppl.reporting import plots
from gpssm_ppl.reporting.advice import best_backend
from gpssm_ppl.reporting.findings import findings, why_no_distances
from gpssm_ppl.reporting.folder import PAGE, TABLES, comparison_files, fit_files, staged
from gpssm_ppl.reporting.forecast_plots import are_counts, first_stretch
from gpssm_ppl.reporting.pages import (
    Drawing,
    Picture,
    as_text,
    pictures_to_one_scale,
    render_page,
    table_as_text,
    titled_pictures,
)
from gpssm_ppl.reporting.posterior_plots import entries, most_nonlinear

SHOWN = 3  # outputs that get figures, and states that get a slice of f
LISTED = 8  # sequences that get a row, and sites that get a figure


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
        counts=any(are_counts(s.lower_90, s.upper_90) for s in comparison.scores.values()),
        choices=next((choices(fit.model) for fit in fits.values()), ""),
        best=_best(comparison) if comparison.scores else None,
        by_sequence=table_as_text(_by_sequence(comparison), [*SCORES]),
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
    titled = {"period": _period_pictures(comparison), "calibration": titled_pictures(calibration)}
    return {"fans": fans, "pools": _pool_pictures(comparison)} | titled


def _best(comparison: Comparison) -> str:
    return best_backend(comparison) or comparison.table.nll.idxmin()


def _period_pictures(comparison: Comparison) -> list[Picture]:
    best, pictures = _best(comparison), []
    for output in comparison.holdout.output_names[:SHOWN]:
        over_time = partial(plots.plot_over_time, comparison, output=output)
        extreme = partial(plots.plot_extreme_forecast, comparison, best, output=output)
        drawings: dict[str, Drawing] = {
            f"RMSE of {output} over time": partial(over_time, "rmse"),
            f"Coverage of {output} over time": over_time,
            f"Best forecast by {best}": partial(extreme, worst=False),
            f"Worst forecast by {best}": extreme,
        }
        pictures += titled_pictures(drawings)
    return pictures


def _pool_pictures(comparison: Comparison) -> list[Picture]:
    """Each pool's first forecast, with its members."""
    data, origins = first_stretch(comparison.holdout)
    history, after = data[: origins[0]], data[origins[0] :][: comparison.holdout.horizon]
    pool = partial(plots.plot_pool, history=history, inputs=after.u, observed=after)
    drawings = {
        f"The {len(fit.weights)} members of {label}": partial(pool, fit, len(after))
        for label, fit in comparison.backend_fits.items()
        if fit.others
    }
    return titled_pictures(drawings, width=5.0)


def _by_sequence(comparison: Comparison) -> pd.DataFrame | None:
    """The scores of the sequences that the best backend forecasts worst."""
    stretches = comparison.holdout.stretches
    if len(stretches) == 1 or not comparison.scores:
        return None
    pointwise, rows, end = comparison.scores[_best(comparison)].pointwise(), {}, 0
    for place, (data, origins) in enumerate(stretches):
        start, end = end, end + len(origins)
        if len(origins):
            own = {name: values[start:end] for name, values in pointwise.items()}
            rows[place if data.name is None else data.name] = summarise(own, len(origins))
    return pd.DataFrame(rows).T.rename_axis("sequence").nlargest(LISTED, "nll")


def _posterior_pictures(comparison: Comparison) -> dict[str, list[Picture]]:
    if not (fits := comparison.backend_fits):
        return {}
    truth = comparison.truth[0].system if comparison.truth else None
    transitions, size, first = [], comparison.model.state_dim, next(iter(fits.values()))
    for state in range(min(size, SHOWN)):
        along = most_nonlinear(first, state)
        cut = partial(plots.plot_transition, state=state, along=along, truth=truth)
        drawings = {label: partial(cut, fit) for label, fit in fits.items()}
        transitions += pictures_to_one_scale(f"Transition of x{state}", drawings)
    noises = {
        site.replace("_", " ").capitalize(): partial(plots.plot_noise, fits, site, truth=truth)
        for site in NOISES
        if site in first.posterior.sites
    }
    names = list(entries(first, first.posterior.sites, "mean", "likelihood"))[:LISTED]
    sites = {name: partial(plots.plot_site, fits, name) for name in names}
    grids = {label: partial(plots.plot_dependencies, fit) for label, fit in fits.items()}
    levels = {"Coverage at each level": partial(plots.plot_levels, comparison)} if truth else {}
    return {
        "transitions": transitions,
        "noises": titled_pictures(noises, height=max(2.8, 0.12 * size * len(fits))),
        "sites": titled_pictures(sites, height=0.8 + 0.3 * len(fits)),
        "dependencies": titled_pictures(grids, width=2.8, height=min(8, 0.6 + 0.55 * size)),
        "levels": titled_pictures(levels),
    }


def _with_interval(summary: pd.DataFrame) -> pd.Series:
    text = summary.map(as_text)
    middle = text.iloc[:, 0]
    return middle + " (" + text["5%"] + " to " + text["95%"] + ")" if "5%" in text else middle
