"""Every backend on the kink system, over noise levels and lengths, scored at four levels.

The levels are forecasts, training states, the transition function and the two noises.
"""

import pandas as pd
from matplotlib.figure import Figure

import gpssm_ppl as gp
from studies import common

OBSERVATION_NOISES = [0.09, 0.28, 0.89]  # variances of about 0.008, 0.08 and 0.8
LENGTHS = [60, 240]
# The samplers get far less than their default budgets, so that the grid takes minutes.
OPTIONS = {
    "marginal": {},
    "variational": {},
    "frigola": {},
    "gpil": {},
    "pgas": {"chains": 2, "max_draws": 600},
    "nuts": {"chains": 2, "warmup": 200, "draws": 200, "max_tree_depth": 7},
}
AXES = ["length", "observation_noise", "backend"]
COLUMNS = {
    "forecast_nll": ("nll", "forecasts"),
    "forecast_coverage": ("coverage_90", "forecasts"),
    "state_coverage": ("coverage_90", "states"),
    "transition_coverage": ("coverage_90", "transition"),
    "transition_rmse": ("rmse", "transition"),
    "process_sd": ("estimate", "process_noise"),
    "process_sd_coverage": ("coverage_90", "process_noise"),
    "observation_sd": ("estimate", "observation_noise"),
    "converged": ("converged", "forecasts"),
    "seconds": ("seconds", "forecasts"),
}


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Coverage and convergence are means over seeds. The rest are medians."""
    columns = {}
    for name, (score, level) in COLUMNS.items():
        groups = table[table["level"] == level].groupby(AXES, sort=False)[score]
        columns[name] = groups.mean() if score in ("coverage_90", "converged") else groups.median()
    return pd.DataFrame(columns)


def figure(summary: pd.DataFrame, process_noise: float) -> Figure:
    """A row for each length. The dotted line is what an exact answer would be near."""
    ideals = dict.fromkeys(["forecast_coverage", "state_coverage", "transition_coverage"], 0.9)
    ideals["process_sd"] = process_noise
    lengths = summary.groupby("length")
    page = Figure((13, 3.2 * len(lengths)), layout="constrained")
    rows = page.subplots(len(lengths), len(ideals), squeeze=False, sharey="col")
    for axes, (length, part) in zip(rows, lengths, strict=True):
        for ax, (name, ideal) in zip(axes, ideals.items(), strict=True):
            for backend, values in part[name].groupby("backend", sort=False):
                noises = values.index.get_level_values("observation_noise")
                ax.plot(noises, values.array, "o-", label=backend, color=gp.plots.colour(backend))
            ax.axhline(ideal, color="black", linestyle=":")
            ax.set(title=f"{name.replace('_', ' ')}, {length} rows", xlabel="observation sd")
            ax.set(**({"yscale": "log"} if name == "process_sd" else {"ylim": (0, 1)}))
    rows[0, 0].legend(frameon=False)
    return page


def main() -> None:
    given = common.arguments(__doc__, methods=list(OPTIONS))
    size = 1 if given.quick else None
    vary = {"length": LENGTHS[:size], "observation_noise": OBSERVATION_NOISES[:size]}
    study = gp.run_study(
        {"system": "kink", "test_length": 20 if given.quick else 300, "vary": vary},
        gp.GPSSM(1, 8 if given.quick else 20),
        {name: (name, OPTIONS[name]) for name in given.methods},
        given.seeds,
        horizon=10,
        draws=250,
        cache=given.out / "cells",
        workers=given.workers,
    )
    study.save_report(given.out / "calibration", overwrite=True)
    if len(study.failures):
        raise SystemExit(f"Some cells failed:\n{study.failures.to_string()}")
    summary = summarise(study.table)
    common.publish(summary, "calibration", given)
    figure(summary, gp.systems.kink().process_noise).savefig(given.out / "calibration.png")


if __name__ == "__main__":
    main()
