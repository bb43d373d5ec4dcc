"""The weights of a pool: equal, among the members that forecast the training data well enough."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpssm_ppl.data.series import Series
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.numerics.threads import in_threads
from gpssm_ppl.prediction.pool import Pool
from gpssm_ppl.starts.trials import training_errors, typical_error

WITHIN = 2.0  # times the smallest error
BLIND = 0.2  # a first step's CRPS, in standard deviations, that shows no grasp of the dynamics


def equally(posteriors: Sequence[Posterior]) -> Pool:
    return Pool(tuple(posteriors), (1 / len(posteriors),) * len(posteriors))


def weighed(posteriors: Sequence[Posterior], sequences: Sequence[Series]) -> Pool:
    """The members that are kept, in the order given."""
    if len(posteriors) == 1:
        return equally(posteriors)
    batch = posteriors[0].model.prepare(sequences)[1]
    by_step = in_threads(
        partial(training_errors, batch=batch), posteriors, posteriors[0].model.threads
    )
    first, typical = np.array([(errors[0], typical_error(errors)) for errors in by_step]).T
    # On a chaotic system all long forecasts are alike, and only the first step tells starts apart.
    typical[first > max(WITHIN * first.min(), BLIND)] = np.inf
    kept = typical <= WITHIN * typical.min()
    return equally([posterior for posterior, keep in zip(posteriors, kept, strict=True) if keep])
