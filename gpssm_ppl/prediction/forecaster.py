"""Forecasts from any posterior: filter the history under each system, then run it forward.

The model is held fixed. New outputs move the state, and never f or the hyperparameters.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy.special import logsumexp, ndtr

from gpssm_ppl.data.limits import check_count, check_memory
from gpssm_ppl.data.series import Series
from gpssm_ppl.inference.gaussian_filter import Rule, bound_moments, exact_moments, quadrature
from gpssm_ppl.inference.posterior import SYSTEMS, Posterior, has_closed_form, require_closed_form
from gpssm_ppl.inference.smoothers import variational_chain
from gpssm_ppl.models.batch import Batch, lagged
from gpssm_ppl.models.state_space import Gaussian, StateSpace
from gpssm_ppl.numerics.linalg import diagonal
from gpssm_ppl.numerics.progress import report
from gpssm_ppl.numerics.runtime import compiled
from gpssm_ppl.prediction.filtering import at_times, filter_chunks
from gpssm_ppl.prediction.forecast import Forecast
from gpssm_ppl.prediction.trajectories import Paths, advance_moments, advance_samples, begin

METHODS = ("sample", "moments", "bound")
MOMENT_SYSTEMS = 20  # draws of a sampler's hyperparameters under the Gaussian methods
MEMORY = 1000  # observed rows of history that the filter reads before the first origin


@compiled(static_argnames="rule")
def _step(
    rule: Rule | None, systems: StateSpace, paths: Paths, drive: Array, noise: Array, moves: Array
) -> tuple[Paths, Array]:
    """The next states, unless not `moves`, and their outputs' draws, means and sds."""
    advance = advance_samples if rule is None else partial(advance_moments, rule)

    def one(system: StateSpace, paths: Paths, noise: Array) -> tuple[Paths, Array]:
        for_state, for_output = jnp.split(_mirrored(noise), [3 * system.state_dim], -1)
        moved = advance(system.transition, paths, drive, for_state)
        paths = jax.tree.map(partial(jnp.where, moves), moved, paths)
        value, (mean, cov) = advance(system.emission, paths, jnp.zeros(0), for_output)
        return paths, jnp.stack([value, mean, jnp.sqrt(diagonal(cov))])

    return jax.vmap(one, out_axes=(0, 2))(systems, paths, noise)


@compiled
def _begin(states: Gaussian, noise: Array) -> Paths:
    return jax.vmap(lambda state, shocks: begin(state, _mirrored(shocks)))(states, noise)


def _mirrored(noise: Array) -> Array:
    """Antithetic pairs, which make the mean of the draws exact on a linear model."""
    return jnp.concatenate([noise, -noise])


