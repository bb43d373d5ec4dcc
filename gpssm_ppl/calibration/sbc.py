"""Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman 2018).

Draw θ from the prior, data from θ, and L draws from a backend's posterior. If that posterior is
exact, θ is exchangeable with the draws, and its rank among them is uniform on 0, …, L. This holds
only if the model that is fitted is the model that was drawn from, so its constants (scaling,
inducing inputs, the centre of the linear mean's prior) are settled before any data exist.

Draws of the prior itself would pass for any function of θ alone. So log p(y | x, θ) is ranked too,
which only draws that have seen the data can match (Modrák et al. 2025).
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpyro import handlers

from gpssm_ppl.calibration import bands
from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.series import Series
from gpssm_ppl.fitting.result import Fit
from gpssm_ppl.fitting.run import ConvergenceWarning, fit
from gpssm_ppl.fitting.summaries import labels, scalars
from gpssm_ppl.inference.posterior import SYSTEMS, Posterior
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.runtime import in_float64
from gpssm_ppl.prediction.outputs import output_draws

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHIFTS = ("feedthrough", "offset_spread")
POINTS = (-1.0, 0.0, 1.0)  # f is ranked where every standardised state has one of these values


@dataclass(frozen=True, repr=False, eq=False)
class SBC:
    """The ranks of the true values, and whether they are uniform.

    Attributes:
        ranks: By backend and replicate, with a column for each quantity. Failed fits have no row.
        fits: By backend and replicate: `converged`, `seconds` and `error`.
        draws: Ranks run from 0 to this.
        alpha: The chance, at most, that an exact backend fails on any quantity.
    """

    ranks: pd.DataFrame
    fits: pd.DataFrame
    draws: int
    alpha: float

    @property
    def threshold(self) -> float:
        """A quantity passes if its p-value is above this: Bonferroni's share of `alpha`."""
        return self.alpha / max(self.ranks.shape[1], 1)

    @cached_property
    def table(self) -> pd.DataFrame:
        """By backend and quantity. A `mean_rank` near 0 means that the backend guesses too high."""
        rows = []
        for label, group in self.ranks.groupby("backend", sort=False):
            for quantity, ranks in group.items():
                p_value = bands.p_value(ranks.to_numpy(), self.draws + 1)
                mean_rank = ranks.mean() / self.draws
                rows.append((label, quantity, mean_rank, p_value, p_value > self.threshold))
        columns = ["backend", "quantity", "mean_rank", "p_value", "passed"]
        return pd.DataFrame(rows, columns=columns).set_index(columns[:2])

    @cached_property
    def summary(self) -> pd.DataFrame:
        """By backend. One passes if every quantity does and no fit failed."""
        failed = self.fits["error"] != ""
        counts = {
            "replicates": 1,
            "failed": failed,
            "not_converged": ~failed & ~self.fits.converged,
        }
        summary = pd.DataFrame(counts).groupby("backend", sort=False).sum()
        rejected = self.table["passed"].eq(False).groupby("backend").sum()
        summary["quantities_rejected"] = rejected.reindex(summary.index, fill_value=0)
        return summary.assign(passed=(summary["quantities_rejected"] + summary["failed"]) == 0)

    def plot(self) -> "Figure":
        """Each quantity's rank ECDF less the uniform one, with the band that decides its test."""
        from gpssm_ppl.reporting.ranks import plot_ranks

        return plot_ranks(self)

    def save_report(self, folder: FilePath, overwrite: bool = False) -> Path:
        """Write report.html, sbc.csv and ranks.csv. Returns the page's path."""
        from gpssm_ppl.reporting.study_report import save_sbc

        return save_sbc(self, folder, overwrite)

    def __repr__(self) -> str:
        rejected = self.table[self.table["passed"].eq(False)].reset_index()
        lines = [
            f"{label} fails on {', '.join(rows['quantity'])}"
            for label, rows in rejected.groupby("backend", sort=False)
        ]
        lines += [f"A fit failed: {error}" for error in self.fits["error"].unique() if error]
        return "\n".join(["Simulation-based calibration", self.summary.to_string(), *lines])


