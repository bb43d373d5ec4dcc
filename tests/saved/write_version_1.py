"""How the files in version_1 were written, by the library at commit da434e4. Never run it again."""

import json
from pathlib import Path

import numpy as np

import gpssm_ppl as gp

FOLDER = Path(__file__).parent / "version_1"
PLAN = np.array([1.0, -1.0, 0.5])
OPTIONS = {
    "pgas": {"chains": 2, "warmup": 30, "max_draws": 40},
    "nuts": {"chains": 1, "warmup": 100, "draws": 80},
}


def physics(x, u):
    return 0.5 * x + u


MODELS = {
    "variational": {"state_dim": 2, "input_lags": 1},
    "frigola": {"mean": physics, "kernel": "matern32"},
    "gpil": {"emission": "gp"},
    "pgas": {"emission": "linear"},
    "nuts": {"mean": "identity"},
    "constant": {},
    "linear": {"state_dim": 2},
    "gp-narx": {},
}

if __name__ == "__main__":
    rng, x, u = np.random.default_rng(0), np.zeros(24), np.random.default_rng(1).normal(size=24)
    for t in range(1, len(x)):
        x[t] = physics(x[t - 1], u[t - 1]) + np.sin(x[t - 1]) / 2 + rng.normal(0, 0.3)
    y = np.where(np.arange(len(x)) == 7, np.nan, x + rng.normal(0, 0.2, len(x)))
    forecasts = {}
    for name, settings in MODELS.items():
        model = gp.GPSSM(num_inducing=6, **settings)
        fit = gp.fit(model, gp.Series(y, u), name, **OPTIONS.get(name, {}))
        fit.save(FOLDER / f"{name}.nc")
        forecasts[name] = {
            method: [part.tolist() for part in (forecast.mean, forecast.sd)]
            for method in ("sample", "moments")
            for forecast in [fit.forecast(3, inputs=PLAN, method=method)]
        } | {"states": fit.states().mean(0).tolist()}
    (FOLDER / "forecasts.json").write_text(json.dumps(forecasts))
