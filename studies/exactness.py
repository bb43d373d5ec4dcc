"""Whether pgas is exact, and whether the sparse model that it samples is close enough.

`sbc` is simulation-based calibration of every backend. `inducing` doubles the number of inducing
inputs, in one state and in four.
"""

import numpy as np

import gpssm_ppl as gp
from studies import common

METHODS = ("marginal", "variational", "frigola", "gpil", "pgas")
COUNTS = {"kink": (5, 10, 20, 40, 80), "bouc_wen": (5, 10, 20, 40)}
# Four-state pgas does not mix in a study's time, so the bound's posterior stands in for it.
PROBLEMS = {"kink": (1, 300, "pgas"), "bouc_wen": (4, 380, "variational")}


def with_inducing(system: str, count: int, seed: int, quick: bool) -> dict[str, float]:
    states, length, method = (1, 60, "variational") if quick else PROBLEMS[system]
    # At its usual rate, so few rows of Bouc-Wen are all but linear.
    run = gp.simulate(system, 2 * length, seed, **({"sample_rate": 750} if states > 1 else {}))
    train, test = run.data[:length], run.data[length:]
    result = gp.compare(
        gp.GPSSM(states, count), train, test, [method], 10, seed, baselines=False, draws=250
    )
    fit, scores = result.fits[method], result.table.loc[method]
    noises = fit.summary()["sd"]
    residual, process = (noises.filter(like=n).to_numpy() for n in ("residual", "process_noise"))
    return {
        "residual_share": np.mean(residual**2 / (residual**2 + process**2)),  # B / (B + Q)
        "rmse_in_sds": scores["rmse"] / train.y.std(),
        "nll": scores["nll"],
        "coverage_90": scores["coverage_90"],
        "converged": float(fit.converged),
        "seconds": fit.seconds,
    }


def main() -> None:
    given = common.arguments(__doc__, ("sbc", "inducing"), methods=METHODS)
    if "sbc" in given.parts:
        result = gp.sbc(
            gp.GPSSM(1, 8),
            given.methods,
            replicates=4 if given.quick else 200,
            cache=given.out / "cells",
            workers=given.workers,
        )
        common.publish(result.summary, "sbc_summary", given)
        common.publish(result.table["p_value"].unstack(0), "sbc_p_values", given)
        result.save_report(given.out / "sbc", overwrite=True)
    if "inducing" in given.parts:
        cells = [
            {"system": system, "count": count, "seed": seed, "quick": given.quick}
            for system, counts in ({"kink": [8]} if given.quick else COUNTS).items()
            for count in counts
            for seed in range(given.seeds)
        ]
        table = common.run(with_inducing, cells, given).drop(columns=["seed", "quick", "error"])
        common.publish(table.groupby(["system", "count"], sort=False).mean(), "inducing", given)


if __name__ == "__main__":
    main()
