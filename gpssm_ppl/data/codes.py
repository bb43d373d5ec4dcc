"""Numbers such as -999 that stand for "no value", in a table that does not say so."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpssm_ppl.data.columns import as_numbers, refuse

INTEGER_LIMITS = (2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31)


def check_codes(cells: pd.Series, numbers: pd.Series, keep: Sequence[object]) -> None:
    """Refuse a lowest or highest value that looks like a code and lies far from all others."""
    known = numbers[~numbers.isin(as_numbers(keep))].dropna().to_numpy()
    ends = [known.min(), known.max()] if len(known) else []
    for value in ends:
        # A code at the other end would hide how far this one lies.
        others = known[~np.isin(known, [value, *filter(_is_customary, ends)])]
        if _is_code(value, (known == value).sum(), others):
            refuse(
                cells,
                numbers == value,
                "which is far from all other values and looks like a code for no value. Name it "
                "with missing=, or with keep= if it is a real value.",
            )


def _is_customary(value: float) -> bool:
    nines = value == -99 or re.fullmatch(r"-?99(9+(\.9+)?|\.9+)", f"{value:.15g}")
    return bool(nines) or abs(value) in INTEGER_LIMITS


@np.errstate(over="ignore")
def _is_code(value: float, count: int, others: np.ndarray) -> bool:
    levels = np.unique(others)
    if len(levels) < 2:  # a switch between two levels
        return False
    gap, spread = np.abs(levels - value).min(), np.ptp(levels)
    only_negative = value <= -99 and levels[0] >= 0 and gap > 10 * np.median(np.diff(levels))
    if _is_customary(value):
        return only_negative or gap > max(spread, abs(value) / 2)
    if len(levels) >= 20 and gap > 1e9 * spread:  # a fill value such as 9.97e36
        return True
    if count < 2 or value % 1 or len(levels) < 4:
        return False
    if value < 0:
        return only_negative or gap > 3 * spread
    # Counts, rainfall and pulses have real spikes, and zero is a real level of anything.
    spiky = (levels % 1 == 0).all() or (others == 0).mean() > 0.25 or 4 * count > len(others)
    return value > 0 and not spiky and gap > 10 * spread