def _blank_series(model: GPSSM, length: int, rng: np.random.Generator) -> Series:
    """White noise in the model's units: its inputs are kept, and its outputs only give a shape."""
    y, u, _ = (
        units.restore(rng.standard_normal((length, len(units.scale))))
        for units in model.binding.scaling
    )
    return Series(y, u)


@jax.jit
def _prior_draw(model: GPSSM, batch: Batch, key: Array) -> dict[str, Array]:
    trace = handlers.trace(handlers.seed(model, key)).get_trace(batch, observe=False)
    return {name: site["value"] for name, site in trace.items()}


@in_float64
def draw_truth(model: GPSSM, length: int, rng: np.random.Generator) -> Fit:
    """One draw from the prior, as a fit that holds its data and only the true values."""
    blank = _blank_series(model, length, rng)
    key = jax.random.key(rng.integers(2**63))
    sites = jax.device_get(_prior_draw(model, model.prepare(blank)[1], key))
    posterior = Posterior.from_samples(model, {name: a[None] for name, a in sites.items()})
    return Fit("truth", posterior, (Series(sites["y"], blank.u),), 0.0)


def _quantities(fitted: Fit, seed: int, draws: int) -> dict[str, np.ndarray]:
    """The draws of each scalar that is ranked.

    Draws of f include its residual of variance B. The truth goes through here too, so its f does.
    """
    model, names = fitted.model, labels(fitted.posterior, fitted.data)
    found: dict[str, np.ndarray] = {}
    for name, site in model.sites().items():
        # The linear mean shows in f, and a learned readout is known only up to the states' signs.
        if site.is_free and (site.role not in ("linear mean", "readout") or name in SHIFTS):
            found |= scalars(name, site.dims, fitted.posterior.sites[name], names)
    densities = output_draws(fitted.posterior, fitted.data)[1].log_likelihood
    found["log_likelihood"] = densities.sum((1, 2))
    scaling, states = model.binding.scaling, fitted.states()
    points = scaling.x.restore(np.array(POINTS)[:, None])
    count = -(-draws // SYSTEMS) * SYSTEMS  # whole blocks are spread evenly over the chains
    f = fitted.transition(points, scaling.u.center[None], draws=count, seed=seed)
    last = states.shape[1] - 1
    for column, name in enumerate(names["state"]):
        found |= {f"{name}[t={t}]": states[:, t, column] for t in (0, last // 2, last)}
        found |= {f"f({at:g})[{name}]": f[:, row, column] for row, at in enumerate(POINTS)}
    return found


def rank(truth: float, values: np.ndarray, draws: int, rng: np.random.Generator) -> int:
    """The rank among `draws` evenly spaced values, with ties broken at random.

    A point estimate counts as that many equal draws.
    """
    if 1 < len(values) < draws:
        raise ValueError(f"The fit has {len(values)} draws, and ranks need {draws}. Lower draws.")
    thinned = values[np.arange(draws) * len(values) // draws]
    return int((thinned < truth).sum() + rng.integers((thinned == truth).sum() + 1))


def rank_replicate(
    model: GPSSM, backend: str, options: dict, length: int, draws: int, seed: int, replicate: int
) -> dict[str, Any]:
    rng = np.random.default_rng([seed, replicate])
    truth = draw_truth(model, length, rng)
    for_fit, for_truth, for_draws = map(int, rng.integers(2**63, size=3))
    with warnings.catch_warnings():  # the result counts them
        warnings.simplefilter("ignore", ConvergenceWarning)
        fitted = fit(model, truth.data, backend, seed=for_fit, **options)
    true, inferred = _quantities(truth, for_truth, 1), _quantities(fitted, for_draws, draws)
    ranks = {name: rank(true[name][0], inferred[name], draws, rng) for name in true}
    return {"ranks": ranks, "converged": fitted.converged}
