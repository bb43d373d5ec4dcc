"""`run_study`: a grid of data × model × backend × seed, scored into one tidy table."""

import os
import time
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import pandas as pd

from gpssm_ppl.calibration.compare import check_method, compare, sequences_and_truth
from gpssm_ppl.calibration.holdout import plan_holdout
from gpssm_ppl.calibration.levels import calibration_levels
from gpssm_ppl.calibration.methods import (
    BASELINES,
    DEFAULT_BACKENDS,
    Backends,
    Method,
    labelled_methods,
)
from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.limits import check_count, check_memory, check_seed
from gpssm_ppl.fitting.bind import bind
from gpssm_ppl.fitting.run import ConvergenceWarning
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.runner.cells import attempts, check_cells, listed
from gpssm_ppl.runner.keys import cell_key
from gpssm_ppl.runner.study_data import Split, sources

FORECAST_SCORES = ["rmse", "nll", "crps", "joint_nll", "coverage_90", "width_90"]
SCORES = [*FORECAST_SCORES, "estimate", "truth"]
FILE_KEYS = ("data", "models", "backends", "seeds", "horizon", "stride", "draws")

_latest_binding: dict[str, tuple[GPSSM, float]] = {}


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """`table` has a row for each cell and level: forecasts, and the others if truth is known."""

    table: pd.DataFrame

    @property
    def axes(self) -> list[str]:
        """The columns that say which cell a row is of, apart from the seed."""
        return list(self.table.columns[: self.table.columns.get_loc("seed")])

    @property
    def cells(self) -> pd.DataFrame:
        """One row a cell: that of its forecasts."""
        return self.table[self.table["level"] == "forecasts"]

    @property
    def failures(self) -> pd.DataFrame:
        """Each cell that failed, with its error."""
        return self.cells.loc[self.cells["error"] != "", [*self.axes, "seed", "error"]]

    def summary(self, level: str = "forecasts") -> pd.DataFrame:
        """Mean scores over the seeds at one level, and how many seeds ran, failed or fell short."""
        if level not in (levels := list(self.table["level"].unique())):
            raise ValueError(f"This study has the levels {', '.join(levels)}, not {level!r}.")
        rows = self.table[self.table["level"] == level]
        failed = rows["error"] != ""
        counts = {"seeds": 1, "failed": failed, "not_converged": ~failed & ~rows["converged"]}
        groups = rows.assign(**counts).groupby(self.axes, sort=False, dropna=False)
        means = groups[[*SCORES, "seconds"]].mean().dropna(axis=1, how="all")
        return pd.concat([means, groups[list(counts)].sum()], axis=1)

    def save_report(self, folder: FilePath, overwrite: bool = False) -> Path:
        """Write report.html and study.csv. Returns the page's path."""
        from gpssm_ppl.reporting.study_report import save_study

        return save_study(self, folder, overwrite)

    def __repr__(self) -> str:
        brief = self.summary().filter(["rmse", "nll", "coverage_90", "failed", "not_converged"])
        table = brief.to_string(float_format="{:.3g}".format, na_rep="")
        errors = [f"Failed: {error}" for error in self.failures["error"].unique()]
        return "\n".join(
            [f"Study of {len(self.cells)} cells; mean forecast scores", table, *errors]
        )


def run_study(
    data: Any,
    models: Any = None,
    backends: Backends | None = None,
    seeds: int | Iterable[int] | None = None,
    *,
    horizon: int | None = None,
    stride: int | None = None,
    draws: int | None = None,
    cache: FilePath | None = None,
    workers: int | None = None,
    cluster: str | None = None,
) -> Study:
    """Fit and score every combination of data, model, backend and seed.

    Args:
        data: The path of a TOML file that holds these arguments, which those given here replace.
            Otherwise {label: entry}, a list of entries or one. An entry is a system or its name,
            a Series, (train, test), or a dict of settings with "system", "file" or "series".
        models: A GPSSM or a dict of its settings, or {label: either}. By default the data's own
            number of states if that is known, and else one for each output.
        backends: As for `compare`. Baselines run only if they are named.
        seeds: A list, or a count from 0. Each seeds the fit, the forecasts and simulated data.
        horizon, stride, draws: As for `compare`.
        cache, workers, cluster: As for `run_cells`.
    """
    from_file = isinstance(data, os.PathLike) or (isinstance(data, str) and data.endswith(".toml"))
    settings = _read_file(Path(data)) if from_file else {"data": data}
    given = zip(FILE_KEYS[1:], (models, backends, seeds, horizon, stride, draws), strict=True)
    settings |= {name: value for name, value in given if value is not None}
    names, cells = _plan(**settings)
    rows = [
        name | row | {"error": attempt.error}
        for name, attempt in zip(
            names, attempts(_score, cells, cache, workers, cluster), strict=True
        )
        for row in attempt.result or [{"level": "forecasts", "converged": False}]
    ]
    varied = dict.fromkeys(key for name in names for key in list(name)[1:-3])
    axes = ["data", *varied, "model", "backend", "seed", "level"]
    study = Study(pd.DataFrame(rows, columns=[*axes, *SCORES, "seconds", "converged", "error"]))
    if len(errors := study.failures["error"]):
        message = f"{len(errors)} of {len(cells)} cells failed, the first with {errors.iloc[0]}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return study


