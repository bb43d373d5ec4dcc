"""Every method on measured input-output records, with four states and default settings.

`benchmarks` trains on the first half of six standard records and two simulated ones. With the first
seed, `updates` goes on learning through the second half, and `ablation` takes the default fit's
pool apart. `official` uses three records that come with their own test sets.
"""

from dataclasses import replace
from functools import cache
from itertools import compress, cycle
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.signal import lfilter

import gpssm_ppl as gp
from gpssm_ppl.calibration.holdout import plan_holdout
from gpssm_ppl.calibration.scores import score_forecasts
from studies import arx, common

RECORDS = ("actuator", "ballbeam", "drive", "dryer", "gas_furnace", "flutter")
# Training file and rows, test file, and the test outputs that may be used to find the state.
OFFICIAL = {
    "tanks": ("tanks_train", slice(None), "tanks_test", 50),
    "bouc_wen": ("boucwen_train", slice(8192, 16384), "boucwen_test_multisine", 0),
    "silverbox": ("silverbox_train", slice(16384), "silverbox_test_multisine", 50),
}
METHODS = ("marginal", "variational", "frigola", "gpil", "pgas", "linear", "gp-narx", "constant")
HORIZON, STRIDE, UPDATE_EVERY = 30, 5, 50
DRAWS = 250  # a forecast; the default 1,000 changes only the Monte Carlo error


def seasonal(rng: np.random.Generator) -> gp.Series:
    """Thirty years of months: a wandering trend, a season of any shape, and lasting noise."""
    trend = np.cumsum(0.05 + np.cumsum(rng.normal(0, 0.003, 360)))
    noise = lfilter([1], [1, -0.6], rng.normal(0, 0.3, 360))
    return gp.Series(trend + np.resize(rng.standard_normal(12), 360) + noise)


def delays(rng: np.random.Generator) -> gp.Series:
    """Five inputs, of which two act through a bend, with delays of up to 18 rows."""
    u = np.repeat(rng.standard_normal((300, 5)), 3, 0)
    acting = np.c_[np.tanh(u[:, 0]), np.abs(u[:, 1]), u[:, 2:] / 2].T
    paths = zip((1, 2, 4, 9, 18), (0.9, 0.7, 0.5, 0.8, 0.3), acting, strict=True)
    y = sum(lfilter([0] * delay + [1 - pole], [1, -pole], x) for delay, pole, x in paths)
    return gp.Series(y + rng.normal(0, 0.1, len(u)), u)


SIMULATED = {"seasonal": seasonal, "delays": delays}


def read(folder: str | None, name: str) -> gp.Series:
    if name in SIMULATED:
        return SIMULATED[name](np.random.default_rng(0))
    if folder is None:  # the quick setting's stand-in
        return gp.simulate("bouc_wen", 120, sample_rate=750).data
    return gp.read_csv(Path(folder) / f"{name}.csv", "y", "u")