class Forecaster:
    """A posterior's systems and filter, set up for one method."""

    def __init__(self, posterior: Posterior, method: str, draws: int, seed: int) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
        self.posterior, self.model = posterior, posterior.model
        self.method, self.seed = method, seed
        self.draws = check_count("draws", draws)
        pairs = -(-self.draws // 2)
        self.rule: Rule = exact_moments if has_closed_form(self.model) else quadrature
        if method == "sample":
            rng = np.random.default_rng(seed)
            self.systems = posterior.systems(min(pairs, SYSTEMS), rng)
            self.rule = self.rule if posterior.redraw_f else quadrature
        else:
            self.systems = posterior.marginal_systems(min(pairs, MOMENT_SYSTEMS))
        if method == "bound":
            require_closed_form(self.model, 'method="bound"')
            self.rule = bound_moments
        self.count = len(self.systems.initial.mean)
        self.pairs = -(-pairs // self.count)

    def run(
        self, states: Gaussian, drives: np.ndarray, stream: int, *, at_first: bool = False
    ) -> list[np.ndarray]:
        """Samples, component means and sds. With `at_first`, row 0 measures `states` themselves."""
        units = self.model.binding.scaling.y
        size, outputs = self.model.state_dim, len(units.scale)
        check_memory(
            f"{self.draws:,} draws of {len(drives):,} steps",
            48 * self.draws * len(drives) * outputs,
        )
        rng = np.random.default_rng([self.seed, stream])
        paths = _begin(states, rng.standard_normal((self.count, self.pairs, size)))
        rule = None if self.method == "sample" else self.rule
        rows = np.empty((3, self.draws, len(drives), outputs))
        for time, drive in enumerate(drives):
            noise = rng.standard_normal((self.count, self.pairs, 5 * size + outputs))
            paths, row = _step(rule, self.systems, paths, drive, noise, time > 0 or not at_first)
            rows[:, :, time] = np.asarray(row).reshape(3, -1, outputs)[:, : self.draws]
        if not np.isfinite(rows).all():
            raise FloatingPointError("The forecast overflowed: the model's mean function explodes.")
        rows *= units.scale
        rows[:2] += units.center
        return list(rows)

    def drives(self, inputs: np.ndarray) -> np.ndarray:
        return lagged(self.model.binding.scaling.u.standardise(inputs), self.model.input_lags)

    def _filter(self, batch: Batch, origins: Sequence[int]) -> tuple[dict, np.ndarray, np.ndarray]:
        """States before each origin, each system's running log-likelihood, and one-step PITs."""
        seen = np.flatnonzero(batch.observed[: min(origins)].any(-1))
        skip = seen[-MEMORY] if len(seen) > MEMORY else 0
        rows = batch.rows(slice(skip, None))._replace(first=np.arange(len(batch.y) - skip) == 0)
        states, wanted, done = {}, set(origins), skip
        scores, pits = [np.zeros((self.count, skip + 1))], []
        for filtered in filter_chunks(self.rule, self.systems, rows):
            times = range(done, done + filtered.log_likelihood.shape[1])
            for time in wanted.intersection(t + 1 for t in times):
                states[time] = jax.tree.map(np.array, at_times(filtered.state, time - 1 - done))
            sd = np.sqrt(np.diagonal(filtered.output.cov, axis1=-2, axis2=-1))
            pits.append(ndtr((batch.y[times] - filtered.output.mean) / sd).mean(0))
            scores.append(np.asarray(filtered.log_likelihood))
            done = times.stop
        if self.method == "bound" and self.posterior.smoother == "variational":
            states = {origin: self._last_of_q(batch.rows(slice(origin))) for origin in wanted}
        one_step = np.where(rows.observed, np.concatenate(pits), np.nan)
        return states, np.cumsum(np.concatenate(scores, 1), 1), one_step

    def _last_of_q(self, history: Batch) -> Gaussian:
        """Cundy predicts from the last marginal of the history's own q(x)."""
        moments = _moments(variational_chain(self.posterior, history.padded()))
        return Gaussian(*(np.asarray(part)[None, history.length - 1] for part in moments[:2]))

    def forecast(self, history: Series, inputs: np.ndarray) -> tuple[Forecast, np.ndarray]:
        """What follows `history`, and the PITs of the history's own one-step forecasts."""
        index = history.future_index(len(inputs))
        origin = len(history)
        states, _, pits = self._filter(self.model.prepare(history)[1], [origin])
        drives = self.drives(np.vstack([history.u, inputs]))[origin:]
        return self.labelled(self.run(states[origin], drives, origin), index, history), pits

    def rolling(self, data: Series, origins: Sequence[int], horizon: int) -> Iterator[Forecast]:
        """Forecasts of data[origin : origin + horizon] from data[:origin], by one filter pass."""
        batch = self.model.prepare(data)[1]
        states, running, _ = self._filter(batch.rows(slice(max(origins) + horizon)), origins)
        log_scale = batch.observed @ np.log(self.model.binding.scaling.y.scale)
        for done, origin in enumerate(origins):
            report(f"forecast {done + 1} of {len(origins)}")
            ahead = slice(origin, origin + horizon)
            paths = running[:, origin + 1 : origin + horizon + 1] - running[:, [origin]]
            joint = logsumexp(paths, 0, b=1 / self.count) - np.cumsum(log_scale[ahead])
            arrays = self.run(states[origin], batch.drive[ahead], origin)
            yield self.labelled(arrays, data.index[ahead], data[:origin], joint)

    @staticmethod
    def labelled(
        arrays: list[np.ndarray], index: pd.Index, history: Series, joint: Any = None
    ) -> Forecast:
        samples, mean, sd = arrays
        return Forecast(samples, mean, sd, index, history.output_names, history, joint)


_moments = jax.jit(lambda chain: chain.moments())
