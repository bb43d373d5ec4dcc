"""Figures of forecasts and of their scores."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gpssm_ppl.calibration.comparison import Comparison
from gpssm_ppl.data.series import Series
from gpssm_ppl.prediction.forecast import Forecast
from gpssm_ppl.reporting import style

SCORE_LABELS = {
    "rmse": "RMSE ({})",
    "crps": "CRPS ({})",
    "nll": "NLL (nats a value)",
    "joint_nll": "joint NLL (nats a value)",
    "coverage_90": "90% coverage",
    "coverage_90_recalibrated": "recalibrated 90% coverage",
    "width_90": "width of the 90% interval ({})",
    "width_90_recalibrated": "recalibrated width ({})",
}


def plot_forecast(
    forecast: Forecast,
    ax: Axes | None = None,
    *,
    output: int | str = 0,
    observed: Series | None = None,
    color: str = style.COLOURS["variational"],
) -> Axes:
    """One output's mean and 50% and 90% intervals, after its history and beside `observed`."""
    column = style.place_of(output, forecast.output_names, "output")
    ax, name = style.axes(ax), forecast.output_names[column]
    if forecast.history is not None:
        _record(ax, forecast.history[-max(30, 2 * len(forecast.index)) :], name, label="history")
    parts = (forecast.mean, *forecast.interval(0.5), *forecast.interval(0.9))
    _fan(ax, forecast.index, [part[:, column] for part in parts], color)
    if observed is not None:
        _record(ax, observed, name, label="observed", linestyle="")
    _label_time(ax, forecast.index, name)
    style.legend(ax)
    return ax


def plot_rolling_forecasts(
    comparison: Comparison, label: str, ax: Axes | None = None, *, output: int | str = 0
) -> Axes:
    """One method's first few forecasts that do not overlap, each after a dotted line."""
    holdout, scores = comparison.holdout, comparison.scores_of(label)
    column = style.place_of(output, holdout.output_names, "output")
    ax, name, horizon = style.axes(ax), holdout.output_names[column], holdout.horizon
    data, origins = holdout.stretches[0]
    chosen = np.arange(len(origins))[:: holdout.overlap()]
    chosen = chosen[: max(1, (origins[chosen] <= origins[0] + 60 - horizon).sum())]
    parts = (scores.mean, scores.lower_50, scores.upper_50, scores.lower_90, scores.upper_90)
    for place, origin in zip(chosen, origins[chosen], strict=True):
        index = data.index[origin : origin + horizon]
        fan = [part[place, : len(index), column] for part in parts]
        _fan(ax, index, fan, method_styles(comparison)[label]["color"])
        ax.axvline(_times(data.index)[origin - 1], color="grey", linestyle=":", linewidth=0.8)
    _record(ax, data[max(0, origins[0] - 8) : origins[chosen[-1]] + horizon], name)
    _label_time(ax, data.index, name)
    ax.set_title(style.plain(label))
    return ax


def plot_calibration(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """How often central intervals of each level held the outcome. Below the diagonal is too few."""
    ax, levels = style.axes(ax), np.linspace(0, 1, 21)[:-1]
    ax.plot([0, 1], [0, 1], color=style.TRUTH, linewidth=0.8)
    for label, pits in _pits(comparison).items():
        held = [np.mean(np.abs(2 * pits - 1) < level) for level in levels]
        ax.plot(levels, held, **method_styles(comparison)[label], markevery=2)
    ax.set(xlabel="level of the central interval", ylabel="outcomes in the interval")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    style.legend(ax)
    return ax


def plot_pit(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Histograms of the PIT: flat if calibrated, a U if overconfident, and a slope if biased."""
    ax, edges = style.axes(ax), np.linspace(0, 1, 11)
    ax.axhline(1, color=style.TRUTH, linewidth=0.8)
    for label, pits in _pits(comparison).items():
        density = np.histogram(pits, edges, density=True)[0]
        ax.plot(edges[:-1] + 0.05, density, **method_styles(comparison)[label])
    ax.set(xlabel="forecast probability below the outcome (PIT)", ylabel="density", ylim=(0, None))
    style.legend(ax)
    return ax


def plot_by_horizon(
    comparison: Comparison, score: str = "coverage_90", ax: Axes | None = None
) -> Axes:
    """One column of `comparison.by_horizon` against the steps ahead."""
    if score not in SCORE_LABELS:
        raise ValueError(f"score must be one of {', '.join(SCORE_LABELS)}, not {score!r}.")
    ax, names = style.axes(ax), comparison.holdout.output_names
    for label in comparison.scores:
        values = comparison.by_horizon.loc[label, score]
        every = -(-len(values) // 10)
        ax.plot(
            values.index, values.to_numpy(), **method_styles(comparison)[label], markevery=every
        )
    if score.startswith("coverage"):
        ax.axhline(0.9, color=style.TRUTH, linewidth=0.8)
        ax.set_ylim(min(0.5, ax.get_ylim()[0]), 1.02)
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    units = f"units of {style.plain(names[0])}" if len(names) == 1 else "the data's units"
    ax.set(xlabel="steps ahead", ylabel=SCORE_LABELS[score].format(units))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    style.legend(ax)
    return ax


def method_styles(comparison: Comparison) -> dict[str, dict[str, Any]]:
    return style.line_styles({k: o.method.backend for k, o in comparison.outcomes.items()})


def _pits(comparison: Comparison) -> dict[str, np.ndarray]:
    return {label: s.pit[~np.isnan(s.pit)] for label, s in comparison.scores.items()}


def _times(index: pd.Index) -> np.ndarray:
    """Times that Matplotlib can place: local dates, numbers, or durations in seconds."""
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        index = index.tz_localize(None)
    return (index.total_seconds() if isinstance(index, pd.TimedeltaIndex) else index).to_numpy()


def _label_time(ax: Axes, index: pd.Index, output: str) -> None:
    dated = _times(index[:1]).dtype.kind == "M"
    if dated:
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))  # type: ignore[arg-type]
    name = index.name or ("row" if index.dtype.kind == "i" else "time")
    unit = " (s)" if isinstance(index, pd.TimedeltaIndex) else ""
    ax.set(xlabel=style.plain(name) + unit, ylabel=style.plain(output))


def _record(ax: Axes, series: Series, output: str, **look: Any) -> None:
    y = series.y[:, style.place_of(output, series.output_names, "output")]
    ax.plot(_times(series.index), y, color=style.TRUTH, marker=".", ms=3, linewidth=0.5, **look)


def _fan(ax: Axes, index: pd.Index, parts: list[np.ndarray], colour: str) -> None:
    times, (mean, *ends) = _times(index), parts
    single = len(times) == 1  # a band over one time has no area
    for level, lower, upper, alpha in (("50%", *ends[:2], 0.4), ("90%", *ends[2:], 0.2)):
        band: Any = ax.vlines if single else ax.fill_between
        band(times, lower, upper, color=colour, alpha=alpha, linewidth=5 * single, label=level)
    ax.plot(times, mean, color=colour, marker="_" if single else "", label="mean")
