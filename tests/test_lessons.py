"""Each lesson runs, and shows what its text says that it shows."""

import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import gpssm_ppl as gp
from gpssm_ppl.inference.registry import BACKENDS

LESSONS = Path(__file__).parent.parent / "studies" / "lessons"
pytestmark = pytest.mark.slow


@pytest.fixture
def lesson(monkeypatch, tmp_path):
    """A function that runs a lesson by number, and returns its variables."""

    def draw():
        plt.gcf().canvas.draw()
        plt.close("all")

    monkeypatch.setattr(plt, "show", draw)
    monkeypatch.chdir(tmp_path)
    float64 = jax.enable_x64.value
    yield lambda number: runpy.run_path(str(next(LESSONS.glob(f"{number}_*.py"))))
    jax.config.update("jax_enable_x64", float64)
    BACKENDS.pop("mean-field", None)


def test_observation_noise_scatters_more_than_process_noise(lesson):
    found = lesson(1)
    assert found["misses"]["observation noise"] > 2 * found["misses"]["process noise"]
    assert set(found["parents"]["y"]) == {"x", "observation_noise"}


def test_only_the_samplers_find_both_modes(lesson):
    found = lesson(2)
    one, two, uncertain = found["one_mode"], found["two_modes"], found["uncertain"]
    assert max(*one.values(), two["frigola"], two["pgas"], uncertain["pgas"]) < 0.07
    assert min(two["variational"], two["gpil"], uncertain["frigola"]) > 0.15


def test_the_rule_spoils_forecasts_and_the_factorisation_spoils_the_rest(lesson):
    result = lesson(3)["result"]
    coverage = result.table["coverage_90"]
    assert coverage["bound"] < 0.75 and coverage.drop("bound").min() > 0.82
    f = result.levels.xs("transition", level="level")["coverage_90"]
    noise = result.levels.xs("process_noise", level="level")["estimate"]
    assert f[["variational", "frigola"]].max() < 0.6 < 0.8 < f["pgas"]
    assert noise[["variational", "frigola"]].min() > 1.5 * noise["pgas"]


def test_each_check_fails_something_and_misses_something(lesson):
    with pytest.warns(gp.ConvergenceWarning, match="20 draws"):
        found = lesson(4)
    table = found["result"].table
    assert table.coverage_90["bound"] < 0.75 < 0.85 < table.coverage_90["constant"]
    assert table.nll["constant"] > table.nll["variational"]
    assert found["dealt_r_hat"] < 1.05 and found["distance"].sd_ratio["transition"] < 0.5
    assert not found["ranks"].table.passed["variational", "process_noise[x0]"]


def test_a_stock_guide_becomes_a_backend_that_overstates_the_process_noise(lesson):
    result = lesson(5)["result"]
    assert not result.failures and result.fits["mean-field"].converged
    noise = result.levels.loc["mean-field", "process_noise"]
    assert noise["estimate"] > 2 * noise["truth"] and noise["coverage_90"] == 0
