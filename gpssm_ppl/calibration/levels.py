"""How far a fit's states, transition and noises are from the truth, or from a reference fit.

Forecasts can be well calibrated while all of these are wrong, so each is scored apart. A state
has a scale only where a known emission pins it. Elsewhere any invertible map of the states gives
the same outputs, and only what it leaves alone can be compared: the noise-free outputs g(x), their
response to a step in each input, the observation noise, and forecasts.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import norm

from gpssm_ppl.calibration.methods import BASELINES
from gpssm_ppl.data.series import Series
from gpssm_ppl.data.simulation import Simulation
from gpssm_ppl.fitting.result import Fit
from gpssm_ppl.models.batch import lagged
from gpssm_ppl.models.sites import NOISES
from gpssm_ppl.prediction.outputs import output_draws
from gpssm_ppl.prediction.responses import response_draws, true_response

SCORES = ("rmse", "nll", "coverage_90", "width_90", "estimate", "truth")
WITHOUT_STATES = ("constant", "gp-narx")  # their one noise stands for all that they leave out
POINTS = 256  # visited points at which f is compared
ORIGINS, HORIZON = 8, 10  # of the forecasts within the training data that two fits are compared on


def calibration_levels(fit: Fit, truth: Simulation | Sequence[Simulation]) -> pd.DataFrame:
    """Scores of the fit's beliefs against the simulation that gave its training data.

    The rows are `states`, `transition`, `process_noise` and `observation_noise`. Where the states
    have no pinned scale, `noise_free_outputs` and `step_response` replace the first three. `nll`
    is that of a Gaussian with the draws' mean and variance, and is NaN for a point estimate.
    """
    runs = list(truth) if isinstance(truth, Sequence) else [truth]
    if not runs or not all(isinstance(run, Simulation) for run in runs):
        raise ValueError("truth must be a Simulation or a list of them, as `simulate` returns.")
    if not _same_data(fit.data, [run.data for run in runs]):
        raise ValueError("truth is not the simulation of the training data. Slice it as they were.")
    system, states = runs[0].system, np.concatenate([run.states for run in runs])
    outputs = np.concatenate([run.system.observe(run.states) for run in runs])
    if _link(fit.model.likelihood) != _link(system.likelihood):
        return _table({}, SCORES)
    pinned = _reads(fit, states, outputs)
    true = {
        "states": states,
        "noise_free_outputs": outputs,
        "process_noise": np.broadcast_to(system.process_noise, system.state_dim),
        "observation_noise": np.broadcast_to(system.observation_noise, system.num_outputs),
    }
    points = None
    if pinned:
        points = x, u = _visited(fit, states)
        true["transition"] = system.transition(x, u[:, : len(fit.data[0].input_names)])
    elif _is_driven(fit) and fit.data[0].u.shape[1] == runs[0].data.u.shape[1]:
        true["step_response"] = true_response(runs)
    rows = {}
    for level, draws in _beliefs(fit, points).items():
        if level not in true or (
            level == "observation_noise" and fit.model.likelihood != system.likelihood
        ):
            continue
        rows[level] = _scores(draws, true[level])
        if level in NOISES:
            rows[level] |= {"estimate": _rms(np.median(draws, 0)), "truth": _rms(true[level])}
    return _table(rows, SCORES)


def distance_from_reference(fit: Fit, reference: Fit) -> pd.DataFrame:
    """The fit's beliefs against those of a converged fit to the same data, at the same levels.

    `shift` is the root mean square gap between the means, in the reference's standard deviations.
    `sd_ratio` is the median of the fit's standard deviations over the reference's. What the
    reference holds fixed is left out. Where the states have no pinned scale, `forecasts` is added.
    """
    if not reference.converged:
        raise ValueError(f"The {reference.backend} fit did not converge, so it is no reference.")
    if reference.backend in BASELINES:
        raise ValueError(f"The baseline {reference.backend!r} cannot be the reference.")
    if not _same_data(fit.data, reference.data):
        raise ValueError("The fit and the reference were trained on different data.")
    if fit.model.likelihood != reference.model.likelihood:
        raise ValueError("The fit and the reference have different likelihoods.")
    states, readout = reference.states().mean(0), _known_readout(reference)
    pinned = readout is not None and _reads(fit, states, states @ readout[0].T + readout[1])
    points = _visited(reference, states) if pinned else None
    exact, rows = _beliefs(reference, points), {}
    beliefs = _beliefs(fit, _visited(fit, states) if pinned else None)
    if beliefs and not pinned:
        exact["forecasts"], beliefs["forecasts"] = _forecasts(reference), _forecasts(fit)
    for level, draws in beliefs.items():
        sd = _sd(exact[level])
        if (varies := sd > 0).any():
            rows[level] = {
                "shift": _rms((draws.mean(0) - exact[level].mean(0))[varies] / sd[varies]),
                "sd_ratio": np.median(_sd(draws)[varies] / sd[varies]),
            }
    return _table(rows, ("shift", "sd_ratio"))


def _link(likelihood: object) -> str:
    """What a signal stands for. Signals can be compared only where that is the same."""
    if callable(likelihood):
        return "the user's own"
    return "output" if likelihood in ("gaussian", "student_t") else "logarithm"


def _same_data(trained: Sequence[Series], given: Sequence[Series]) -> bool:
    """Values may have been hidden from the fit."""
    return [s.y.shape for s in trained] == [s.y.shape for s in given] and all(
        (np.isclose(a.y, b.y, rtol=1e-6, atol=0) | np.isnan(a.y)).all()
        for a, b in zip(trained, given, strict=True)
    )


def _known_readout(fit: Fit) -> tuple[np.ndarray, np.ndarray] | None:
    """C and d of an emission that is not learned and that determines every state."""
    model, outputs = fit.model, len(fit.data[0].output_names)
    if fit.backend in BASELINES or model.feedthrough or model.sequence_offsets:
        return None
    if model.emission == "identity":
        return (np.eye(outputs), np.zeros(outputs)) if outputs == model.state_dim else None
    names = ("emission_matrix", "emission_offset")
    if not all(isinstance(model.priors.get(name), np.ndarray) for name in names):
        return None
    matrix, offset = (fit.posterior.sites[name][0, 0] for name in names)
    return (matrix, offset) if np.linalg.matrix_rank(matrix) == model.state_dim else None


def _reads(fit: Fit, states: np.ndarray, outputs: np.ndarray) -> bool:
    """Whether the fit's emission pins its states to the coordinates of `states`."""
    readout = _known_readout(fit)
    if readout is None or fit.model.state_dim != states.shape[1]:
        return False
    return bool(
        (np.abs(states @ readout[0].T + readout[1] - outputs) <= 1e-6 * outputs.std(0)).all()
    )


