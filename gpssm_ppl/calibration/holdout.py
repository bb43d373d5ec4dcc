"""Where the forecasts of a comparison start, and what they are scored on."""

from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from gpssm_ppl.data.limits import check_count, check_memory
from gpssm_ppl.data.series import Series
from gpssm_ppl.fitting.arguments import with_columns_of
from gpssm_ppl.prediction.recalibration import WARM_UP

# By default there are as many origins as this many forecast steps allow, and no fewer than ORIGINS.
STEPS, ORIGINS = 1500, 50


class Stretch(NamedTuple):
    """One sequence, history included, and the rows at which its forecasts begin."""

    data: Series
    origins: np.ndarray


@dataclass(frozen=True)
class Holdout:
    stretches: list[Stretch]
    horizon: int

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.stretches[0].data.output_names

    @property
    def outcomes(self) -> np.ndarray:
        """(origin, step, output) values that followed; NaN if missing or past a sequence's end."""
        steps, after = np.arange(self.horizon), [(0, self.horizon), (0, 0)]
        return np.concatenate(
            [
                np.pad(data.y, after, constant_values=np.nan)[origins[:, None] + steps]
                for data, origins in self.stretches
            ]
        )

    def overlap(self, steps: int | None = None) -> int:
        """The most forecasts of that many steps that share a row."""
        reach = steps or self.horizon
        return max(
            int((np.searchsorted(origins, origins + reach) - np.arange(len(origins))).max())
            for _, origins in self.stretches
            if len(origins)
        )


def plan_holdout(
    train: list[Series], test: list[Series], horizon: int, stride: int | None, continues: bool
) -> Holdout:
    """Origins from which the whole horizon fits in the test data: with `stride`, evenly spaced."""
    horizon = check_count("horizon", horizon)
    if stride is not None and (
        isinstance(stride, bool) or not isinstance(stride, Integral) or stride < 1
    ):
        raise ValueError(f"stride must be a whole number from 1 up, got {stride!r}.")
    test = [with_columns_of(series, train[0]) for series in test]
    spans = _continued(train, test) if continues else _warmed_up(test)
    horizon = min(horizon, max(len(data) - first for data, first in spans))
    rows = [np.arange(first, max(first, len(data) - horizon) + 1) for data, first in spans]
    rows = [r[::stride] for r in rows] if stride else _thinned(rows, max(ORIGINS, STEPS // horizon))
    stretches = [Stretch(data, r) for (data, _), r in zip(spans, rows, strict=True)]
    count = sum(len(stretch.origins) for stretch in stretches)
    values = count * horizon * len(train[0].output_names)
    check_memory(f"Scoring {count:,} forecasts of {horizon:,} steps", 200 * values)
    holdout = Holdout(stretches, horizon)
    if np.isnan(holdout.outcomes).all():
        raise ValueError("There is nothing to score: every test value to forecast is missing.")
    return holdout


def _thinned(rows: list[np.ndarray], most: int) -> list[np.ndarray]:
    """All the rows if they are few, and else one at random from each of at most `most` blocks.

    Even spacing would meet a season of some period, or equal sequences, at one phase only.
    """
    ends = np.cumsum([len(part) for part in rows])
    block = -(-ends[-1] // most)
    starts = np.arange(0, ends[-1], block)
    picks = starts + np.random.default_rng(0).integers(block, size=len(starts))
    chosen = np.split(np.isin(np.arange(ends[-1]), picks), ends[:-1])
    return [part[mask] for part, mask in zip(rows, chosen, strict=True)]


def _continued(train: list[Series], test: list[Series]) -> list[tuple[Series, int]]:
    way_out = "If the test data do not continue the training data, pass continues=False."
    if len(train) != len(test):
        raise ValueError(
            f"There are {len(train)} training and {len(test)} test sequences. {way_out}"
        )
    spans = []
    for before, after in zip(train, test, strict=True):
        if None not in (before.name, after.name) and before.name != after.name:
            raise ValueError(f"Sequence {after.name!r} would follow {before.name!r}. {way_out}")
        try:
            whole = before.followed_by(after)
        except ValueError as error:
            raise ValueError(f"{error} {way_out}") from None
        spans.append((whole, len(whole) - len(after)))
    return spans


def _warmed_up(test: list[Series]) -> list[tuple[Series, int]]:
    if min(map(len, test)) < 2:
        raise ValueError("A test sequence that continues nothing needs at least 2 rows.")
    return [(series, min(WARM_UP, len(series) // 2)) for series in test]
