"""A fitted model, as users hold it. Everything here is in the data's units."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from gpssm_ppl.data.files import FilePath
from gpssm_ppl.data.limits import check_count, check_memory, check_seed
from gpssm_ppl.data.series import Data, Series, as_sequences
from gpssm_ppl.fitting import arguments, summaries
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.inference.smoothers import SMOOTHERS
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import Gaussian
from gpssm_ppl.numerics.runtime import in_float64
from gpssm_ppl.prediction import recalibration
from gpssm_ppl.prediction.filtering import filtered_draws
from gpssm_ppl.prediction.forecast import Forecast
from gpssm_ppl.prediction.forecaster import Forecaster
from gpssm_ppl.prediction.functions import function_draws

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, repr=False)
class Fit:
    """One backend's posterior, and the data that it came from."""

    backend: str
    posterior: Posterior
    data: tuple[Series, ...]
    seconds: float

    @property
    def model(self) -> GPSSM:
        return self.posterior.model

    @property
    def converged(self) -> bool:
        return self.posterior.converged

    @property
    def iterations(self) -> int:
        return self.posterior.iterations

    @property
    def objective_trace(self) -> np.ndarray:
        return self.posterior.objective_trace

    @property
    def diagnostics(self) -> dict[str, Any]:
        return self.posterior.diagnostics

    @in_float64
    def forecast(
        self,
        horizon: int,
        history: Series | None = None,
        inputs: Any = None,
        *,
        method: str = "sample",
        draws: int = 1000,
        seed: int = 0,
        recalibrate: bool = False,
    ) -> Forecast:
        """The `horizon` rows that follow `history`, which is the training series unless given.

        Row t of `inputs` belongs to row t of the forecast, and so first affects row t + 1.
        `method` is "sample" (one draw of f along each trajectory), "moments" (moment matching)
        or "bound" (Cundy's rule, which is too narrow by construction). With `recalibrate`, each
        step is widened or narrowed by the errors of backtests on the end of the history.
        """
        history = self._one_series(history, "history")
        horizon = check_count("horizon", horizon)
        future = arguments.future_inputs(inputs, history, horizon)
        forecaster = Forecaster(self.posterior, method, draws, check_seed(seed))
        if recalibrate:
            return recalibration.recalibrated_forecast(forecaster, history, future)
        forecast, one_step_pits = forecaster.forecast(history, future)
        if failure := recalibration.interval_failure(one_step_pits, history.output_names):
            warnings.warn(failure, recalibration.CalibrationWarning, stacklevel=3)
        return forecast

    def rolling_forecasts(
        self,
        data: Series,
        origins: Sequence[int],
        horizon: int,
        *,
        method: str = "sample",
        draws: int = 1000,
        seed: int = 0,
    ) -> Iterator[Forecast]:
        """For each origin, a forecast of `data[origin : origin + horizon]` from the rows before."""
        data = self._one_series(data, "data")
        origins = [int(origin) for origin in origins]
        if not origins or min(origins) < 1 or max(origins) >= len(data):
            raise ValueError(f"origins must be row numbers from 1 to {len(data) - 1}.")
        forecaster = in_float64(Forecaster)(self.posterior, method, draws, check_seed(seed))
        forecasts = forecaster.rolling(data, origins, check_count("horizon", horizon))
        return (in_float64(next)(forecasts) for _ in origins)

    @in_float64
    def simulate(
        self, inputs: Any, initial_state: Any = None, *, draws: int = 1000, seed: int = 0
    ) -> Forecast:
        """The response to `inputs`, or a run of that many steps if the model has none.

        Row 0 measures the first state, which is drawn from its prior unless given.
        """
        like = self.data[0]
        u, index = arguments.simulation_inputs(inputs, like)
        forecaster = Forecaster(self.posterior, "sample", draws, check_seed(seed))
        states = jax.device_get(forecaster.systems.initial)
        if initial_state is not None:
            x = arguments.points(
                np.reshape(initial_state, (1, -1)), self.model.state_dim, "initial_state"
            )
            mean = self.model.binding.scaling.x.standardise(x) + 0 * states.mean
            states = Gaussian(mean, 0 * states.cov)
        samples, mean, sd = forecaster.run(states, forecaster.drives(u), 0, at_first=True)
        return Forecast(samples, mean, sd, index, like.output_names)

    @in_float64
    def states(self, data: Data | None = None, *, draws: int = 200, seed: int = 0) -> np.ndarray:
        """(draw, time, state) paths for new data, by the backend's own smoother.

        With no data, the draws of the training states that the fit made. Sequences lie end to end.
        """
        if data is None:
            return self.posterior.states.reshape(-1, *self.posterior.states.shape[2:])
        batch = self._batch(data, draws).padded()
        key = jax.random.key(check_seed(seed))
        paths = SMOOTHERS[self.posterior.smoother](self.posterior, batch, draws, key)
        if not np.isfinite(paths).all():
            raise FloatingPointError("The smoother diverged: the model explodes on these data.")
        return self.model.binding.scaling.x.restore(paths)

    @in_float64
    def filter(self, data: Data | None = None, *, draws: int = 200, seed: int = 0) -> np.ndarray:
        """(draw, time, state) draws of each state, given only the outputs up to its time."""
        batch = self._batch(self.data if data is None else data, draws)
        forecaster = Forecaster(self.posterior, "sample", 1000, check_seed(seed))
        rng = np.random.default_rng([seed, 0])
        paths = filtered_draws(forecaster.rule, forecaster.systems, batch, draws, rng)
        return self.model.binding.scaling.x.restore(paths)

    @in_float64
    def transition(self, x: Any, u: Any = None, *, draws: int = 1000, seed: int = 0) -> np.ndarray:
        """(draw, point, state) draws of f at (point, state) `x`, without process noise.

        `u` is one row or one for each point. Earlier inputs follow it in further columns, or are
        taken to equal it.
        """
        states = arguments.points(x, self.model.state_dim, "x")
        inputs = arguments.point_inputs(u, self.data[0], len(states), self.model.input_lags)
        return function_draws(self.posterior, "transition", states, inputs, draws, check_seed(seed))

    @in_float64
    def emission(self, x: Any, *, draws: int = 1000, seed: int = 0) -> np.ndarray:
        """(draw, point, output) draws of g at `x`, without observation noise."""
        states = arguments.points(x, self.model.state_dim, "x")
        return function_draws(self.posterior, "emission", states, None, draws, check_seed(seed))

    @in_float64
    def summary(self) -> pd.DataFrame:
        """The noises, with 90% intervals where they were sampled, and √B beside √Q."""
        return summaries.noise_table(self.posterior, self.data)

    @in_float64
    def dependencies(self) -> pd.DataFrame:
        """How far each state's next value moves with each state and input, linearly and not."""
        return summaries.dependency_table(self.posterior, self.data)

    @in_float64
    def to_arviz(self) -> "xr.DataTree":
        """The posterior, its sampler statistics and the data, for ArviZ."""
        return summaries.arviz_tree(self.backend, self.posterior, self.data)

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write a netCDF file that `load` reads. It holds the training data too."""
        from gpssm_ppl.fitting.saving import save  # xarray is slow to import

        save(self, path, overwrite)

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self.summary().to_string(float_format='{:.3g}'.format)}"

    def _repr_html_(self) -> str:
        noises = self.summary().to_html(float_format="{:.3g}".format)
        return f'<div class="mathjax_ignore"><p>{escape(self._headline())}</p>{noises}</div>'

    def _headline(self) -> str:
        status = "converged" if self.converged else "NOT converged"
        effort = f" after {self.iterations} iterations" * bool(self.iterations)
        rows = sum(map(len, self.data))
        line = f"Fit by {self.backend} to {rows} rows: {status}{effort}, {self.seconds:.1f} s"
        why = self.diagnostics.get("stopped")
        return f"{line}\n(It stopped because {why}.)" if why else line

    def _one_series(self, data: Data | None, name: str) -> Series:
        sequences = as_sequences(self.data if data is None else data)
        if len(sequences) > 1:
            raise ValueError(f"{name} must be one Series: say which of the sequences to continue.")
        return arguments.with_columns_of(sequences[0], self.data[0])

    def _batch(self, data: Data, draws: int) -> Batch:
        sequences = [arguments.with_columns_of(s, self.data[0]) for s in as_sequences(data)]
        rows = sum(map(len, sequences))
        entries = check_count("draws", draws) * rows * self.model.state_dim
        check_memory(f"{draws:,} draws of {rows:,} states", 24 * entries)
        return self.model.prepare(sequences)[1]