def _visited(fit: Fit, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """States from which a step was taken, spread over time, and the inputs of those steps."""
    u = np.concatenate([lagged(series.u, fit.model.input_lags) for series in fit.data])
    steps = np.flatnonzero(np.concatenate([np.arange(len(series)) for series in fit.data]))
    steps = steps[np.linspace(0, len(steps) - 1, min(POINTS, len(steps))).astype(int)]
    return states[steps - 1], u[steps]


def _is_driven(fit: Fit) -> bool:
    return bool(np.ptp(np.concatenate([series.u for series in fit.data]), 0).any())


def _forecasts(fit: Fit) -> np.ndarray:
    """Draws of raw forecasts from origins in the second half of the longest training sequence."""
    series = max(fit.data, key=len)
    origins = np.unique(np.linspace(len(series) // 2, len(series) - 1, ORIGINS).astype(int))
    forecasts = fit.rolling_forecasts(series, origins.tolist(), HORIZON, joint=False)
    return np.concatenate([forecast.samples for forecast in forecasts], 1)


def _beliefs(fit: Fit, points: tuple[np.ndarray, np.ndarray] | None) -> dict[str, np.ndarray]:
    """Draws at each level that is identified. `points` is None unless the states are pinned."""
    if fit.backend in WITHOUT_STATES:
        return {}
    sites = fit.posterior.sites
    noises = {name: np.concatenate(sites[name]) for name in NOISES if name in sites}
    if points is None:
        signals = output_draws(fit.posterior, fit.data)[1].signal
        noises.pop("process_noise")
        response = (
            {"step_response": response_draws(fit.posterior, fit.data)} if _is_driven(fit) else {}
        )
        return {"noise_free_outputs": signals} | response | noises
    return {"states": fit.states(), "transition": fit.transition(*points), **noises}


def _scores(draws: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    mean, sd = draws.mean(0), _sd(draws)
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0, method="hazen")
    return {
        "rmse": _rms(mean - truth),
        "nll": -norm.logpdf(truth, mean, sd).mean() if sd.all() else np.nan,
        "coverage_90": ((lower <= truth) & (truth <= upper)).mean(),
        "width_90": (upper - lower).mean(),
    }


def _sd(draws: np.ndarray) -> np.ndarray:
    """Exactly zero where all the draws are equal."""
    return (draws - draws[0]).std(0)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _table(rows: dict[str, dict[str, float]], columns: Sequence[str]) -> pd.DataFrame:
    index = pd.Index(list(rows), dtype=str, name="level")
    return pd.DataFrame(list(rows.values()), index, list(columns), dtype=float)
