"""Scores of rolling forecasts, in the data's units."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scoringrules

from gpssm_ppl.calibration.holdout import Holdout
from gpssm_ppl.calibration.margins import mean_score
from gpssm_ppl.prediction.forecast import Forecast
from gpssm_ppl.prediction.recalibration import spread_factors

KEPT_DRAWS = 250  # of each one-step forecast, for ArviZ
ALL = slice(None)


@dataclass(frozen=True, repr=False)
class Scores:
    """What is kept of one method's forecasts, as (origin, step, output) arrays.

    A score is NaN where the outcome `y` is missing.
    """

    y: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    lower_90: np.ndarray
    upper_90: np.ndarray
    lower_50: np.ndarray
    upper_50: np.ndarray
    nll: np.ndarray
    crps: np.ndarray
    pit: np.ndarray
    stretch: np.ndarray  # the factor by which recalibration widens the forecast
    joint_nll: np.ndarray  # (origin, step): of the whole path up to that step, per value
    first_step_draws: np.ndarray  # (origin, draw, output)

    def covered(self, stretch: Any = 1.0) -> np.ndarray:
        """1 where the outcome fell in the 90% interval, and 0 where it did not."""
        shrunk = self.mean + (self.y - self.mean) / stretch
        inside = (self.lower_90 <= shrunk) & (shrunk <= self.upper_90)
        return np.where(np.isnan(self.y), np.nan, inside)

    def pointwise(self) -> dict[str, np.ndarray]:
        width = np.where(np.isnan(self.y), np.nan, self.upper_90 - self.lower_90)
        return {
            "rmse": (self.y - self.mean) ** 2,
            "nll": self.nll,
            "crps": self.crps,
            "coverage_90": self.covered(),
            "coverage_90_recalibrated": self.covered(self.stretch),
            "width_90": width,
            "width_90_recalibrated": width * self.stretch,
        }


def summarise(
    pointwise: dict[str, np.ndarray], overlap: int, steps: Any = ALL, outputs: Any = ALL
) -> dict[str, float]:
    """Each mean score over those steps and outputs, and then each standard error."""
    means = {name: mean_score(a[:, steps, outputs], overlap) for name, a in pointwise.items()}
    root = np.sqrt(means["rmse"].value)
    means["rmse"] = means["rmse"]._replace(value=root, se=means["rmse"].se / (2 * root))
    errors = {f"{name}_se": mean.se for name, mean in means.items()}
    return {name: mean.value for name, mean in means.items()} | errors


def score_forecasts(forecasts: Iterable[Forecast], holdout: Holdout) -> Scores:
    """Score one forecast for each origin of `holdout`, holding only one at a time."""
    y, kept, draws = holdout.outcomes, {}, []  # type: ignore[var-annotated]
    for origin, (forecast, outcome) in enumerate(zip(forecasts, y, strict=True)):
        for name, values in _score(forecast, outcome[: len(forecast.index)]).items():
            if name not in kept:
                kept[name] = np.full(y.shape[: values.ndim + 1], np.nan)
            kept[name][origin, : len(values)] = values
        draws.append(forecast.samples[:KEPT_DRAWS, 0].copy())
    ends = np.cumsum([len(stretch.origins) for stretch in holdout.stretches])
    errors = np.split((y - kept["mean"]) / kept["sd"], ends[:-1])
    stretch = [
        spread_factors(z, origins, origins)
        for z, (_, origins) in zip(errors, holdout.stretches, strict=True)
    ]
    return Scores(y, stretch=np.concatenate(stretch), first_step_draws=np.array(draws), **kept)


def _score(forecast: Forecast, y: np.ndarray) -> dict[str, np.ndarray]:
    nll, seen = -forecast.log_density(y), ~np.isnan(y)
    if not np.isfinite(nll[seen]).all():
        raise FloatingPointError("A forecast has no finite density at its outcome.")
    count = np.cumsum(seen.sum(1))
    joint = np.nan if forecast.joint_log_density is None else forecast.joint_log_density
    scores = {
        "mean": forecast.mean,
        "sd": forecast.sd,
        "nll": nll,
        "crps": scoringrules.crps_ensemble(y, forecast.samples, 0, estimator="qd"),
        "pit": forecast.pit(y),
        "joint_nll": -joint / np.where(count, count, np.nan),
    }
    for level in (50, 90):
        scores[f"lower_{level}"], scores[f"upper_{level}"] = forecast.interval(level / 100)
    return scores
