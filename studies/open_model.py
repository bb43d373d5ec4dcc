"""Models beyond the Gaussian one: counts, outliers, a rate of the user's, and panels.

`counts` scores one-step forecasts against a grid filter that knows the true model. `outliers`
corrupts a twentieth of a series. `rate` finds a growth rate, and `rate_sbc` checks pgas's posterior
for it. `panel` forecasts sequences that were not in training. `records` needs --data-dir.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.stats import norm, poisson
from scoringrules import crps_ensemble

import gpssm_ppl as gp
from studies import common

METHODS = ("marginal", "variational", "frigola", "gpil", "pgas")
GROWTH = 2.4
RECORDS = {"blowflies": 4, "polio": 1}  # and their states


def ricker(x: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
    """The logarithm of a population that settles about 20, or would but for its overshoots."""
    return x + GROWTH * (1 - np.exp(x) / 20)


def own_ricker(x: jnp.ndarray, u: jnp.ndarray) -> jnp.ndarray:
    growth = numpyro.sample("growth", dist.LogNormal(0.5, 0.3))
    return x + growth * (1 - jnp.exp(jnp.minimum(x, 6.0)) / 20)


def one_step_nll(fit: gp.Fit, data: gp.Series, cut: int, seed: int) -> float:
    origins = range(cut, len(data))
    forecasts = fit.rolling_forecasts(data, origins, 1, draws=250, seed=seed, joint=False)
    return -np.mean([f.log_density(data.y[[o]]) for f, o in zip(forecasts, origins, strict=True)])


def counts(method: str, seed: int, rows: int) -> dict[str, float]:
    data = (
        gp.System("ricker", ricker, 0.15, 0, [3.0], likelihood="poisson")
        .simulate(2 * rows, seed)
        .data
    )
    grid = np.linspace(-3, 5.5, 600)
    steps, belief, floor = norm.pdf(grid, ricker(grid)[:, None], 0.15), norm.pdf(grid, 3, 0.1), []
    for y in data.y[:, 0]:
        belief = belief / belief.sum() * poisson.pmf(y, np.exp(grid))
        floor.append(-np.log(belief.sum()))
        belief = belief @ steps
    fit = gp.fit(gp.GPSSM(likelihood="poisson"), data[:rows], method, seed=seed)
    excess = one_step_nll(fit, data, rows, seed) - np.mean(floor[rows:])
    return {"score": excess, "converged": fit.converged}


def outliers(method: str, seed: int, rows: int) -> dict[str, float]:
    """The states' RMSE under Student's t, over that of a Gaussian fit to the clean series."""
    system = gp.System("two wells", lambda x, u: 0.6 * x + 0.6 * np.sin(x), 0.4, 0.3, [0.0])
    run, rng = system.simulate(rows, seed), np.random.default_rng([seed, 1])
    gross = (
        (rng.random((rows, 1)) < 0.05)
        * rng.choice([-1, 1], (rows, 1))
        * rng.uniform(5, 10, (rows, 1))
    )
    clean = gp.fit(gp.GPSSM(), run.data, method, seed=seed)
    robust = gp.fit(
        gp.GPSSM(likelihood="student_t"), gp.Series(run.data.y + gross), method, seed=seed
    )
    errors = [np.sqrt(np.mean((fit.states().mean(0) - run.states) ** 2)) for fit in (robust, clean)]
    return {"score": errors[0] / errors[1], "converged": robust.converged}


def rate(method: str, seed: int, rows: int) -> dict[str, float]:
    data = gp.System("ricker", ricker, 0.1, 0.1, [3.0]).simulate(rows, seed).data
    fit = gp.fit(gp.GPSSM(mean=own_ricker, priors={"signal_sd": 0.01}), data, method, seed=seed)
    return {"score": fit.summary().loc["growth", "estimate"], "converged": fit.converged}


def panel(method: str, seed: int, rows: int) -> dict[str, float]:
    """New sequences' CRPS, over that of the same method with every level taken out beforehand.

    The score is of forecasts from the tenth row on, and `early` of those from the fifth.
    """
    runs = [gp.simulate("kink", rows // 6, 100 * seed + place).data for place in range(24)]
    levels = np.random.default_rng(seed).normal(0, 5, 24)
    shifted = [gp.Series(run.y + level) for run, level in zip(runs, levels, strict=True)]
    origins, scores = range(5, rows // 6 + 1 - 3, min(5, rows // 30)), []
    for model, data in ((gp.GPSSM(), runs), (gp.GPSSM(sequence_offsets=True), shifted)):
        fit = gp.fit(model, data[:12], method, seed=seed)
        forecasts = [
            fit.rolling_forecasts(s, origins, 3, draws=250, joint=False) for s in data[12:]
        ]
        draws = np.array([[forecast.samples.T[0] for forecast in each] for each in forecasts])
        y = np.array([[s.y[origin : origin + 3, 0] for origin in origins] for s in data[12:]])
        scores.append(crps_ensemble(y, draws).mean((0, 2)))
    (known, unknown), (low, high) = scores, np.quantile(draws, [0.05, 0.95], -1)
    return {
        "score": unknown[1:].mean() / known[1:].mean(),
        "early": unknown[0] / known[0],
        "coverage_90": np.mean((low <= y) & (y <= high)),
        "converged": fit.converged,
    }


def record(path: Path, likelihood: str) -> dict[str, float]:
    data = gp.read_csv(path, 1)
    model, cut = gp.GPSSM(RECORDS[path.stem], likelihood=likelihood), len(data) // 2
    result = gp.compare(model, data[:cut], data[cut:], ["pooled"], 1, baselines=False, draws=500)
    return result.table.loc["pooled", ["crps", "coverage_90", "coverage_90_recalibrated"]].to_dict()


def main() -> None:
    simulated = {part.__name__: part for part in (counts, outliers, rate, panel)}
    given = common.arguments(__doc__, (*simulated, "rate_sbc", "records"), methods=METHODS)
    cells = {
        "method": given.methods,
        "seed": range(given.seeds),
        "rows": [60 if given.quick else 300],
    }
    for name in (part for part in given.parts if part in simulated):
        table = common.run(simulated[name], cells, given).drop(columns="rows")
        common.publish(common.over_seeds(table, "method", "score"), name, given)
    if "rate_sbc" in given.parts and not given.quick:
        noises = dict.fromkeys(("process_noise", "observation_noise"), dist.LogNormal(-2.0, 0.3))
        model = gp.GPSSM(
            1, 4, mean=own_ricker, priors=noises | {"signal_sd": 0.01, "lengthscale": 1}
        )
        running = {"cache": given.out / "cells", "workers": given.workers}
        result = gp.sbc(
            model, "pgas", replicates=100, length=30, options={"max_draws": 100}, **running
        )
        common.publish(result.table, "rate_sbc", given)
    if "records" in given.parts and given.data_dir:
        paths = [given.data_dir / f"{name}.csv" for name in RECORDS]
        cells = [
            {"path": path, "likelihood": kind}
            for path in paths
            for kind in ("gaussian", "negative_binomial")
        ]
        table = common.run(record, cells, given).assign(record=np.repeat(list(RECORDS), 2))
        common.publish(table.set_index(["record", "likelihood"]), "count_records", given)


if __name__ == "__main__":
    main()
