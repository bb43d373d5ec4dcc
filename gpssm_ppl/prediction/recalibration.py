import numpy as np

from gpssm_ppl.data.series import Series

WARM_UP = 5


class CalibrationWarning(UserWarning):
    pass


def forecast(forecaster, history, future, recalibrate, trained):
    origin = len(history)
    data = history.followed_by(
        Series(
            np.full((len(future), history.y.shape[1]), np.nan),
            future,
            output_names=history.output_names,
            input_names=history.input_names,
        )
    )
    return next(forecaster.rolling(data, [origin], len(future), False))


def spread_factors(errors, origins, at):
    return np.ones((len(at), *errors.shape[1:]))
