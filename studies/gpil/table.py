"""The rows of Table 1: every method's forecast of each test value from the values before it."""

from pathlib import Path

import jax
import numpy as np
import scoringrules
from matplotlib.figure import Figure
from scipy.interpolate import make_smoothing_spline
from scipy.stats import norm

import gpssm_ppl as gp
from studies.gpil import rivals
from studies.gpil.filters import Map, extended, one_step, unscented

BASELINES = {"TIM": ("constant", {}), "Kalman": ("linear", {}), "ARGP": ("gp-narx", {"order": 1})}
RIVALS = {"GPDM (ours)": (rivals.gpdm, 500), "NDFA (ours)": (rivals.ndfa, 10_000)}  # Adam's steps
OPTIONS = {"pgas": {"chains": 2, "max_draws": 300}, "frigola": {"chains": 2}}
DRAWS = 100
NO_SNOW = np.log1p(0.5)  # under half a centimetre


def record(folder: str | None, seed: int, quick: bool) -> tuple[gp.Series, int]:
    """The snowfall in `folder`, or else the sinusoid; and the number of training rows."""
    if folder is None:
        return gp.simulate("sinusoid", 90 if quick else 10_100, seed).data, 60 if quick else 100
    snow = gp.read_csv(Path(folder) / "whistler_snowfall.csv", "snowfall_cm", time="date")
    years = snow.index.year
    return gp.Series(np.log1p(snow.y[years <= 2008])), int((years <= 1973).sum())


def rows(folder: str | None, method: str, seed: int, quick: bool, out: str) -> list[dict]:
    """One method's row. GPIL's fit also gives those of the three filters."""
    data, cut = record(folder, seed, quick)
    y = data.y[:, 0]

    def row(name: str, forecast: gp.Forecast, **notes: float) -> dict:
        return {"row": name} | _scores(forecast, data.y[cut:], snow=folder is not None) | notes

    if method in RIVALS:
        return [row(method, _rival(method, y, cut, seed, quick))]
    backend, options = BASELINES.get(method) or (method, OPTIONS.get(method, {}))
    model = gp.GPSSM(1, 8 if quick else 50, emission="gp")
    fit = gp.fit(model, data[:cut], backend, seed=seed, **options)
    notes = {"converged": fit.converged, "observation_noise": _noise(fit, "observation")}
    sampled = _mixtures(fit, data, cut, seed)
    if method != "gpil":
        return [row(method, sampled, **notes)]
    if seed == 0:
        _figure(fit).savefig(Path(out) / f"gpil_{'whistler' if folder else 'sinusoid'}.png")
    moments = _mixtures(fit, data, cut, seed, method="moments", draws=1)
    notes["noise_floor"] = fit.diagnostics["noise_floor"]
    return [
        *(row(*pair) for pair in _filters(fit, y, cut, known=folder is None).items()),
        row("GPIL", _gaussians(moments.component_mean, moments.sd), **notes),
        row("gpil, sampled", sampled, **notes),
    ]


def _mixtures(
    fit: gp.Fit, data: gp.Series, cut: int, seed: int, method: str = "sample", draws: int = DRAWS
) -> gp.Forecast:
    """The one-step forecasts, end to end."""
    origins = range(cut, len(data))
    steps = fit.rolling_forecasts(data, origins, 1, method=method, draws=draws, seed=seed)
    parts = zip(*((s.samples, s.component_mean, s.component_sd) for s in steps), strict=True)
    return gp.Forecast(*map(np.hstack, parts), data.index[cut:], data.output_names)


def _gaussians(mean: np.ndarray, sd: np.ndarray) -> gp.Forecast:
    mean, sd = mean.reshape(1, -1, 1), sd.reshape(1, -1, 1)
    quantiles = norm.ppf((np.arange(DRAWS) + 0.5) / DRAWS)[:, None, None]
    return gp.Forecast(mean + sd * quantiles, mean, sd, range(mean.size), ("y",))


