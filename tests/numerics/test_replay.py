import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gpssm_ppl.models.state_space import Gaussian
from gpssm_ppl.numerics import replay
from gpssm_ppl.numerics.linalg import gram
from gpssm_ppl.numerics.runtime import compiled

STATE = Gaussian(np.arange(2.0), np.eye(2))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Each call is like a new process. It returns the result, and whether it had to trace."""
    monkeypatch.setenv(replay.SWITCH, "1")
    monkeypatch.setattr(replay, "compilation_folder", lambda: str(tmp_path))

    def call(state, rule):
        traced = []

        def moved(state, rule):
            traced.append(True)
            return Gaussian(state.mean + 1, rule(2 * state.cov))

        return compiled(moved, static_argnames="rule")(state, rule), bool(traced)

    return call


def test_a_program_is_traced_once_for_each_kind_of_argument(run):
    assert run(STATE, gram)[1]
    found, traced = run(Gaussian(np.ones(2), np.eye(2)), gram)
    assert not traced
    jax.tree.map(np.testing.assert_array_equal, found, Gaussian(np.full(2, 2), 4 * np.eye(2)))
    assert run(Gaussian(np.ones(3), np.eye(3)), gram)[1]
    np.testing.assert_array_equal(run(STATE, jnp.negative)[0].cov, -2 * np.eye(2))


def rule_of_the_users(cov):
    return cov


def test_the_users_code_is_always_traced(run):
    assert all(run(STATE, rule)[1] for rule in 2 * [rule_of_the_users, lambda cov: cov])


def test_a_damaged_program_is_traced_again(run, tmp_path):
    run(STATE, gram)
    (path,) = (tmp_path / "traced").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert [run(STATE, gram)[1] for _ in range(2)] == [True, False]
