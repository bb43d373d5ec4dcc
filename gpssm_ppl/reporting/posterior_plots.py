"""Figures of what a fit believes: its transition, its noises, and what depends on what."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from numpyro.distributions import Distribution

from gpssm_ppl.calibration.comparison import Comparison
from gpssm_ppl.calibration.levels import NOISES
from gpssm_ppl.data.simulation import System
from gpssm_ppl.fitting.result import Fit
from gpssm_ppl.fitting.summaries import labels, scalars
from gpssm_ppl.numerics.runtime import in_float64
from gpssm_ppl.reporting import style
from gpssm_ppl.reporting.forecast_plots import method_styles

SIGNALS = {
    "gaussian": "units",
    "student_t": "units",
    "lognormal": "logarithm",
    "poisson": "log mean",
    "negative_binomial": "log mean",
}


def plot_transition(
    fit: Fit,
    ax: Axes | None = None,
    *,
    state: int | str = 0,
    along: int | str | None = None,
    truth: System | None = None,
) -> Axes:
    """The mean and 90% band of one state's next value, along one state or input.

    The other arguments of f are held at their training medians. `along` is by default the one on
    which f depends most nonlinearly. `truth` is drawn if it has the same states as the fit.
    """
    names, size = labels(fit.posterior, fit.data), fit.model.state_dim
    arguments = names["state"] + names["input"]
    row = style.place_of(state, names["state"], "state")
    along = most_nonlinear(fit, row) if along is None else along
    column = style.place_of(along, arguments, "state or input")
    states = fit.states().mean(0)
    visited = np.hstack([states, np.concatenate([series.u for series in fit.data])])
    low, high = np.quantile(visited[:, column], [0.005, 0.995])
    points = np.tile(np.median(visited, 0), (100, 1))
    points[:, column] = grid = np.linspace(low - (high - low) / 20, high + (high - low) / 20, 100)
    x, u = np.hsplit(points, [size])
    draws = fit.transition(x, u, draws=500)[..., row]

    ax, colour = style.axes(ax), style.colour(fit.backend)
    if len(arguments) == 1:  # elsewhere the steps taken lie off this slice
        steps = np.flatnonzero(np.concatenate([np.arange(len(series)) for series in fit.data]))
        steps = steps[:: -(-len(steps) // 300)]
        ax.plot(states[steps - 1], states[steps], ".", color="#B0B0B0", ms=2.5, label="states")
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
    ax.fill_between(grid, lower, upper, color=colour, alpha=0.3, linewidth=0, label="90%", zorder=2)
    ax.plot(grid, draws.mean(0), color=colour, label="mean of f")
    if truth is not None and _same_states(fit, truth):
        ax.plot(grid, truth.transition(x, u)[:, row], "--", color=style.TRUTH, lw=1, label="truth")
    shown = [_with_units(fit, place) for place in range(size)] + names["input"]
    ax.set(xlabel=style.plain(shown[column]), ylabel=style.plain(f"next {shown[row]}"))
    style.legend(ax)
    return ax


def most_nonlinear(fit: Fit, state: int) -> int:
    """The place, among the states and inputs, of the one that moves that state's GP most."""
    width = fit.model.state_dim + len(fit.data[0].input_names)
    return int(fit.dependencies().loc["nonlinear"].iloc[state, :width].argmax()) if width > 1 else 0


def plot_noise(
    fits: Fit | Mapping[str, Fit],
    site: str = "process_noise",
    ax: Axes | None = None,
    *,
    truth: System | None = None,
) -> Axes:
    """Each fit's "process_noise" or "observation_noise", with 90% intervals if it was sampled."""
    if site not in NOISES:
        raise ValueError(f"site must be one of {', '.join(NOISES)}, not {site!r}.")
    fits = {fits.backend: fits} if isinstance(fits, Fit) else fits
    first, of_states = next(iter(fits.values())), site == "process_noise"
    if site not in first.posterior.sites:
        raise ValueError(f"The likelihood {first.model.likelihood!r} has no {site}.")
    names = labels(first.posterior, first.data)["state" if of_states else "output"]
    ax, rows = style.axes(ax), np.arange(len(names))
    looks = style.line_styles({label: fit.backend for label, fit in fits.items()})
    for place, (label, fit) in enumerate(fits.items()):
        draws = np.concatenate(fit.posterior.sites[site])
        if draws.shape[1] != len(names):
            raise ValueError(f"The fits must have equally many states, but {label!r} differs.")
        lower, median, upper = np.quantile(draws, [0.05, 0.5, 0.95], axis=0)
        heights = rows + 0.8 * ((place + 0.5) / len(fits) - 0.5)
        ax.hlines(heights, lower, upper, color=looks[label]["color"])
        ax.plot(median, heights, **style.unjoined(looks[label]))
    if truth is not None and (not of_states or _same_states(first, truth)):
        true = np.broadcast_to(getattr(truth, site), len(names))
        ax.vlines(true, rows - 0.45, rows + 0.45, style.TRUTH, "--", linewidth=1, label="truth")
    style.logarithmic(ax, "x")
    ax.set_yticks(rows, map(style.plain, names))
    units = "state's" if of_states else "output's"
    ax.set(
        xlabel=f"{site.replace('_', ' ')} sd, in the {units} units", ylim=(len(names) - 0.5, -0.5)
    )
    ax.grid(False, axis="y")
    style.legend(ax)
    return ax


