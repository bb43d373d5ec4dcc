"""A forecast, as users hold it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, ndtr

from gpssm_ppl.data.series import Series

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Forecast:
    """Draws of future outputs, and their density, in the data's units with observation noise.

    The density of each value is an equal mixture of Gaussians, one for each draw.
    """

    samples: np.ndarray  # (draw, time, output)
    component_mean: np.ndarray  # (draw, time, output)
    component_sd: np.ndarray  # (draw, time, output)
    index: pd.Index
    output_names: tuple[str, ...]
    history: Series | None = None
    # Of rolling forecasts: log p(the outputs that followed, up to each time | the history).
    joint_log_density: np.ndarray | None = None

    @property
    def mean(self) -> np.ndarray:
        return self.samples.mean(0)

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.component_mean.var(0) + (self.component_sd**2).mean(0))

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval that holds `level` of the draws, as (lower, upper)."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")
        tails = [(1 - level) / 2, (1 + level) / 2]
        lower, upper = np.quantile(self.samples, tails, axis=0, method="hazen")
        return lower, upper

    def _errors(self, y: Any) -> np.ndarray:
        y = np.asarray(y, float)
        if y.shape != self.samples.shape[1:] and (*y.shape, 1) != self.samples.shape[1:]:
            raise ValueError(f"y has shape {y.shape}, but the forecast has {self.mean.shape}.")
        return (y.reshape(self.samples.shape[1:]) - self.component_mean) / self.component_sd

    def log_density(self, y: Any) -> np.ndarray:
        """The log predictive density of each (time, output) value; NaN where y is missing."""
        terms = -(self._errors(y) ** 2) / 2 - np.log(self.component_sd * np.sqrt(2 * np.pi))
        return logsumexp(terms, 0, b=1 / len(terms))

    def pit(self, y: Any) -> np.ndarray:
        """The predictive probability of falling below each value; NaN where y is missing."""
        return ndtr(self._errors(y)).mean(0)

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """One row a time, with `<output>_mean`, `_lower` and `_upper` columns."""
        parts = dict(
            zip(("mean", "lower", "upper"), (self.mean, *self.interval(level)), strict=True)
        )
        columns = {
            f"{name}_{part}": values[:, column]
            for column, name in enumerate(self.output_names)
            for part, values in parts.items()
        }
        return pd.DataFrame(columns, self.index)

    def plot(self, ax: "Axes | None" = None, **options: Any) -> "Axes":
        """The fan of one output after the end of its history. See `plots.plot_forecast`."""
        from gpssm_ppl.reporting.plots import plot_forecast

        return plot_forecast(self, ax, **options)

    def __repr__(self) -> str:
        draws, steps, _ = self.samples.shape
        return f"Forecast({steps} steps, {draws} draws; 90% intervals)\n{self.to_frame()}"
