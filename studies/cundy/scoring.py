"""Cundy's way of testing: fresh sequences, whose first five rows only find the state."""

from collections.abc import Sequence

import pandas as pd

import gpssm_ppl as gp

DRAWS = 250
SCORES = ["rmse", "nll", "joint_nll", "coverage_90"]
BOUND = "variational, bound"  # his own forecast, eqs. 4.13-4.18
OPTIONS = {"pgas": {"chains": 2, "max_draws": 300}, "frigola": {"chains": 2}}


def contest(
    model: gp.GPSSM,
    train: list[gp.Series],
    test: list[gp.Series],
    methods: Sequence[str],
    horizon: int,
    seed: int,
    stride: int = 5,
) -> gp.Comparison:
    """The named backends and baselines. A failure of any is raised."""
    entries = {
        name: ("variational", {"method": "bound"})
        if name == BOUND
        else (name, OPTIONS.get(name, {}))
        for name in methods
    }
    settings = {"baselines": False, "continues": False, "draws": DRAWS, "threads": 1}
    result = gp.compare(model, train, test, entries, horizon, seed, stride=stride, **settings)
    if result.failures:
        raise RuntimeError(result.failures)
    return result


def score_rows(result: gp.Comparison) -> pd.DataFrame:
    return result.table[[*SCORES, "converged"]].rename_axis("method").reset_index()
