"""Labelled tables of a posterior."""

from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd

from gpssm_ppl.data.series import Series
from gpssm_ppl.inference.posterior import SYSTEMS, Posterior
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import step_inputs
from gpssm_ppl.numerics.kernels import KERNELS
from gpssm_ppl.prediction.functions import predict_all


def labels(posterior: Posterior, data: Sequence[Series]) -> dict[str, list[str]]:
    """The names along each dimension."""
    model, like = posterior.model, data[0]
    states = [f"x{index}" for index in range(model.state_dim)]
    lags = [""] + [f"[-{lag}]" for lag in range(1, model.input_lags + 1)]
    sequences = [str(place if s.name is None else s.name) for place, s in enumerate(data)]
    return {
        "sequence": sequences
        if len(set(sequences)) == len(data)
        else list(map(str, range(len(data)))),
        "state": states,
        "output": list(like.output_names),
        "other_output": list(like.output_names),
        "input": list(like.input_names),
        "argument": states + [name + lag for lag in lags for name in like.input_names],
    }


def _visited(posterior: Posterior, data: Sequence[Series], most: int = 256) -> np.ndarray:
    """Standardised arguments of f along one draw of the training states."""
    batch = posterior.model.prepare(data)[1]
    states = posterior.model.binding.scaling.x.standardise(posterior.states[0, 0])
    points = step_inputs(states, batch)[~batch.first]
    return points[np.linspace(0, len(points) - 1, min(most, len(points))).astype(int)]


def scalars(
    name: str, dims: Sequence[str], draws: np.ndarray, names: dict[str, list[str]]
) -> dict[str, np.ndarray]:
    """The (chain, draw, ...) draws of a site, entry by entry, under labels such as `name[x0]`."""
    draws, found = np.concatenate(draws), {}
    for place in np.ndindex(draws.shape[1:]):
        where = [
            names[dim][i] if dim in names else str(i) for dim, i in zip(dims, place, strict=True)
        ]
        found[f"{name}[{','.join(where)}]" if where else name] = draws[:, *place]
    return found


def choices(model: GPSSM) -> str:
    """What the model's "auto" settings may have chosen, in words."""
    likelihood = getattr(model.likelihood, "__name__", model.likelihood)
    has_inputs = len(model.binding.scaling.u.scale) > 0
    direct = f", feedthrough: {'on' if model.feedthrough else 'off'}" * has_inputs
    return f"Likelihood: {likelihood}{direct}."


def site_table(posterior: Posterior, data: Sequence[Series]) -> pd.DataFrame:
    """`sparse_residual` is the root mean of B along the training states. It adds to Q."""
    names, model = labels(posterior, data), posterior.model
    systems = posterior.systems(SYSTEMS, np.random.default_rng(0))
    residual = predict_all(systems.transition, _visited(posterior, data))[1].mean(1)
    residual = np.sqrt(residual)[None] * model.binding.scaling.x.scale
    rows: dict[str, np.ndarray] = {}
    for name, site in model.sites().items():
        if site.role in ("noise", "mean", "likelihood") or name in ("feedthrough", "offset_spread"):
            rows |= scalars(name, site.dims, posterior.sites[name], names)
        if name == "process_noise":
            rows |= scalars("sparse_residual", site.dims, residual, names)
    levels = {"sd": 0.5} | ({"5%": 0.05, "95%": 0.95} if posterior.size > 1 else {})
    quantiles = [np.quantile(draws, list(levels.values())) for draws in rows.values()]
    table = pd.DataFrame(quantiles, list(rows), list(levels))
    table.attrs = {"likelihood": model.settings["likelihood"], "feedthrough": model.feedthrough}
    # A noise's median is a standard deviation. Other sites' are not.
    is_noise = table.index.str.match(r"(process_noise|sparse_residual|observation_noise)\[")
    if not is_noise.all():
        table.insert(0, "estimate", table["sd"])
        table["sd"] = table["sd"].where(is_noise)
    return table


def dependency_table(posterior: Posterior, data: Sequence[Series]) -> pd.DataFrame:
    """Sds of next state for one sd of each argument, by the mean's matrix and by the GP.

    A GP of amplitude s and lengthscale l varies by s √(2 - 2 k(sd / l)) over that distance.
    """
    names, size = labels(posterior, data), posterior.model.state_dim
    transition = jax.device_get(posterior.marginal_systems(20).transition)
    spread = _visited(posterior, data).std(0)
    parts = {"linear": np.abs(transition.matrix.mean(0)) * spread}
    if gp := transition.gp:
        correlation = np.asarray(KERNELS[gp.kernel]((spread / gp.lengthscale) ** 2))
        parts["nonlinear"] = np.median(gp.amplitude[..., None] * np.sqrt(2 - 2 * correlation), 0)
    frames = {
        kind: pd.DataFrame(
            values / (spread[:size, None] + 1e-300), names["state"], names["argument"]
        )
        for kind, values in parts.items()
    }
    return pd.concat(frames, names=["part", "next state"])
