"""The benchmark systems of the GP state-space literature. Noises are standard deviations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpssm_ppl.data import mechanics
from gpssm_ppl.data.mechanics import bouc_wen_response
from gpssm_ppl.data.simulation import Simulation, System

__all__ = [
    "SYSTEMS",
    "Simulation",
    "System",
    "bouc_wen",
    "bouc_wen_response",
    "cartpole",
    "cartpole_reduced",
    "frigola",
    "kink",
    "simulate",
    "sinusoid",
]

CARTPOLE_STATES = ("position", "sin_angle", "cos_angle", "velocity", "angular_velocity")


def _kink_step(x: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
    # 1 / (1 + exp(-2x)) = (1 + tanh x) / 2, which cannot overflow.
    return 0.8 + (x + 0.2) * (1 - 2.5 * (1 + np.tanh(x)))


def _sinusoid_step(x: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
    return 3 * np.sin(3 * x)


def _frigola_step(x: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
    return np.where(x < 4, x + 1, 21 - 4 * x)


def kink(*, process_noise: float = 0.05, observation_noise: float = 0.08**0.5) -> System:
    """f(x) = 0.8 + (x + 0.2) (1 - 5 / (1 + exp(-2x))): Cundy (2017), equation 4.19."""
    return System("kink", _kink_step, process_noise, observation_noise, [0.5], length=600)


def sinusoid(*, process_noise: float = 0.1, observation_noise: float = 0.1) -> System:
    """f(x) = 3 sin(3x): Turner, Deisenroth and Rasmussen (2010)."""
    return System("sinusoid", _sinusoid_step, process_noise, observation_noise, [0.5], length=100)


def frigola(*, process_noise: float = 1.0, observation_noise: float = 1.0) -> System:
    """f(x) = x + 1 below 4, else 21 - 4x: Frigola, Chen and Rasmussen (2014)."""
    return System("frigola", _frigola_step, process_noise, observation_noise, [0.0], length=500)


def cartpole(*, process_noise: ArrayLike = 0.0, observation_noise: ArrayLike = 0.01) -> System:
    """A pole hanging from a cart that is pushed at random, with all five states observed."""
    return System(
        "cartpole",
        mechanics.cartpole_step,
        process_noise,
        observation_noise,
        [0.0, 0.0, 1.0, 0.0, 0.0],
        inputs=mechanics.cartpole_forces,
        length=40,
        output_names=CARTPOLE_STATES,
        input_names=("force", "previous_force"),
    )


def cartpole_reduced(
    *, process_noise: ArrayLike = 0.0, observation_noise: ArrayLike = 0.01
) -> System:
    """The cart-pole with its two velocities hidden."""
    return replace(
        cartpole(process_noise=process_noise),
        name="cartpole_reduced",
        observation_noise=observation_noise,
        num_outputs=3,
        output_names=CARTPOLE_STATES[:3],
    )


def bouc_wen(
    *, process_noise: ArrayLike = 0.0, observation_noise: float = 8e-6, sample_rate: float = 4000.0
) -> System:
    """A hysteretic oscillator under a multisine force, which is held over each sample.

    Its states are displacement (observed, in metres), velocity and the hysteretic force.
    """
    mechanics.bouc_wen_substeps(sample_rate)
    return System(
        "bouc_wen",
        partial(mechanics.bouc_wen_step, sample_rate=sample_rate),
        process_noise,
        observation_noise,
        [0.0, 0.0, 0.0],
        inputs=partial(mechanics.multisine, sample_rate=sample_rate),
        length=400,
        num_outputs=1,
        output_names=("displacement",),
        input_names=("force",),
    )


SYSTEMS: dict[str, Callable[..., System]] = {
    "kink": kink,
    "sinusoid": sinusoid,
    "frigola": frigola,
    "cartpole": cartpole,
    "cartpole_reduced": cartpole_reduced,
    "bouc_wen": bouc_wen,
}


def simulate(
    name_or_system: str | System, length: int | None = None, seed: int = 0, **settings: Any
) -> Simulation:
    """Run a built-in system or your own. `settings`, such as `observation_noise`, change it."""
    if isinstance(name_or_system, System):
        build, known = partial(replace, name_or_system), list(vars(name_or_system))
    elif name_or_system in SYSTEMS:
        build = partial(SYSTEMS[name_or_system])
        known = list(signature(build).parameters)
    else:
        raise ValueError(f"Unknown system {name_or_system!r}. Choose from {', '.join(SYSTEMS)}.")
    if unknown := [setting for setting in settings if setting not in known]:
        raise ValueError(f"Unknown setting {unknown[0]!r}. This system takes {', '.join(known)}.")
    return build(**settings).simulate(length, seed)