def _rival(name: str, y: np.ndarray, cut: int, seed: int, quick: bool) -> gp.Forecast:
    (learn, steps), centre, scale = RIVALS[name], y[:cut].mean(), y[:cut].std()
    standardised = (y - centre) / scale
    with jax.enable_x64(True):
        f, g = learn(standardised[:cut], 10 if quick else steps, seed)
    mean, sd = one_step(unscented, f, g, standardised)[:, cut:]
    return _gaussians(centre + scale * mean, scale * sd)


def _noise(fit: gp.Fit, kind: str) -> float:
    return float(np.median(fit.posterior.sites[f"{kind}_noise"]))


def _learned(fit: gp.Fit) -> tuple[Map, Map]:
    """The fit's f and g, from many draws on a grid that reaches well beyond its states."""
    states = fit.states()
    grid = np.linspace(states.min() - 3 * states.std(), states.max() + 3 * states.std(), 400)
    maps = []
    for function, kind in ((fit.transition, "process"), (fit.emission, "observation")):
        draws = function(grid[:, None], draws=10_000)[..., 0]
        mean = make_smoothing_spline(grid, draws.mean(0))  # the EKF needs slopes
        fine = np.linspace(grid[0], grid[-1], 4000)
        variance = np.interp(fine, grid, draws.var(0)) + _noise(fit, kind) ** 2
        maps.append(Map.tabulated(fine, mean(fine), variance))
    return maps[0], maps[1]


def _filters(fit: gp.Fit, y: np.ndarray, cut: int, known: bool) -> dict[str, gp.Forecast]:
    """The EKF and UKF get the true system where it is known, and else GPIL's means and noises."""
    f, g = learned = _learned(fit)
    given = f.with_noise(_noise(fit, "process")), g.with_noise(_noise(fit, "observation"))
    if known:
        system = gp.systems.sinusoid()
        given = (
            Map(system.transition, lambda x: system.process_noise**2),
            Map(lambda x: x, lambda x: system.observation_noise**2),
        )
    filters = {"EKF": (extended, given), "UKF": (unscented, given), "GP-UKF": (unscented, learned)}
    return {
        name: _gaussians(*one_step(rule, *maps, y)[:, cut:])
        for name, (rule, maps) in filters.items()
    }


def _scores(forecast: gp.Forecast, y: np.ndarray, snow: bool) -> dict[str, float]:
    """`nll` is that of one Gaussian with the forecast's mean and variance, as in the paper."""
    mean = forecast.component_mean.mean(0)
    scores = {
        "nll": -norm.logpdf(y, mean, forecast.sd).mean(),
        "rmse": np.sqrt(np.mean((y - mean) ** 2)),
        "mixture_nll": -forecast.log_density(y).mean(),
        "crps": scoringrules.crps_ensemble(y, forecast.samples, 0, estimator="qd").mean(),
    }
    if snow:
        scores["brier"] = np.mean((forecast.pit(np.full_like(y, NO_SNOW)) - (y < NO_SNOW)) ** 2)
    return scores


def _figure(fit: gp.Fit) -> Figure:
    """The paper's Figure 1: f and g with two predictive standard deviations."""
    figure = Figure((9, 3.6), layout="constrained")
    states, y = fit.states().mean(0)[:, 0], fit.data[0].y[:, 0]
    grid = np.linspace(states.min(), states.max(), 300)
    panels = ("transition", "next state", states[:-1], states[1:]), ("measurement", "y", states, y)
    for ax, part, (title, label, *points) in zip(
        figure.subplots(1, 2), _learned(fit), panels, strict=True
    ):
        mean, sd = part.mean(grid), part.variance(grid) ** 0.5
        ax.fill_between(grid, mean - 2 * sd, mean + 2 * sd, color="0.85", label="± 2 sd")
        ax.plot(*points, ".", color="0.3", markersize=3, label="at smoothed states")
        ax.plot(grid, mean, color="#009E73", label="mean")
        ax.set(title=f"Learned {title} function", xlabel="state", ylabel=label)
    ax.legend(frameon=False)
    return figure
