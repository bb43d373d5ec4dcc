"""The library against the obvious way to do the same job, on the same cores."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpyro.infer import SVI, Trace_ELBO

import gpssm_ppl as gp
from gpssm_ppl.numerics.expectations import Regression, psi_statistics
from gpssm_ppl.numerics.linalg import invert
from gpssm_ppl.numerics.runtime import compiled, in_float64
from gpssm_ppl.numerics.sparse_gp import SparseGP
from studies.speed.clock import leads, timed, warm_seconds

LEARNING_RATES = (0.003, 0.01, 0.03)
NUTS_OPTIONS = {"chains": 2, "warmup": 300, "draws": 300}  # under a third of its default work
SVI_ROUND = 250  # steps between looks at the bound, which are not timed


def direct_psi(part: SparseGP, data: Regression) -> tuple[Array, Array]:
    """Cundy's eqs. 4.4 and 4.5 as printed, for each output, time and pair of inducing inputs."""
    certain = data.input_mean.shape[-1] - data.input_cov.shape[-1]

    def one(z: Array, scale: Array, mean: Array, cov: Array, target: Array, cross: Array) -> tuple:
        cov, cross, width = jnp.pad(cov, (0, certain)), jnp.pad(cross, (0, certain)), scale**2

        def overlap(gaps: Array, width: Array) -> tuple[Array, Array]:
            # Unrolled: LAPACK on a stack of tiny matrices is no faster, and can deadlock.
            precision, log_det = invert(jnp.diag(width) + cov)
            pulls, height = gaps @ precision, jnp.exp((jnp.log(width).sum() - log_det) / 2)
            return height * jnp.exp(-(pulls * gaps).sum(-1) / 2), pulls

        single, pulls = overlap(z - mean, width)
        apart = jnp.exp(-((z[:, None] - z) ** 2 / width).sum(-1) / 4)
        pair = apart * overlap((z[:, None] + z) / 2 - mean, width / 2)[0]
        return single * (target + pulls @ cross), pair

    each = jax.vmap(jax.vmap(one, (0, 0, None, None, 0, 0)), (None, None, 0, 0, 0, 0))
    terms = each(part.inducing, part.lengthscale, *data[:3], data.cross_cov)
    return terms[0].sum(0), terms[1].sum(0)


@in_float64
def psi(states: int, inputs: int, count: int, length: int) -> dict:
    """Ψ1 and Ψ2, with their gradient in the states' moments, Z and the lengthscales."""
    normal, width = np.random.default_rng(0).standard_normal, states + inputs
    root, ones = 0.2 * normal((length, states, states)), np.ones((length, states))
    data = Regression(normal((length, width)), root @ root.mT, normal(ones.shape), ones, root, ones)
    inducing, lengthscale = normal((states, count, width)), np.full((states, width), 2.0)
    at = jax.device_put((SparseGP.prior("se", inducing, lengthscale, ones[0]), data))
    seconds, values = [], []
    for statistics in (psi_statistics, direct_psi):

        def total(at: tuple, statistics=statistics) -> Array:
            return sum((term**2).sum() for term in statistics(*at))

        call = partial(compiled(jax.value_and_grad(total)), at)
        seconds.append(warm_seconds(call))
        values.append(call()[0])
    np.testing.assert_allclose(*values, rtol=1e-9)
    return {"ours": seconds[0], "theirs": seconds[1]}


@in_float64
def against_svi(data: gp.Series, states: int, steps: int) -> dict:
    """Seconds, once compiled, to come within a nat of the optimum from one start with Z fixed.

    Adam gets the best of three learning rates, each decaying over `steps` steps.
    """
    model = gp.bind(gp.GPSSM(states), data, start=leads(data, states))
    fit = partial(gp.fit, model, data, "variational", move_inducing=False)
    trace = fit(tolerance=1e-6).objective_trace
    goal = trace[-1] - 1
    ours = warm_seconds(lambda: fit(max_iterations=int(np.argmax(trace > goal)) or 1).seconds, 3)
    guide, outcomes = gp.GaussianMarkovGuide(model, data), []
    for rate in LEARNING_RATES:
        svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(rate, steps)), Trace_ELBO())

        @compiled
        def advance(state: tuple, svi: SVI = svi) -> tuple:
            return jax.lax.scan(lambda s, _: svi.stable_update(s, data), state, length=SVI_ROUND)[0]

        state, seconds = svi.init(jax.random.key(0), data), 0.0
        advance(state)
        for _ in range(steps // SVI_ROUND):
            took, state = timed(partial(advance, state))
            seconds += took
            if (short := goal - float(guide.evaluate(svi.get_params(state))[0])) < 0:
                break
        outcomes.append((max(short, 0), seconds))
    short, theirs = min(outcomes)
    return {"ours": ours, "theirs": theirs, "nats_short": short}


def against_nuts(variance: float) -> dict:
    """Seconds for each effective draw of the slowest among the noises and f, warm-up included."""
    data = gp.simulate("kink", 600, observation_noise=variance**0.5).data
    model, found = gp.bind(gp.GPSSM(), data), {}
    for side, backend, options in (("ours", "pgas", {}), ("theirs", "nuts", NUTS_OPTIONS)):
        fit = gp.fit(model, data, backend, **options)
        found[side] = fit.seconds / fit.diagnostics["ess_bulk"]
        found[f"{backend}_r_hat"] = fit.diagnostics["r_hat"]
    return found
