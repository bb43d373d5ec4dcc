"""Every method on measured input-output records, with four states and default settings.

`benchmarks` trains on the first half of six standard records. `official` uses three records that
come with their own test sets.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import gpssm_ppl as gp
from studies import common

# Rolling RMSE of a linear ARX model with its order chosen by BIC, in training standard deviations.
ARX = {
    "actuator": 0.598,
    "ballbeam": 0.217,
    "drive": 1.063,
    "dryer": 0.130,
    "gas_furnace": 0.263,
    "flutter": 0.469,
}
# Training file and rows, test file, and the test outputs that may be used to find the state.
OFFICIAL = {
    "tanks": ("tanks_train", slice(None), "tanks_test", 50),
    "bouc_wen": ("boucwen_train", slice(8192, 16384), "boucwen_test_multisine", 0),
    "silverbox": ("silverbox_train", slice(16384), "silverbox_test_multisine", 50),
}
METHODS = ("variational", "frigola", "gpil", "pgas", "linear", "gp-narx", "constant")
DRAWS = 250  # a forecast; the default 1,000 changes only the Monte Carlo error


def read(folder: str | None, name: str) -> gp.Series:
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
    forecast = fit.forecast(len(future), history, future.u, draws=DRAWS, seed=seed)
    training = fit.data[0].y
    return {
        "free_run_rmse": np.sqrt(np.mean((forecast.mean - future.y) ** 2)),
        "farthest_draw_in_sds": np.abs(forecast.samples - training.mean()).max() / training.std(),
    }


def benchmark(folder: str | None, record: str, method: str, seed: int) -> dict:
    model, train, test = halves(folder, record)
    result = gp.compare(
        model, train, test, [method], seed=seed, baselines=False, stride=5, draws=DRAWS, threads=1
    )
    fit, scores = result.fits[method], result.table.loc[method]
    after_16 = free_run(fit, train.followed_by(test[:16]), test[16:], seed)
    return free_run(fit, train, test, seed) | {
        "free_run_rmse_after_16": after_16["free_run_rmse"],
        "rolling_rmse": scores["rmse"] / train.y.std(),
        "coverage_90": scores["coverage_90"],
        "coverage_90_recalibrated": scores["coverage_90_recalibrated"],
        "converged": fit.converged,
        "seconds": fit.seconds,
    }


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
    """Medians over seeds by method and record, and each method's figures over the records."""
    groups = table.groupby(["method", "record"], sort=False)
    by_record = groups.median(numeric_only=True).drop(columns="seed")
    by_record["farthest_draw_in_sds"] = groups["farthest_draw_in_sds"].max()
    by_record["worst_seed_over_median"] = groups["rolling_rmse"].max() / by_record["rolling_rmse"]
    by_record["over_arx"] = by_record["rolling_rmse"].div(pd.Series(ARX), level="record")
    overall = by_record.groupby("method", sort=False).agg(
        geometric_mean_over_arx=("over_arx", lambda ratios: np.exp(np.log(ratios).mean())),
        worst_over_arx=("over_arx", "max"),
        worst_seed_over_median=("worst_seed_over_median", "max"),
        coverage_error=("coverage_90", lambda covered: (covered - 0.9).abs().mean()),
        recalibrated_error=(
            "coverage_90_recalibrated",
            lambda covered: (covered - 0.9).abs().mean(),
        ),
        farthest_draw_in_sds=("farthest_draw_in_sds", "max"),
    )
    return by_record, overall


def main() -> None:
    given = common.arguments(__doc__, ("benchmarks", "official"), needs_data=True, methods=METHODS)
    folder = None if given.quick else str(given.data_dir)
    if "benchmarks" in given.parts:
        cells = {
            "folder": [folder],
            "record": list(ARX)[: 1 if given.quick else None],
            "method": given.methods,
            "seed": range(given.seeds),
        }
        by_record, overall = summarise(common.run(benchmark, cells, given))
        common.publish(by_record, "real_systems", given)
        common.publish(overall, "real_systems_overall", given)
    if "official" in given.parts:
        records = list(OFFICIAL)[: 1 if given.quick else None]
        cells = {"folder": [folder], "record": records, "method": ["variational", "linear"]}
        table = common.run(official, cells, given).set_index(["record", "method"])
        common.publish(table.drop(columns=["folder", "error"]), "official_tests", given)


if __name__ == "__main__":
    main()
