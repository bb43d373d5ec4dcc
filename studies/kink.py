"""How well each backend learns a known one-dimensional transition.

`transition` is the kink at three levels of observation noise. `coverage` checks pgas's intervals
over many kink data sets. `frigola` is the piecewise-linear system of Frigola et al. (2014).
"""

import numpy as np
import pandas as pd
from scipy.stats import norm

import gpssm_ppl as gp
from studies import common

METHODS = ("marginal", "variational", "frigola", "gpil", "pgas")
VARIANCES = (0.008, 0.08, 0.8)  # of the observation noise
MIXING = ("r_hat", "ess_bulk_process_noise", "ess_bulk_observation_noise")


def prediction_scores(fit: gp.Fit, x: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Scores of N(mean of f, variance of f + Q) at `x`. f is drawn on a grid and interpolated."""
    grid = np.linspace(x.min(), x.max(), min(len(x), 1000))
    draws = fit.transition(grid)[..., 0]
    variance = draws.var(0) + np.mean(fit.posterior.sites["process_noise"] ** 2)
    mean, sd = np.interp(x, grid, draws.mean(0)), np.interp(x, grid, variance**0.5)
    return {
        "mse": np.mean((mean - targets) ** 2),
        "log_density": norm.logpdf(targets, mean, sd).mean(),
        "process_noise": np.median(fit.posterior.sites["process_noise"]),
        "converged": float(fit.converged),
        "seconds": fit.seconds,
    } | {name: fit.diagnostics.get(name, np.nan) for name in MIXING}


def kink(variance: float, method: str, seed: int, quick: bool) -> dict[str, float]:
    system, length = gp.systems.kink(observation_noise=variance**0.5), 60 if quick else 600
    run = system.simulate(length + length // 2, seed)
    model = gp.GPSSM(1, 8) if quick else gp.GPSSM()
    result = gp.compare(
        model, run[:length], run[length:], [method], 10, seed, baselines=False, threads=1
    )
    fit, x = result.fits[method], np.linspace(-3.15, 1.15, 100)
    return prediction_scores(fit, x, system.transition(x, x[:0])) | {
        "forecast_coverage": result.table.loc[method, "coverage_90"],
        "state_coverage": gp.calibration_levels(fit, run[:length]).loc["states", "coverage_90"],
    }


def frigola(method: str, seed: int, quick: bool) -> dict[str, float]:
    system = gp.systems.frigola()
    model = gp.GPSSM(1, 8) if quick else gp.GPSSM(kernel="matern32")
    fit = gp.fit(model, system.simulate(60 if quick else 500, seed).data, method, seed=seed)
    test = system.simulate(100 if quick else 100_001, 1000 + seed).states[:, 0]
    scores = prediction_scores(fit, test[:-1], test[1:])
    return {"rmse": scores.pop("mse") ** 0.5} | scores


def summarise(table: pd.DataFrame, rows: list[str], ranged: str) -> pd.DataFrame:
    """Medians over seeds, but the worst seed's mixing."""
    worst = table.groupby(rows).agg({"r_hat": "max"} | dict.fromkeys(MIXING[1:], "min"))
    return common.over_seeds(table.drop(columns="quick"), rows, ranged).assign(**worst)


def main() -> None:
    given = common.arguments(__doc__, ("transition", "coverage", "frigola"), methods=METHODS)
    shared = {"seed": range(given.seeds), "quick": [given.quick]}
    if "transition" in given.parts:
        variances = VARIANCES[1:2] if given.quick else VARIANCES
        table = common.run(kink, {"variance": variances, "method": given.methods} | shared, given)
        common.publish(summarise(table, ["variance", "method"], "mse"), "kink", given)
    if "coverage" in given.parts:
        cells = {"variance": [0.08], "method": given.methods[-1:]} | shared
        table = common.run(kink, cells | {"seed": range(4 * given.seeds)}, given)
        scores = table[["forecast_coverage", "state_coverage", "converged"]]
        common.publish(scores.agg(["mean", "sem", "min", "max"]), "kink_coverage", given)
    if "frigola" in given.parts:
        methods = given.methods if given.quick else ["frigola", "pgas"]
        table = common.run(frigola, {"method": methods} | shared, given)
        common.publish(summarise(table, ["method"], "rmse"), "frigola", given)


if __name__ == "__main__":
    main()