def plot_site(fits: Fit | Mapping[str, Fit], name: str, ax: Axes | None = None) -> Axes:
    """The median and 90% interval of one hyperparameter, under its prior and under each fit.

    `name` is a site, or one entry of it as `summary` writes that, such as "concentration[cases]".
    A backend that gives a point estimate has no interval.
    """
    fits = {fits.backend: fits} if isinstance(fits, Fit) else fits
    first = next(iter(fits.values()))
    looks = style.line_styles({label: fit.backend for label, fit in fits.items()})
    rows = [("prior", _entry(first, _prior_draws(first), name), style.PRIOR)]
    rows += [(k, _entry(fit, fit.posterior.sites, name), looks[k]) for k, fit in fits.items()]
    ax = style.axes(ax)
    for place, (_, draws, look) in enumerate(rows):
        lower, median, upper = np.quantile(draws, [0.05, 0.5, 0.95])
        ax.hlines(place, lower, upper, color=look["color"])
        ax.plot(median, place, **style.unjoined(look))
    if 0 < 8 * ax.dataLim.xmin < ax.dataLim.xmax:
        style.logarithmic(ax, "x")
    ax.set_yticks(range(len(rows)), [style.plain(label) for label, _, _ in rows])
    ax.set(xlabel=style.plain(name), ylim=(len(rows) - 0.5, -0.5))
    ax.grid(False, axis="y")
    return ax


def entries(fit: Fit, draws: Mapping[str, Any], *roles: str) -> dict[str, np.ndarray]:
    """The draws of the hyperparameters, or of those with these roles, entry by entry."""
    names = labels(fit.posterior, fit.data)
    found: dict[str, np.ndarray] = {}
    for name, site in fit.model.sites().items():
        if name in draws and (site.role in roles or not roles):
            found |= scalars(name, site.dims, draws[name], names)
    return found


def _entry(fit: Fit, draws: Mapping[str, Any], name: str) -> np.ndarray:
    if name not in (found := entries(fit, draws)):
        raise ValueError(f"There is no hyperparameter {name!r}. Choose from: {', '.join(found)}.")
    return found[name]


@in_float64
def _prior_draws(fit: Fit, count: int = 2000) -> dict[str, np.ndarray]:
    """(1, draw, ...) draws of each hyperparameter, whose prior may depend on earlier ones."""

    def draw(key: jax.Array) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for place, (name, site) in enumerate(fit.model.hyperparameters().items()):
            prior = site.given(values).prior
            values[name] = _sample(prior, jax.random.fold_in(key, place)) if site.is_free else prior
        return values

    draws = jax.vmap(draw)(jax.random.split(jax.random.key(0), count))
    return {name: np.asarray(values)[None] for name, values in draws.items()}


def _sample(prior: Distribution, key: jax.Array) -> Any:
    try:
        return prior.sample(key)
    except NotImplementedError:  # an improper prior, which leaves its row empty
        return np.full(prior.shape(), np.nan)


def plot_dependencies(fit: Fit, ax: Axes | None = None) -> Axes:
    """`fit.dependencies()` as a grid: the linear part above, and the GP's below."""
    table, ax = fit.dependencies(), style.axes(ax)
    values = table.to_numpy()
    top = max(1.0, values.max())
    mesh = ax.pcolormesh(values, cmap="Blues", vmin=0, vmax=top, edgecolor="white", linewidth=1)
    if values.shape[1] > 8 or len(values) > 12:
        ax.figure.colorbar(mesh, ax=ax)
    else:
        for (row, column), value in np.ndenumerate(values):
            ink = "white" if value > 0.6 * top else "black"
            ax.text(
                column + 0.5, row + 0.5, f"{value:.2f}", ha="center", va="center", color=ink, size=8
            )
    ax.axhline(len(values) / 2, color=style.TRUTH, linewidth=1)
    columns = [style.plain(name) for name in table.columns]
    crowded = len(columns) * max(map(len, columns)) > 30
    ax.set_xticks(np.arange(len(columns)) + 0.5, columns, rotation=90 * crowded)
    ax.set_yticks(np.arange(len(values)) + 0.5, [f"next {x}, {part}" for part, x in table.index])
    ax.set(xlabel="argument (effect of one sd, in sds)", ylim=(len(values), 0))
    ax.grid(False)
    return ax


def plot_levels(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """How often each backend's 90% intervals held the true outcomes, states and transition."""
    if comparison.levels is None:
        raise ValueError("The levels need the truth: compare backends on a Simulation.")
    coverage = comparison.levels["coverage_90"].drop(list(NOISES), level="level", errors="ignore")
    levels, methods = coverage.index.unique("level"), coverage.index.unique("name")
    ax, places = style.axes(ax), np.arange(len(levels))
    ax.axhline(0.9, color=style.TRUTH, linewidth=0.8)
    for place, label in enumerate(methods):
        look = style.unjoined(method_styles(comparison)[label])
        beside = places + 0.6 * ((place + 0.5) / len(methods) - 0.5)
        ax.plot(beside, coverage[label].reindex(levels).to_numpy(), **look)
    ax.set_xticks(places, levels.str.replace("_", " "))
    ax.set(
        ylabel="true values in the 90% interval", xlim=(-0.5, len(levels) - 0.5), ylim=(-0.03, 1.03)
    )
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    style.legend(ax)
    return ax


def _same_states(fit: Fit, truth: System) -> bool:
    """Whether both measure all of their states directly. Hidden ones have no common scale."""
    direct = fit.model.emission == "identity" and truth.emission is None
    direct &= fit.model.likelihood == truth.likelihood
    return direct and fit.model.state_dim == truth.state_dim == truth.num_outputs


def _with_units(fit: Fit, state: int) -> str:
    outputs = fit.data[0].output_names
    measured = fit.model.emission == "identity" and state < len(outputs)
    kind = SIGNALS.get(str(fit.model.likelihood), "signal")
    return f"x{state} ({kind} of {outputs[state]})" if measured else f"x{state} (hidden)"