def _read_file(path: Path) -> dict[str, Any]:
    """The file's settings, with data files found from its folder."""
    settings = tomllib.loads(path.read_text("utf-8-sig"))
    if unknown := [key for key in settings if key not in FILE_KEYS]:
        raise ValueError(f"{path} has the unknown key {unknown[0]!r}. Use {', '.join(FILE_KEYS)}.")
    if "data" not in settings:
        raise ValueError(f'{path} names no data. Add a line such as data = "kink".')

    def anchored(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: anchored(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [anchored(item, key) for item in value]
        return str(path.parent / Path(value).expanduser()) if key == "file" else value

    settings["data"] = anchored(settings["data"])
    if isinstance(settings.get("backends"), dict):
        settings["backends"] = {
            label: (entry.pop("backend", label), entry) if isinstance(entry, dict) else entry
            for label, entry in settings["backends"].items()
        }
    return settings


def _plan(
    data: Any,
    models: Any = None,
    backends: Backends = DEFAULT_BACKENDS,
    seeds: Any = 1,
    horizon: int = 30,
    stride: int | None = None,
    draws: int = 1000,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Each cell's place in the table and its settings, checked before anything runs."""
    counted = isinstance(seeds, Integral) or not isinstance(seeds, Iterable)
    seeds = list(map(check_seed, listed(range(check_seed(seeds)) if counted else seeds, "fits")))
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"There must be at least one seed, and none twice, not {seeds}.")
    methods, names, cells = labelled_methods(backends, baselines=False), [], []
    scoring = {"horizon": horizon, "stride": stride, "draws": check_count("draws", draws, 2)}
    points = sources(data)
    check_cells(len(points) * len(seeds) * len(methods) * len(_labelled(models)), "fits")
    for done, source in enumerate(points):
        # The data sets to come are taken to be as large as this one.
        check_memory("The study's data", source.size(seeds) * (len(points) - done))
        varied = {k: v if pd.api.types.is_scalar(v) else str(v) for k, v in source.varied.items()}
        for seed, split in zip(seeds, source.splits(seeds), strict=True):
            train = sequences_and_truth(split.train)[0]
            plan_holdout(
                train, sequences_and_truth(split.test)[0], horizon, stride, split.continues
            )
            for name, model in _models(models, split).items():
                for label, method in methods.items():
                    check_method(model, train, method, seed)
                    place = {"model": name, "backend": label, "seed": seed}
                    names.append({"data": source.label} | varied | place)
                    cell = {"split": split, "model": model, "method": method, "seed": seed}
                    cells.append(cell | scoring)
    return names, cells


def _labelled(models: Any) -> Mapping[str, Any]:
    labelled = isinstance(models, Mapping) and models and "priors" not in models
    if labelled and all(isinstance(entry, GPSSM | Mapping) for entry in models.values()):
        return models
    return {"default": {} if models is None else models}


def _models(models: Any, split: Split) -> dict[str, GPSSM]:
    sequences, truth = sequences_and_truth(split.train)
    size = truth[0].system.state_dim if truth else len(sequences[0].output_names)
    default: Any = {"state_dim": size}
    try:
        return {
            label: entry if isinstance(entry, GPSSM) else GPSSM(**default | dict(entry))
            for label, entry in _labelled(models).items()
        }
    except TypeError as error:
        raise ValueError(f"A model must be a GPSSM or a dict of its settings: {error}") from None


def _bound(model: GPSSM, split: Split) -> tuple[GPSSM, float]:
    """`bind` is deterministic, so all backends get one binding. Neighbouring cells reuse it."""
    train = sequences_and_truth(split.train)[0]
    if (key := cell_key(model, train)) not in _latest_binding:
        _latest_binding.clear()
        began = time.perf_counter()
        _latest_binding[key] = bind(model, train), time.perf_counter() - began
    return _latest_binding[key]


def _score(split: Split, model: GPSSM, method: Method, seed: int, **scoring: Any) -> list[dict]:
    """One cell's rows."""
    start_seconds = 0.0
    if method.backend not in BASELINES and not model.binding:
        model, start_seconds = _bound(model, split)
    entry = {"cell": (method.backend, method.options | {"method": method.forecast})}
    settings: Any = scoring | {"baselines": False, "continues": split.continues, "threads": 1}
    with warnings.catch_warnings():  # the table says both
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "cell has no scores")
        result = compare(model, split.train, split.test, entry, seed=seed, **settings)
    if error := result.outcomes["cell"].error:
        raise error
    fit, rows = result.fits["cell"], {"forecasts": result.table.loc["cell", FORECAST_SCORES]}
    if result.truth:
        rows |= dict(calibration_levels(fit, result.truth).iterrows())
    status = {"seconds": fit.seconds + start_seconds, "converged": fit.converged}
    return [{"level": level} | dict(scores) | status for level, scores in rows.items()]
