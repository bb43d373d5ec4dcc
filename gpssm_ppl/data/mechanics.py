"""The equations of motion of the cart-pole and the Bouc-Wen oscillator, in SI units.

Cart-pole (Cundy 2017, section 4.3.2): a uniform pole of mass m and length l swings on a cart of
mass M with friction b. With the angle θ measured from hanging straight down,

    (M + m) x'' + (m l / 2) (θ'' cos θ - θ'² sin θ) = F - b x'
    (2 l / 3) θ'' + x'' cos θ + g sin θ = 0

Bouc-Wen (Noël and Schoukens 2016, "Hysteretic benchmark with a dynamic nonlinearity"): a mass on
a spring, with a hidden hysteretic force z,

    m y'' + c y' + k y + z = F
    z' = α y' - β (γ |y'| z + δ y' |z|)

Both are integrated by the classical fourth-order Runge-Kutta method.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

CART_MASS, POLE_MASS, POLE_LENGTH, FRICTION, GRAVITY = 0.5, 0.5, 0.6, 0.1, 9.81
CARTPOLE_STEP = 0.1
CARTPOLE_SUBSTEPS = 18
MAX_FORCE = 10.0

MASS, DAMPING, STIFFNESS = 2.0, 10.0, 5e4
ALPHA, BETA, GAMMA, DELTA = 5e4, 1e3, 0.8, -1.1
BOUC_WEN_INTEGRATION_RATE = 12_000
MULTISINE_BAND, MULTISINE_RMS, MULTISINE_SECONDS = (5.0, 150.0), 50.0, 8192 / 750


def _runge_kutta(
    rates: Callable[[np.ndarray, Any], np.ndarray], state: np.ndarray, forces: Any, dt: float
) -> np.ndarray:
    """One step, given the force at its start, middle and end. States run along the first axis."""
    start, middle, end = forces
    k1 = rates(state, start)
    k2 = rates(state + dt / 2 * k1, middle)
    k3 = rates(state + dt / 2 * k2, middle)
    k4 = rates(state + dt * k3, end)
    return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def _cartpole_rates(state: np.ndarray, force: Any) -> np.ndarray:
    _, angle, velocity, spin = state
    sin, cos = np.sin(angle), np.cos(angle)
    push = force - FRICTION * velocity
    push = push + POLE_MASS * sin * (POLE_LENGTH / 2 * spin**2 + 0.75 * GRAVITY * cos)
    acceleration = push / (CART_MASS + POLE_MASS * (1 - 0.75 * cos**2))
    angular_acceleration = -1.5 / POLE_LENGTH * (acceleration * cos + GRAVITY * sin)
    return np.array([velocity, spin, acceleration, angular_acceleration])


def cartpole_step(x: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Advance (position, sin θ, cos θ, velocity, θ') under (force, previous force).

    The previous force acts for the first third of the step.
    """
    position, sin, cos, velocity, spin = x.T
    state = np.array([position, np.arctan2(sin, cos), velocity, spin])
    for substep in range(CARTPOLE_SUBSTEPS):
        force = u[:, 1] if 3 * substep < CARTPOLE_SUBSTEPS else u[:, 0]
        state = _runge_kutta(_cartpole_rates, state, [force] * 3, CARTPOLE_STEP / CARTPOLE_SUBSTEPS)
    position, angle, velocity, spin = state
    return np.column_stack([position, np.sin(angle), np.cos(angle), velocity, spin])


def cartpole_forces(rng: np.random.Generator, length: int) -> np.ndarray:
    """Uniform random forces, each beside the one before it."""
    force = rng.uniform(-MAX_FORCE, MAX_FORCE, length)
    return np.column_stack([force, np.append(0.0, force[:-1])])


def _bouc_wen_rates(state: np.ndarray, force: Any) -> np.ndarray:
    y, velocity, z = state
    acceleration = (force - DAMPING * velocity - STIFFNESS * y - z) / MASS
    hysteresis = ALPHA * velocity - BETA * (GAMMA * abs(velocity) * z + DELTA * velocity * abs(z))
    return np.array([velocity, acceleration, hysteresis])


def bouc_wen_substeps(sample_rate: float) -> int:
    """Integration steps to a sample, at a sample rate fast enough to carry the multisine."""
    slowest = 2 * MULTISINE_BAND[1]
    if not slowest < sample_rate <= 1e6:
        raise ValueError(f"sample_rate must be above {slowest:g} Hz and at most 1 MHz.")
    return ceil(BOUC_WEN_INTEGRATION_RATE / sample_rate)


def bouc_wen_step(x: np.ndarray, u: np.ndarray, sample_rate: float) -> np.ndarray:
    """Advance (displacement, velocity, hysteretic force) by one sample of constant force."""
    state, substeps = x.T, bouc_wen_substeps(sample_rate)
    for _ in range(substeps):
        state = _runge_kutta(_bouc_wen_rates, state, [u[:, 0]] * 3, 1 / (sample_rate * substeps))
    return state.T


def bouc_wen_response(force: ArrayLike, sample_rate: float = 750.0) -> np.ndarray:
    """The displacement (time,) in metres, from rest, under samples of a smooth force in newtons.

    The force between samples is found by Fourier interpolation, which is exact for whole periods
    of a multisine. For the steady state, repeat the period and keep the last one.
    """
    from scipy.signal import resample  # slow to import, and needed nowhere else

    force = np.asarray(force, float)
    if force.ndim != 1 or not force.size or not np.isfinite(force).all():
        raise ValueError("force must be finite numbers of shape (time,).")
    substeps = bouc_wen_substeps(sample_rate)
    half_steps = resample(force, 2 * substeps * len(force))
    states = np.zeros((substeps * (len(force) - 1) + 1, 3))
    for k in range(len(states) - 1):
        forces = half_steps[2 * k : 2 * k + 3]
        states[k + 1] = _runge_kutta(_bouc_wen_rates, states[k], forces, 1 / sample_rate / substeps)
    return states[::substeps, 0]


def multisine(rng: np.random.Generator, length: int, sample_rate: float) -> np.ndarray:
    """The benchmark's force: equal sines from 5 to 150 Hz with random phases, 50 N RMS."""
    period = max(length, round(MULTISINE_SECONDS * sample_rate))
    frequencies = np.fft.rfftfreq(period, 1 / sample_rate)
    excited = (MULTISINE_BAND[0] <= frequencies) & (frequencies <= MULTISINE_BAND[1])
    force = np.fft.irfft(excited * np.exp(2j * np.pi * rng.random(len(excited))), period)
    return MULTISINE_RMS / force.std() * force[:length, None]
