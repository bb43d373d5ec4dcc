"""`frigola`: MCMC on the optimal q*(x), with stochastic variational steps on the rest.

Frigola, Chen and Rasmussen (2014), *Variational Gaussian process state-space models*. Under the
factorisation q(x) q(v), the best q(x) for a given q(v) = N(μ, Σ) is (Cundy's eq. 2.23)

    q*(x) ∝ p(x_0) Π_t p(y_t | x_t) N(x_{t+1} | mean + A_t μ, Q) exp(-½ tr Q⁻¹(B_t + A_t Σ A_tᵀ)).

Each iteration, with η the natural parameters of q(v) and η̂ their optimum for the current paths:

1. a sweep of conditional SMC with ancestor sampling on q*(x), for each of several chains;
2. η ← (1 - ρ) η + ρ η̂, which is a natural-gradient step of size ρ;
3. an Adam step on the hyperparameters and Z, up the bound as estimated from the paths.

While step 3 changes the basis in which η is written, ρ = 1. Then the hyperparameters are held and
ρ = 3/(k + 3) averages out the sampling noise, and forgets its start sooner than 1/k would. A long
series is visited in windows of one stored path.

It gives up the dependence between x and f, and all uncertainty about the hyperparameters.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from gpssm_ppl.data.series import Data
from gpssm_ppl.inference import csmc
from gpssm_ppl.inference.posterior import Posterior, draw_paths, state_draws
from gpssm_ppl.inference.starting import starting_point, system_along
from gpssm_ppl.inference.step_sizes import hyperparameter_steps
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.models.state_space import StateSpace, collapse, path_evidence
from gpssm_ppl.numerics.linalg import gram
from gpssm_ppl.numerics.progress import report
from gpssm_ppl.numerics.runtime import compiled, host_rng
from gpssm_ppl.numerics.sparse_gp import Evidence

ROUND = 40  # iterations between tests of convergence
WINDOW_SWEEPS = 3  # a window was last visited under other parameters, so one sweep is too few
ADAM = optax.scale_by_adam(b1=0.7, b2=0.95)


class State(NamedTuple):
    free: dict[str, Any]
    inducing: dict[str, Any]
    adam: Any
    natural: dict[str, Evidence]  # η of each q(v), less the prior's
    system: StateSpace  # with that q(v), as it was before the last Adam step


class Outcome(NamedTuple):
    """What one iteration saw, before its Adam step."""

    objective: Any  # the bound without the entropy of q*(x), which has no closed form
    gradient: dict[str, Any]
    sites: dict[str, Any]
    factors: dict[str, Any]


@compiled(static_argnames="windowed")
def iterate(
    model: GPSSM,
    state: State,
    rows: Batch,
    paths: Array,
    weight: Array,
    rates: tuple,
    rho: float,
    random: csmc.Randomness,
    windowed: bool,
) -> tuple[State, Array, Outcome]:
    """One iteration on a stack of chains or windows, each of whose rows counts by `weight`."""

    def sweep(batch: Batch, path: Array, random: csmc.Randomness) -> Array:
        if not windowed:
            return csmc.sweep(state.system, batch, path, random, exact=False)
        # Its first and last states tie a window to the rest of the path.
        inner = batch.rows(slice(1, None))
        return path.at[1:].set(
            csmc.sweep(state.system, inner, path[1:], random, exact=False, before=path[0])
        )

    paths = jax.lax.scan(lambda old, r: (jax.vmap(sweep)(rows, old, r), None), paths, random)[0]

    def objective(free: dict, inducing: dict) -> tuple[Array, tuple]:
        values, log_prior = model.constrain(free)
        system = model.with_inducing(inducing).state_space(values)
        each = jax.vmap(partial(path_evidence, system, exact=False, weight=weight))(rows, paths)
        evidence, rest = jax.tree.map(lambda leaf: leaf.sum(0), each)
        marginal = _jackknifed(each[0]) if windowed else collapse(evidence)[0]
        return marginal + rest + log_prior, (values, system, evidence)

    climb = jax.value_and_grad(objective, (0, 1), has_aux=True)
    (value, (values, system, optimum)), gradient = climb(state.free, state.inducing)
    natural = jax.tree.map(lambda old, new: (1 - rho) * old + rho * new, state.natural, optimum)
    _, means, factors = collapse(natural)
    system = system.given(means, jax.tree.map(gram, factors))

    direction, adam = ADAM.update(gradient, state.adam)
    before = state.free, state.inducing
    free, inducing = jax.tree.map(lambda x, r, d: x + r * d, before, rates, direction)
    outcome = Outcome(value, gradient[0], values | means, factors)
    return State(free, inducing, adam, natural, system), paths, outcome


def _jackknifed(windows: dict[str, Evidence]) -> Array:
    """The log marginal over v, less its optimism: a mini-batch's own q(v) fits it too well.

    That bias falls as one over the rows, so leaving out each window in turn measures it.
    """
    count = len(windows["v"].constant)
    others = jax.tree.map(lambda leaf: (leaf.sum(0) - leaf) * count / (count - 1), windows)
    whole = collapse(jax.tree.map(lambda leaf: leaf.sum(0), windows))[0]
    return count * whole - (count - 1) * jax.vmap(collapse)(others)[0].mean()


def _windows(
    length: int, window: int, count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Row numbers of `count` windows that share only their ends, cycling over the whole series.

    The last row is followed by the first, where a sequence begins, so no row is always an end.
    """
    while True:
        begins = rng.integers(length) + window * rng.permutation(length // window)
        for chosen in begins[: len(begins) // count * count].reshape(-1, count):
            yield (chosen[:, None] + np.arange(window + 1)) % length


def run(
    model: GPSSM,
    data: Data,
    key: Array,
    *,
    chains: int = 4,
    particles: int = 12,
    max_iterations: int = 600,
    learning_rate: float = 0.04,
    tolerance: float = 0.5,
    window: int = 512,
) -> Posterior:
    """Frigola's MCMC over the optimal q(x), with natural-gradient steps on q(v).

    It has converged when the mean gradient of a round promises under `tolerance` nats for each
    window's worth of rows. A series of over 2 × `chains` × `window` rows is taken in mini-batches.
    """
    batch, rng = model.prepare(data)[1].padded(), host_rng(key)
    free, start = starting_point(model, batch)
    length = batch.length
    windowed = length > 2 * max(chains, 2) * window
    chains = max(chains, 2) if windowed else chains  # the jackknife needs two windows
    paths = draw_paths(start, batch, rng, 1 if windowed else chains, padded=True)
    windows = _windows(length, window, chains, rng)
    if windowed:
        weight = (np.arange(window + 1) > 0) * length / (chains * window)
    else:
        weight = np.full(len(batch.y), 1 / chains)
        everything = jax.device_put(jax.tree.map(lambda leaf: np.stack([leaf] * chains), batch))

    inducing = model.binding.inducing
    flat_prior = {
        site: Evidence(
            np.zeros(len(z)), np.zeros(z.shape[:2]), np.zeros((*z.shape[:2], z.shape[1]))
        )
        for site, z in inducing.items()
    }
    system = system_along(model, free, batch, start.mean)
    state = State(free, inducing, jax.jit(ADAM.init)((free, inducing)), flat_prior, system)
    steps = hyperparameter_steps(model, batch, jax.device_get(model.values(free)))
    trace: list[float] = []

    def advance(rate: float, rho: float) -> Outcome:
        nonlocal state
        # A step in C or d must be small beside the observation noise.
        scales = {n: np.sqrt(np.minimum(2 * length * steps[n], 1.0)) for n in free}
        rates = {n: rate * scales[n] for n in free}, dict.fromkeys(inducing, rate / 4)
        where = (0, next(windows)) if windowed else (slice(None), slice(None))
        rows = batch.rows(where[1]) if windowed else everything
        sweeps = (WINDOW_SWEEPS, chains, window) if windowed else (1, chains, len(batch.y))
        random = csmc.randomness(rng, (*sweeps, batch.y.shape[1]), model.state_dim, particles)
        state, paths[where], outcome = iterate(
            model, state, rows, paths[where], weight, rates, rho, random, windowed
        )
        trace.append(float(outcome.objective))
        report(f"iteration {len(trace)}")
        return jax.device_get(outcome)

    converged = False
    while not converged and len(trace) < max_iterations:
        count = min(ROUND, max_iterations - len(trace))
        gradients = [advance(learning_rate, 1.0).gradient for _ in range(count)]
        promise = sum((steps[n] * np.mean([g[n] for g in gradients], 0) ** 2).sum() for n in free)
        converged = count == ROUND and promise / 2 < tolerance * max(length / window, 1)
    for fraction in np.linspace(1, 0, ROUND):
        advance(float(learning_rate * fraction**2), 1.0)

    # Between two kept draws every row is swept once: that takes many mini-batches.
    passes = length // window // chains if windowed else 1
    kept = np.empty(
        (max(state_draws(batch, model.state_dim, 200) // chains // passes, 4), *paths.shape)
    )
    for draw in range(len(kept)):
        for part in range(passes):
            outcome = advance(0.0, 3 / (3 + draw * passes + part))
        kept[draw] = paths
    kept = kept[:, :, :length]
    renewed = (kept[1:] != kept[:-1]).any(-1).mean()
    return Posterior.from_point(
        model.with_inducing(jax.device_get(state.inducing)),
        outcome.sites,
        kept.reshape(-1, length, model.state_dim),
        outcome.factors,
        smoother="frigola",
        converged=bool(converged),
        iterations=len(trace),
        objective_trace=np.array(trace),
        diagnostics={"states_renewed_per_sweep": float(renewed)},
    )
