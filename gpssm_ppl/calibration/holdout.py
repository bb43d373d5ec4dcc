"""Where the forecasts of a comparison start, and what they are scored on."""

from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from gpssm_ppl.data.limits import check_count, check_memory
from gpssm_ppl.data.series import Series
from gpssm_ppl.fitting.arguments import with_columns_of
from gpssm_ppl.prediction.recalibration import WARM_UP

ORIGINS = 50  # about as many as the default stride leaves


class Stretch(NamedTuple):
    """One sequence, history included, and the rows at which its forecasts begin."""

    data: Series
    origins: np.ndarray


@dataclass(frozen=True)
class Holdout:
    stretches: list[Stretch]
    horizon: int
    stride: int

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
        """How many forecasts of that many steps share a row."""
        most = max(len(stretch.origins) for stretch in self.stretches)
        return min(most, -(-(steps or self.horizon) // self.stride))


def plan_holdout(
    train: list[Series], test: list[Series], horizon: int, stride: int | None, continues: bool
) -> Holdout:
    """Origins every `stride` rows, for as long as the whole horizon fits in the test data."""
    horizon = check_count("horizon", horizon)
    if stride is not None and (
        isinstance(stride, bool) or not isinstance(stride, Integral) or stride < 1
    ):
        raise ValueError(f"stride must be a whole number from 1 up, got {stride!r}.")
    test = [with_columns_of(series, train[0]) for series in test]
    spans = _continued(train, test) if continues else _warmed_up(test)
    horizon = min(horizon, max(len(data) - first for data, first in spans))
    rows = [np.arange(first, max(first, len(data) - horizon) + 1) for data, first in spans]
    stride = stride or -(-sum(map(len, rows)) // ORIGINS)
    stretches = [Stretch(data, r[::stride]) for (data, _), r in zip(spans, rows, strict=True)]
    count = sum(len(stretch.origins) for stretch in stretches)
    values = count * horizon * len(train[0].output_names)
    check_memory(f"Scoring {count:,} forecasts of {horizon:,} steps", 200 * values)
    holdout = Holdout(stretches, horizon, int(stride))
    if np.isnan(holdout.outcomes).all():
        raise ValueError("There is nothing to score: every test value to forecast is missing.")
    return holdout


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
