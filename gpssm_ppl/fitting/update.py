"""`update`: learn from rows that continue a fit's data, from where the fit stands."""

import time
from dataclasses import replace

import numpy as np

from gpssm_ppl.data.limits import check_seed
from gpssm_ppl.data.series import Data, Series, as_sequences
from gpssm_ppl.fitting.arguments import with_columns_of
from gpssm_ppl.fitting.result import Fit
from gpssm_ppl.fitting.run import check_fit, fit_from
from gpssm_ppl.numerics.runtime import in_float64
from gpssm_ppl.prediction.track_record import weights_before

JUDGED = 4  # sequences, with the most new rows, by which a pool is weighed again


def extended(data: tuple[Series, ...], new_rows: Data) -> list[Series]:
    """Each training sequence, followed by any new rows that are its own."""
    new = [with_columns_of(series, data[0]) for series in as_sequences(new_rows)]
    names, given = [series.name for series in data], [series.name for series in new]
    places = list(range(len(data)))
    if None not in names + given and len(set(names)) == len(names):
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"The fit has no sequence {unknown[0]!r}. It has {names}.")
        places = [names.index(name) for name in given]
    elif len(new) != len(data):
        raise ValueError(
            f"The fit has {len(data)} sequences, so it needs new rows for each, or names on both "
            f"sides. These are for {len(new)}."
        )
    whole = list(data)
    for place, rows in zip(places, new, strict=True):
        try:
            whole[place] = whole[place].followed_by(rows)
        except ValueError as error:
            raise ValueError(f"{error} Give only the rows that the fit has not seen.") from None
    return whole


@in_float64
def resumed(fit: Fit, sequences: list[Series], seed: int) -> Fit:
    """The fit of longer sequences, from each member's end. Baselines start afresh."""
    began = time.perf_counter()
    check_fit(fit.model, sequences, fit.backend, check_seed(seed), fit.options)
    models = [member.model for member in fit.members]
    growth = [len(new) - len(old) for new, old in zip(sequences, fit.data, strict=True)]
    grown = [sequences[place] for place in np.argsort(growth)[-JUDGED:] if growth[place]]
    each = [weights_before(fit.pool, fit.data, new, [len(new)])[0] for new in grown] or [
        fit.weights
    ]
    weights = np.exp(np.log(each).mean(0))
    updated = fit_from(models, sequences, fit.backend, seed, fit.options, weights)
    return replace(updated, seconds=time.perf_counter() - began)