@cache
def halves(folder: str | None, record: str) -> tuple[gp.GPSSM, gp.Series, gp.Series]:
    data = read(folder, record)
    train = data[: len(data) // 2]
    model = gp.GPSSM(state_dim=4) if folder else gp.GPSSM(state_dim=1, num_inducing=8)
    return gp.bind(model, train), train, data[len(train) :]


def free_run(fit: gp.Fit, history: gp.Series, future: gp.Series, seed: int) -> dict[str, float]:
    forecast = fit.forecast(
        len(future),
        history,
        future.u if future.u.size else None,
        draws=DRAWS,
        seed=seed,
        recalibrate=False,
    )
    training = fit.data[0].y
    return {
        "free_run_rmse": np.sqrt(np.mean((forecast.mean - future.y) ** 2)),
        "farthest_draw_in_sds": np.abs(forecast.samples - training.mean()).max() / training.std(),
    }


def rolling(
    fit: gp.Fit, train: gp.Series, test: gp.Series, seed: int, learning: bool = False
) -> dict[str, float]:
    """Scores from every fifth origin, as ratios to those of an ARX model that is never refitted."""
    settings = {"draws": DRAWS, "seed": seed, "joint": False}
    holdout, forecasts = plan_holdout([train], [test], HORIZON, STRIDE, continues=True), []
    ((data, origins),) = holdout.stretches
    block = UPDATE_EVERY if learning else len(test)
    for begin in range(len(train), origins[-1] + 1, block):
        if begin > len(train):
            fit = fit.update(data[begin - block : begin], seed=seed)
        chosen = origins[(begin <= origins) & (origins < begin + block)]
        forecasts += fit.rolling_forecasts(data, chosen, HORIZON, **settings)
    means = {n: np.mean(a) for n, a in score_forecasts(forecasts, holdout).pointwise().items()}
    yardstick = arx.scores(data, len(train), origins, HORIZON)
    return {
        "arx_crps": yardstick["crps"],
        "rmse_over_arx": means["rmse"] ** 0.5 / yardstick["rmse"],
        "raw_crps_over_arx": means["crps"] / yardstick["crps"],
        "crps_over_arx": means["crps_recalibrated"] / yardstick["crps"],
        "raw_coverage": means["coverage_90"],
        "coverage": means["coverage_90_recalibrated"],
    }


def pools_within(fit: gp.Fit, whole: gp.Series) -> dict[str, gp.Fit]:
    """Ever more of the pool. Weights stay as they are if no row is new to the fit."""
    members, weights = fit.pool
    has_gp = np.array([member.model.has_gp for member in members])
    bent = has_gp & [member.model.binding.amplitude[0] > 0.01 for member in members]
    lead = np.arange(len(members)) == 0
    pools = {"the lead": lead, "nonlinear starts": bent | lead, "all starts": has_gp}
    return {
        name: replace(fit, others=others, weights=tuple(shares / shares.sum()), data=(whole,))
        for name, kept in (pools | {"with the autoregression": lead | ~lead}).items()
        for shares, others in [(np.array(weights)[kept], tuple(compress(members, kept))[1:])]
    }


def benchmark(folder: str | None, record: str, method: str, seed: int, parts: tuple) -> list[dict]:
    model, train, test = halves(folder, record)
    fit = gp.fit(model, train, method, seed=seed)
    status = {"converged": fit.converged, "seconds": fit.seconds, "members": len(fit.weights)}
    task = train, test, seed
    rows = [{"variant": "default"} | rolling(fit, *task) | free_run(fit, *task)]
    if "ablation" in parts and method == "marginal" and seed == 0:
        for name, part in pools_within(fit, train.followed_by(test)).items():
            rows.append({"variant": name} | rolling(part, *task))
    if "updates" in parts and seed == 0:
        status["update_seconds"] = fit.update(test[:UPDATE_EVERY]).seconds
        rows.append({"variant": "updated"} | rolling(fit, *task, learning=True))
    return [row | status for row in rows]


def official(folder: str | None, record: str, method: str) -> dict:
    train_name, rows, test_name, allowed = OFFICIAL[record]
    train, test = read(folder, train_name)[rows], read(folder, test_name)
    fit = gp.fit(gp.GPSSM(state_dim=4 if folder else 1), train, method)
    if allowed:
        history, future = test[:allowed], test[allowed:]
    else:  # one steady-state period: its own last inputs lead up to its first row
        history, future = gp.Series(np.full_like(test.y[-500:], np.nan), test.u[-500:]), test
    return free_run(fit, history, future, 0) | {"converged": fit.converged, "seconds": fit.seconds}


def summarise(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Medians over seeds by record, and each method's geometric means and worst cases."""
    by_record = common.over_seeds(table, ["method", "variant", "record"], "crps_over_arx")
    measured = by_record[by_record.index.isin(RECORDS, "record")]
    groups = measured.groupby(["method", "variant"], sort=False)
    overall = {
        name: groups[name].agg(lambda ratios: np.exp(np.log(ratios).mean()))
        for name in ("rmse_over_arx", "raw_crps_over_arx", "crps_over_arx")
    }
    overall["worst_crps_over_arx"] = groups["crps_over_arx"].max()
    for name in ("raw_coverage", "coverage"):
        overall[f"{name}_error"] = groups[name].agg(lambda covered: (covered - 0.9).abs().mean())
    return by_record, pd.DataFrame(overall | {"least_coverage": groups["coverage"].min()})


def figure(by_record: pd.DataFrame) -> Figure:
    drawn = Figure((7.5, 3.2), layout="constrained")
    ratios, ax = by_record.xs("default", level="variant")["crps_over_arx"], drawn.subplots()
    for (method, own), marker in zip(ratios.groupby("method", sort=False), cycle("osx^")):
        names = own.index.get_level_values("record").str.replace("_", " ")
        ax.plot(own.to_numpy(), names, marker, color=gp.plots.colour(method), label=method)
    ax.axvline(1, color="black", linewidth=0.8, label="ARX")
    ax.set(xlim=(0, None), xlabel="CRPS of 30-step forecasts over ARX's; lower is better")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return drawn


def main() -> None:
    parts = "benchmarks", "ablation", "updates", "official"
    given = common.arguments(__doc__, parts, needs_data=True, methods=METHODS)
    folder = None if given.quick else str(given.data_dir)
    if chosen := tuple(part for part in given.parts if part != "official"):
        cells = {
            "folder": [folder],
            "seed": range(given.seeds),
            "record": RECORDS[:1] if given.quick else [*RECORDS, *SIMULATED],
            "method": given.methods,
            "parts": [chosen],
        }
        by_record, overall = summarise(common.run(benchmark, cells, given))
        common.publish(by_record, "real_systems", given)
        common.publish(overall, "real_systems_overall", given)
        figure(by_record).savefig(given.out / "real_systems.png", dpi=110)
    if "official" in given.parts:
        records = list(OFFICIAL)[: 1 if given.quick else None]
        cells = {"folder": [folder], "record": records, "method": given.methods}
        table = common.run(official, cells, given).set_index(["record", "method"])
        common.publish(table.drop(columns=["folder", "error"]), "official_tests", given)


if __name__ == "__main__":
    main()
