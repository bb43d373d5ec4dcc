"""`sbc`: the replicates of a simulation-based calibration, run as cells."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from gpssm_ppl.calibration.methods import BASELINES, Backends, labelled_methods
from gpssm_ppl.calibration.sbc import SBC, draw_truth, rank_replicate
from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.limits import check_count, check_seed
from gpssm_ppl.data.series import MIN_OBSERVED_ROWS
from gpssm_ppl.fitting.bind import as_model
from gpssm_ppl.fitting.run import check_fit
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.runner.cells import attempts, check_cells


def sbc(
    model: GPSSM,
    backends: Backends,
    *,
    replicates: int = 200,
    length: int = 50,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    outputs: int = 1,
    inputs: int = 0,
    draws: int = 49,
    alpha: float = 0.05,
    cache: FilePath | None = None,
    workers: int | None = None,
    cluster: str | None = None,
) -> SBC:
    """Fit data drawn from the model's own prior, and rank the truth among each backend's draws.

    Args:
        model: An unbound model gets its data-free constants. A bound one keeps its own.
        backends: A name, names, or {label: (name, options)}. All see the same data.
        replicates, length: How many series are drawn, and of how many rows.
        options: Options for every backend named.
        outputs, inputs: How many an unbound model has. Inputs are white noise.
        draws: Posterior draws are thinned to this many. Keep it below a sampler's ESS.
        alpha: The chance, at most, that an exact backend fails on any quantity.
        cache, workers, cluster: As for `run_cells`.
    """
    if not callable(model):
        raise ValueError(f"model must be a GPSSM, got {type(model).__name__}.")
    model = as_model(model)
    for name, count, least in (
        ("replicates", replicates, 2),
        ("length", length, MIN_OBSERVED_ROWS),
    ):
        if not isinstance(count, Integral) or count < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}.")
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha!r}.")
    if not model.binding:
        model = model.data_free(check_count("outputs", outputs), check_count("inputs", inputs, 0))
    model = model.replace(start=None, rivals=())
    shared = {"model": model, "length": check_count("rows", length), "seed": check_seed(seed)}
    shared["draws"] = check_count("draws", draws)
    example, cells = draw_truth(model, length, np.random.default_rng(0)).data, {}
    methods = labelled_methods(backends, baselines=False)
    check_cells(int(replicates) * len(methods), "fits")
    for label, method in methods.items():
        if method.backend in BASELINES:
            raise ValueError(f"{method.backend!r} is a baseline: it does not fit this model.")
        chosen = {"backend": method.backend, "options": dict(options or {}) | method.options}
        check_fit(model, example, method.backend, seed, chosen["options"])
        cells |= {(label, n): shared | chosen | {"replicate": n} for n in range(replicates)}
    found = attempts(rank_replicate, list(cells.values()), cache, workers, cluster)
    index = pd.MultiIndex.from_tuples(cells, names=["backend", "replicate"])
    fits = pd.DataFrame(
        [(not o.error and o.result["converged"], o.seconds, o.error) for o in found],
        index,
        ["converged", "seconds", "error"],
    )
    ranks = [attempt.result["ranks"] for attempt in found if not attempt.error]
    return SBC(pd.DataFrame(ranks, index[fits["error"] == ""]), fits, draws, alpha)
