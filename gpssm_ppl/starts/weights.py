"""The weights of a pool: equal, among the members that forecast the training data well enough."""

from collections.abc import Sequence

import numpy as np

from gpssm_ppl.data.series import Series
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.prediction.pool import Pool
from gpssm_ppl.starts.trials import training_error

WITHIN = 2.0  # times the smallest error


def equally(posteriors: Sequence[Posterior]) -> Pool:
    return Pool(tuple(posteriors), (1 / len(posteriors),) * len(posteriors))


def weighed(posteriors: Sequence[Posterior], sequences: Sequence[Series]) -> Pool:
    """The members that are kept, in the order given."""
    if len(posteriors) == 1:
        return equally(posteriors)
    batch = posteriors[0].model.prepare(sequences)[1]
    errors = np.array([training_error(posterior, batch) for posterior in posteriors])
    kept = np.flatnonzero(errors <= WITHIN * errors.min())
    return equally([posteriors[place] for place in kept])
