import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

from gpssm_ppl.data import mechanics, systems
from gpssm_ppl.data.systems import SYSTEMS, System, simulate

TIGHT = {"rtol": 1e-10, "atol": 1e-13, "method": "DOP853"}


@pytest.mark.parametrize("name", SYSTEMS)
def test_runs_are_seeded_and_systems_survive_pickling(name):
    run = simulate(name, 20, seed=1)
    again = pickle.loads(pickle.dumps(run.system)).simulate(20, seed=1)
    assert_array_equal(run.data.y, again.data.y)
    assert (run.data.y != simulate(name, 20, seed=2).data.y).all()
    assert run.states.shape == (20, run.system.state_dim)
    assert run.data.y.shape == (20, run.system.num_outputs)
    assert_array_equal(run[5:9].states, run.states[5:9])
    assert_array_equal(run[5:9].data.y, run.data.y[5:9])


@pytest.mark.parametrize(
    ("name", "f", "process_sd", "observation_sd"),
    [
        ("kink", lambda x: 0.8 + (x + 0.2) * (1 - 5 / (1 + np.exp(-2 * x))), 0.05, 0.08**0.5),
        ("sinusoid", lambda x: 3 * np.sin(3 * x), 0.1, 0.1),
        ("frigola", lambda x: np.minimum(x + 1, 21 - 4 * x), 1, 1),
    ],
)
def test_one_state_systems_follow_their_published_equations(name, f, process_sd, observation_sd):
    run = simulate(name, 4000)
    x = run.states
    assert_allclose(run.system.transition(x, run.data.u), f(x), atol=1e-12)
    assert (x[1:] - f(x[:-1])).std() == pytest.approx(process_sd, rel=0.05)
    assert (run.data.y - x).std() == pytest.approx(observation_sd, rel=0.05)


@pytest.mark.filterwarnings("error")
def test_kink_stays_finite_under_huge_noise():
    assert np.isfinite(simulate("kink", 2000, process_noise=300).data.y).all()


def test_an_input_at_step_3_first_acts_at_step_4():
    def impulse(rng, length):
        return np.arange(length) == 3

    system = System("sum", np.add, 0, 0, [2.0], inputs=impulse, emission=lambda x: 10 * x)
    assert_array_equal(system.simulate(6).data.y[:, 0], [20, 20, 20, 20, 30, 30])


def test_cartpole_matches_lagranges_equations():
    def rates(t, state, force):
        _, angle, velocity, spin = state
        coupling = 0.5 * 0.3 * np.cos(angle)
        mass = [[1.0, coupling], [coupling, 0.5 * 0.6**2 / 3]]
        loads = [force - 0.1 * velocity + 0.15 * spin**2 * np.sin(angle), -1.4715 * np.sin(angle)]
        return [velocity, spin, *np.linalg.solve(mass, loads)]

    run = simulate("cartpole", 15)
    assert_array_equal(run.data.u[1:, 1], run.data.u[:-1, 0])
    state = np.zeros(4)
    for (force, previous), expected in zip(run.data.u, run.states[1:], strict=False):
        for push, seconds in ((previous, 0.1 / 3), (force, 0.2 / 3)):
            state = solve_ivp(rates, (0, seconds), state, args=(push,), **TIGHT).y[:, -1]
        x, angle, velocity, spin = state
        assert_allclose(expected, [x, np.sin(angle), np.cos(angle), velocity, spin], atol=1e-4)


def test_a_free_cartpole_without_friction_keeps_its_energy(monkeypatch):
    monkeypatch.setattr(mechanics, "FRICTION", 0.0)
    start = [0, np.sin(2.5), np.cos(2.5), 1, 0]
    states = System(
        "free", mechanics.cartpole_step, 0, 0, start, inputs=lambda rng, n: np.zeros((n, 2))
    ).simulate(40)
    _, _, cos, velocity, spin = states.states.T
    energy = velocity**2 / 2 + 0.15 * velocity * spin * cos + 0.03 * spin**2 - 1.4715 * cos
    assert cos.max() > 0.9
    assert_allclose(energy, energy[0], rtol=1e-4)


def test_the_reduced_cartpole_hides_the_velocities():
    reduced = simulate("cartpole_reduced", 10, observation_noise=0)
    assert_array_equal(reduced.data.y, simulate("cartpole", 10).states[:, :3])


def bouc_wen_rates(t, state, force):
    y, v, z = state
    hysteresis = 5e4 * v - 1e3 * (0.8 * abs(v) * z - 1.1 * v * abs(z))
    return [v, (force(t) - 10 * v - 5e4 * y - z) / 2, hysteresis]


def test_bouc_wen_matches_an_adaptive_solver():
    run = simulate("bouc_wen", 120)
    states = [np.zeros(3)]
    for force in run.data.u[:-1, 0]:
        held = (lambda t, force=force: force,)
        states.append(
            solve_ivp(bouc_wen_rates, (0, 1 / 4000), states[-1], args=held, **TIGHT).y[:, -1]
        )
    scale = np.abs(states).max(axis=0)
    assert_allclose(run.states / scale, states / scale, atol=1e-4)


def test_bouc_wen_response_follows_the_force_between_samples():
    def force(t):
        return 60 * np.sin(2 * np.pi * 30 * t) + 40 * np.cos(2 * np.pi * 120 * t)

    t = np.arange(75) / 750
    exact = solve_ivp(bouc_wen_rates, (0, t[-1]), [0, 0, 0], args=(force,), t_eval=t, **TIGHT).y[0]
    assert_allclose(systems.bouc_wen_response(force(t)), exact, atol=1e-4 * np.abs(exact).max())


def test_the_multisine_has_the_benchmarks_band_and_strength():
    force = systems.bouc_wen(sample_rate=750).inputs(np.random.default_rng(0), 8192)[:, 0]
    excited = np.fft.rfftfreq(8192, 1 / 750)[np.abs(np.fft.rfft(force)) > 1e-6]
    assert_allclose(excited[[0, -1]], [5, 150], atol=0.1)
    assert force.std() == pytest.approx(50)


@pytest.mark.parametrize(
    ("system", "settings", "message"),
    [
        ("kinky", {}, "Choose from kink"),
        ("kink", {"noise": 1}, "takes process_noise, observation_noise"),
        ("kink", {"process_noise": -1}, "process_noise must be"),
        ("kink", {"length": 0}, "at least 1"),
        ("kink", {"seed": -1}, "seed must be"),
        ("bouc_wen", {"sample_rate": 100}, "above 300 Hz"),
        (systems.kink(), {"transition": lambda x, u: x[0]}, "must return shape"),
        (systems.kink(), {"transition": lambda x, u: x * np.inf}, "finite at step 1"),
        (systems.kink(), {"num_outputs": 2}, "emission must have shape"),
    ],
)
def test_bad_settings_are_refused(system, settings, message):
    with pytest.raises(ValueError, match=message):
        simulate(system, **settings)
