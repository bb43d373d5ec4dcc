"""Section 5.1, on the kink system: Tables 5.1 and 5.2, and Figures 5.1 to 5.3."""

from collections.abc import Sequence

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import gpssm_ppl as gp
from studies.cundy.scoring import contest, score_rows

STEPS = 5  # rows seen of each test sequence, and then as many forecast
NOISES = {"process": (0.5, 0.01), "observation": (0.01, 0.5)}  # standard deviations
LIMIT = dist.Uniform(0.0, 0.2)  # twice the true process noise; he does not state his limit
LIMITED_MODELS = {
    "1 state, free": (1, {}),
    "1 state, limited": (1, {"process_noise": LIMIT}),
    "2 states, limited": (2, {"process_noise": LIMIT}),
}


def _data(
    rows: int, noises: tuple[float, float], seed: int, quick: bool
) -> tuple[gp.Simulation, list[gp.Series]]:
    """A run to train on, and what follows it, cut into test sequences."""
    length = rows + 2 * STEPS * (2 if quick else 40)
    run = gp.simulate("kink", length, seed, process_noise=noises[0], observation_noise=noises[1])
    return run[:rows], [run.data[t : t + 2 * STEPS] for t in range(rows, length, 2 * STEPS)]


def two_noises(noise: str, methods: Sequence[str], seed: int, quick: bool) -> pd.DataFrame:
    """Table 5.1: one noise is large and the other small."""
    train, test = _data(50, NOISES[noise], seed, quick)
    model = gp.GPSSM(1, 8 if quick else 20)
    return score_rows(contest(model, [train.data], test, methods, STEPS, seed))


def limited_noise(model: str, seed: int, quick: bool) -> dict:
    """Table 5.2: a prior that limits the process noise, and a state too many."""
    train, test = _data(50 if quick else 100, (0.1, 0.1), seed, quick)
    states, priors = LIMITED_MODELS[model]
    limited = gp.GPSSM(states, 8 if quick else 30, priors=priors)
    result = contest(limited, [train.data], test, ["variational"], STEPS, seed)
    fit = result.fits["variational"]
    noises, effects = fit.summary()["sd"], fit.dependencies().xs("x0", level="next state").sum()
    return {
        "negative_bound": -fit.diagnostics["bound"],
        "test_joint_nll": STEPS * result.table.loc["variational", "joint_nll"],
        "process_noise": noises["process_noise[x0]"],
        "observation_noise": noises.iloc[-1],
        "spare_state_effect": effects.get("x1", np.nan) / effects["x0"],
        "converged": fit.converged,
    }


def figure(quick: bool) -> Figure:
    """Rows: the fit at low noise (5.1), at high noise (5.2), and forecasts at low noise (5.3)."""
    page = Figure((12, 10), layout="constrained")
    *fit_rows, forecast_row = page.subplots(3, 2)
    fits = {}
    for (left, right), noise in zip(fit_rows, (0.01, 0.5), strict=True):
        train, test = _data(50, (noise, noise), 0, quick)
        fit = gp.fit(gp.GPSSM(1, 8 if quick else 20), train.data, "variational")
        gp.plots.plot_transition(fit, left, truth=train.system).set_title(f"Both noises {noise}")
        _plot_states(fit, train, right)
        fits[noise] = fit, test[0].followed_by(test[1])
    fit, test = fits[0.01]
    for ax, method in zip(forecast_row, ("bound", "sample"), strict=True):
        forecast = fit.forecast(len(test) - STEPS, test[:STEPS], method=method)
        forecast.plot(ax, observed=test[STEPS:]).set_title(f'Noises 0.01, method="{method}"')
    return page


def _plot_states(fit: gp.Fit, truth: gp.Simulation, ax: Axes) -> None:
    lower, upper = np.quantile(fit.states()[..., 0], [0.05, 0.95], axis=0)
    ax.vlines(range(len(truth)), lower, upper, linewidth=4, alpha=0.5, label="states, 90%")
    ax.plot(truth.states, color="black", linewidth=0.6, label="truth")
    ax.plot(truth.data.y, ".", color="#D55E00", label="observed")
    ax.set(xlabel="time", ylabel="state")
    ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
