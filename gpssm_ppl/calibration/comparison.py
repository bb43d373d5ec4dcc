"""The result of `compare`, and its tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from gpssm_ppl.calibration.holdout import Holdout
from gpssm_ppl.calibration.levels import calibration_levels, distance_from_reference
from gpssm_ppl.calibration.margins import Estimate, mean_score
from gpssm_ppl.calibration.methods import BASELINES, REFERENCE, Method
from gpssm_ppl.calibration.scores import Scores, summarise
from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.simulation import Simulation
from gpssm_ppl.fitting.result import Fit
from gpssm_ppl.models.gpssm import GPSSM

if TYPE_CHECKING:
    import xarray as xr

OK, INTERRUPTED = "ok", "interrupted"
SCORES = ("rmse", "nll", "crps", "coverage_90", "coverage_90_recalibrated", "width_90")
MEANS = (*SCORES, "width_90_recalibrated", "crps_recalibrated", "joint_nll")
FORMATS = {
    "rmse": "{:#.3g}",
    "nll": "{:.2f}",
    "crps": "{:#.3g}",
    "coverage_90": "{:.0%}",
    "coverage_90_recalibrated": "{:.0%}",
    "seconds": "{:.1f}",
}


@dataclass(frozen=True)
class Outcome:
    """How far one method got."""

    method: Method
    status: str
    fit: Fit | None = None
    scores: Scores | None = None
    forecast_seconds: float = np.nan
    start_seconds: float = 0.0  # of the `bind` that all backends share
    error: Exception | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Several methods' fits to the same data, and the scores of their forecasts, by label.

    Attributes:
        outcomes: How far each method got, with its `status` and any `error`.
        truth: The simulations that gave the training data, if there were any.
    """

    model: GPSSM
    outcomes: dict[str, Outcome]
    holdout: Holdout
    truth: list[Simulation] | None
    seed: int
    update_every: int | None = None

    @property
    def fits(self) -> dict[str, Fit]:
        """Each method's fit, including the baselines'."""
        return {label: o.fit for label, o in self.outcomes.items() if o.fit}

    @property
    def backend_fits(self) -> dict[str, Fit]:
        """The fits of the user's model, and not of baselines, whose forecasts were scored."""
        scored = {label: self.fits[label] for label in self.scores}
        return {label: fit for label, fit in scored.items() if fit.backend not in BASELINES}

    @property
    def scores(self) -> dict[str, Scores]:
        """Pointwise scores and PITs, as (origin, step, output) arrays."""
        return {label: o.scores for label, o in self.outcomes.items() if o.scores}

    @property
    def failures(self) -> dict[str, str]:
        """The status of each method that has no scores."""
        return {label: o.status for label, o in self.outcomes.items() if o.status != OK}

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C cut any method short."""
        return INTERRUPTED in self.failures.values()

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row a method: mean scores, times, status, and then the scores' standard errors."""
        from gpssm_ppl.calibration.arviz_views import stacking_weights  # slow to import

        weights, overlap, rows = stacking_weights(self.scores), self.holdout.overlap(), {}
        for label, outcome in self.outcomes.items():
            rows[label] = row = {
                "stacking_weight": weights.get(label, np.nan),
                "seconds": outcome.fit.seconds + outcome.start_seconds if outcome.fit else np.nan,
                "start_seconds": outcome.start_seconds,
                "forecast_seconds": outcome.forecast_seconds,
                "converged": bool(outcome.fit and outcome.fit.converged),
                "status": outcome.status,
            }
            if outcome.scores:
                whole_paths = pd.DataFrame(outcome.scores.joint_nll).ffill(axis=1).to_numpy()[:, -1]
                row |= summarise(outcome.scores.pointwise(), overlap)
                row["joint_nll"], row["joint_nll_se"], _ = mean_score(whole_paths, overlap)
        others = [
            "stacking_weight",
            "seconds",
            "start_seconds",
            "forecast_seconds",
            "converged",
            "status",
        ]
        columns = [*MEANS, *others, *(f"{name}_se" for name in MEANS)]
        return pd.DataFrame(rows.values(), pd.Index(rows, name="name"), columns)

    @cached_property
    def by_horizon(self) -> pd.DataFrame:
        """Scores by method and by steps ahead, from 1. `joint_nll` is of the path up to there."""
        rows = {}
        for label, scores in self.scores.items():
            pointwise = scores.pointwise() | {"joint_nll": scores.joint_nll[..., None]}
            for step in range(self.holdout.horizon):
                rows[label, step + 1] = summarise(pointwise, self.holdout.overlap(step + 1), step)
        return _indexed(rows, "horizon")

    @cached_property
    def by_output(self) -> pd.DataFrame:
        """Scores by method and by output."""
        rows = {
            (label, name): summarise(scores.pointwise(), self.holdout.overlap(), outputs=column)
            for label, scores in self.scores.items()
            for column, name in enumerate(self.holdout.output_names)
        }
        return _indexed(rows, "output")

    def difference(self, first: str, second: str, score: str = "nll") -> Estimate:
        """The mean of `first`'s "nll" or "crps" less `second`'s, paired value by value."""
        if score not in ("nll", "crps"):
            raise ValueError(f"score must be 'nll' or 'crps', not {score!r}.")
        ours, theirs = (getattr(self.scores_of(label), score) for label in (first, second))
        return mean_score(ours - theirs, self.holdout.overlap())

    def scores_of(self, label: str) -> Scores:
        if label not in self.scores:
            raise ValueError(f"{label!r} has no scores. These have: {', '.join(self.scores)}.")
        return self.scores[label]

    @cached_property
    def levels(self) -> pd.DataFrame | None:
        """Each backend against the truth: forecasts, states, f and noises. None if not known."""
        if not (truth := self.truth):
            return None

        def four_levels(label: str, fit: Fit) -> pd.DataFrame:
            forecasts = self.table.loc[[label], ["rmse", "nll", "coverage_90", "width_90"]]
            return pd.concat([forecasts.set_axis(["forecasts"]), calibration_levels(fit, truth)])

        return _by_level(four_levels, self.backend_fits)

    @property
    def reference(self) -> str | None:
        """The label of a pgas fit that converged."""
        fits = self.backend_fits.items()
        exact = (label for label, fit in fits if fit.backend == REFERENCE and fit.converged)
        return next(exact, None)

    @cached_property
    def distances(self) -> pd.DataFrame | None:
        """Each other backend's distance from pgas. None unless pgas ran and converged."""
        if self.reference is None:
            return None

        others = self.backend_fits
        exact = others.pop(self.reference)
        return _by_level(lambda _, fit: distance_from_reference(fit, exact), others)

    def to_arviz(self) -> dict[str, "xr.DataTree"]:
        """Each method's posterior, with its one-step forecasts of the held-out values."""
        from gpssm_ppl.calibration.arviz_views import forecast_tree

        return {label: forecast_tree(self.fits[label], s) for label, s in self.scores.items()}

    def save_report(self, folder: FilePath, overwrite: bool = False) -> Path:
        """Write report.html, the tables as CSV and each fit. Returns the page's path."""
        from gpssm_ppl.reporting.report import save_report

        return save_report(self, folder, overwrite)

    @property
    def caption(self) -> str:
        count, steps = len(self.holdout.outcomes), self.holdout.horizon
        updates = f", learning after every {self.update_every} rows" * bool(self.update_every)
        return (
            f"{count} forecast{'s' * (count > 1)} of {steps} step{'s' * (steps > 1)}, "
            f"scored in the data's units{updates}"
        )

    def brief(self) -> pd.DataFrame:
        """The main columns of `table` as text, narrow enough for a terminal."""
        table = self.table
        columns = {
            name.replace("coverage_90_r", "r"): table[name]
            .map(form.format)
            .where(table[name].notna(), "")
            for name, form in FORMATS.items()
        }
        status = table["status"].str.partition(":")[0]
        status = status.mask((status == OK) & ~table["converged"], "unconverged")
        return pd.DataFrame(columns | {"status": status}).rename_axis(None)

    def __repr__(self) -> str:
        failures = [f"{label} {why}" for label, why in self.failures.items() if why != INTERRUPTED]
        return "\n".join([f"Comparison of {self.caption}", self.brief().to_string(), *failures])

    def _repr_html_(self) -> str:
        table = self.brief().assign(
            status=lambda t: pd.Series(self.failures).combine_first(t.status)
        )
        return f"<p>Comparison of {self.caption}</p>{table.to_html(classes='mathjax_ignore')}"


def _indexed(rows: dict, level: str) -> pd.DataFrame:
    return pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["name", level]))


def _by_level(
    measure: Callable[[str, Fit], pd.DataFrame], fits: dict[str, Fit]
) -> pd.DataFrame | None:
    tables = {label: measure(label, fit) for label, fit in fits.items()}
    return pd.concat(tables, names=["name", "level"]) if tables else None
