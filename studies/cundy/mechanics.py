"""Sections 5.2 and 5.3: the cart-pole and the Bouc-Wen oscillator. No start is made by hand."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import gpssm_ppl as gp
from studies.cundy.scoring import DRAWS, SCORES, contest, score_rows

INDUCING = 40  # as many as gp-narx has
CARTPOLE_STATES, BOUC_WEN_STATES = 5, 4
STATE_COUNTS = {"cartpole_reduced": range(3, 8), "bouc_wen": range(1, 5)}


def sequences(system: str, seed: int, quick: bool) -> tuple[list[gp.Series], list[gp.Series]]:
    """Ten runs of the cart-pole or one of Bouc-Wen to train on, and as many to test on."""
    count = 1 if quick or system == "bouc_wen" else 10
    seeds = range(2 * count * seed, 2 * count * (seed + 1))
    runs = [gp.simulate(system, 64 if quick else None, own).data for own in seeds]
    return runs[:count], runs[count:]


def cartpole(system: str, methods: Sequence[str], seed: int, quick: bool, out: str) -> pd.DataFrame:
    """Figures 5.5, 5.6, 5.11 and 5.12, and their means over horizons 1 to 20."""
    train, test = sequences(system, seed, quick)
    outputs = train[0].output_names
    model = gp.GPSSM(len(outputs), 8) if quick else gp.GPSSM(CARTPOLE_STATES, INDUCING)
    result = contest(model, train, test, methods, 20, seed)
    stem = f"cundy_{system}_seed_{seed}"
    result.by_horizon[SCORES].to_csv(Path(out) / f"{stem}.csv")
    page = Figure((12, 10), layout="constrained")
    axes = page.subplots(3, 2).ravel()
    for ax, score in zip(axes, SCORES, strict=False):
        gp.plots.plot_by_horizon(result, score, ax)
    for ax, method in zip(axes[len(SCORES) :], (methods[0], methods[-1]), strict=True):
        gp.plots.plot_rolling_forecasts(result, method, ax, output="sin_angle").set_title(method)
    page.savefig(Path(out) / f"{stem}.png")
    by_output = result.by_output["rmse"].unstack()[list(outputs[:3])].add_prefix("rmse_")
    return score_rows(result).join(by_output, on="method")


def bouc_wen(methods: Sequence[str], seed: int, quick: bool, out: str) -> pd.DataFrame:
    """Forecasts of 50 steps, and a free run over a whole new record (Figure 5.15).

    Errors and distances are in training standard deviations.
    """
    (train,), (test,) = sequences("bouc_wen", seed, quick)
    model = gp.GPSSM(1, 8) if quick else gp.GPSSM(BOUC_WEN_STATES)
    result = contest(model, [train], [test], methods, 50, seed, stride=25)
    table, spread = score_rows(result), train.y.std()
    page = Figure((9, 2.4 * len(methods)), layout="constrained")
    history, future, runs = test[:5], test[5:], []
    for (ax,), name in zip(page.subplots(len(methods), squeeze=False), methods, strict=True):
        run = result.fits[name].forecast(len(future), history, future.u, draws=DRAWS, seed=seed)
        run.plot(ax, observed=future).set_title(name)
        runs.append(
            {
                "free_run_rmse": np.sqrt(np.mean((run.mean - future.y) ** 2)) / spread,
                "farthest_draw": np.abs(run.samples - train.y.mean()).max() / spread,
            }
        )
    page.savefig(Path(out) / f"cundy_bouc_wen_seed_{seed}.png")
    return table.assign(rmse=table["rmse"] / spread).join(pd.DataFrame(runs))


def state_count(system: str, seed: int, quick: bool) -> pd.DataFrame:
    """Tables 5.3 and 5.4, beside the held-out forecasts by which we choose."""
    counts = STATE_COUNTS[system][: 1 if quick else None]
    model = gp.GPSSM(num_inducing=8 if quick else 20)
    choice = gp.choose_state_dim(model, sequences(system, seed, quick)[0], counts, seed=seed)
    table = choice.table.reset_index()
    table.insert(1, "negative_bound", -table.pop("bound"))
    return table.assign(chosen=table["state_dim"] == choice.best)
