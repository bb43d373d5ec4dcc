"""The one loop that runs every built-in backend.

A backend is a module with an `Options` record and three functions, none of which changes its
arguments:

    init(rng, problem) -> state
    step(rng, state, problem) -> state, whose `progress` says what it did and whether it is done
    finish(rng, state, problem) -> Posterior

Each call gets a generator that depends only on the key and on the number of the call. Random
numbers are drawn on the host and handed to compiled code: inside a scan, drawing them would be the
main cost. A run resumes from where a fit ended, because that is the start of the fit's model.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple

import jax
from jax import Array

from gpssm_ppl.data.series import Data
from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.inference.starting import starting_point
from gpssm_ppl.inference.step_sizes import StepSizes, step_sizes
from gpssm_ppl.models.batch import Batch
from gpssm_ppl.models.gpssm import GPSSM
from gpssm_ppl.numerics.chain import Chain
from gpssm_ppl.numerics.progress import report
from gpssm_ppl.numerics.runtime import host_rng


class Problem(NamedTuple):
    model: GPSSM
    batch: Batch  # padded
    on_device: tuple[GPSSM, Batch]  # the same two, to pass to compiled code without copying
    free: dict[str, Any]  # the start's unconstrained hyperparameters
    chain: Chain  # a Gaussian about the start's states
    steps: StepSizes
    options: Any


class Progress(NamedTuple):
    note: str = "starting"
    done: bool = False


def pose(model: GPSSM, data: Data | Batch, options: Any) -> Problem:
    batch = model.prepare(data)[1].padded()
    free, chain = starting_point(model, batch)
    steps = step_sizes(model, batch, free, chain.mean)
    return Problem(model, batch, jax.device_put((model, batch)), free, chain, steps, options)


def drive(backend: ModuleType, problem: Problem, key: Array) -> Posterior:
    generators = (host_rng(key, call) for call in count())
    state = backend.init(next(generators), problem)
    while not state.progress.done:
        state = backend.step(next(generators), state, problem)
        report(state.progress.note)
    return backend.finish(next(generators), state, problem)


def as_function(backend: ModuleType) -> Callable[..., Posterior]:
    """The backend in the form that users write theirs in: run(model, data, key, **options)."""

    def run(model: GPSSM, data: Data, key: Array, **options: Any) -> Posterior:
        return drive(backend, pose(model, data, backend.Options(**options)), key)

    given = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("model", "data", "key")]
    options = backend.Options._field_defaults.items()
    given += [Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in options]
    vars(run)["__signature__"] = Signature(given)
    run.__doc__, run.__module__ = backend.Options.__doc__, backend.__name__
    return run
