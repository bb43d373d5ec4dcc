"""Each lesson runs, and shows what its text says that it shows."""

import ast
import re
import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import gpssm_ppl as gp
from gpssm_ppl.inference.registry import BACKENDS

ROOT = Path(__file__).parent.parent
LESSONS = ROOT / "studies" / "lessons"
SOURCES = {path.name: path.read_text("utf-8") for path in sorted(LESSONS.glob("*.py"))}


def class_members():
    """The names of the methods and fields of the library's classes."""
    trees = [ast.parse(path.read_text("utf-8")) for path in ROOT.glob("gpssm_ppl/**/*.py")]
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    members = [node for each in classes for node in each.body]
    methods = {node.name for node in members if isinstance(node, ast.FunctionDef)}
    return methods | {node.target.id for node in members if isinstance(node, ast.AnnAssign)}


def attributes(source):
    """The attributes that a script uses, except those of other libraries' modules."""
    nodes = list(ast.walk(ast.parse(source)))
    foreign = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)} - {"gp"}
    found = [node for node in nodes if isinstance(node, ast.Attribute)]
    return {node.attr for node in found if ast.unparse(node.value) not in foreign}


def test_lessons_use_only_names_that_the_manual_gives():
    manual = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/*.md"))
    code = " ".join(re.findall(r"^```.*?^```|`[^`\n]+`", manual, re.M | re.S))
    undocumented = class_members() - set(re.findall(r"\w+", code))
    for name, source in SOURCES.items():
        assert not re.search(r"from gpssm_ppl|gpssm_ppl\.", source), name
        assert [a for a in attributes(source) if a in undocumented or a[0] == "_"] == [], name


@pytest.mark.parametrize("name", SOURCES)
def test_a_lesson_is_listed_and_solves_each_exercise(name):
    assert name in (ROOT / "studies" / "README.md").read_text("utf-8")
    exercises, solutions = SOURCES[name].split("## Exercises")[1].split("## Solutions")
    asked = re.findall(r"^# (\d)\. ", exercises, re.M)
    assert asked and asked == re.findall(r"^# \*\*(\d)\.\*\*", solutions, re.M)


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


@pytest.mark.slow
def test_observation_noise_scatters_more_than_process_noise(lesson):
    found = lesson(1)
    assert found["misses"]["observation noise"] > 2 * found["misses"]["process noise"]
    assert set(found["parents"]["y"]) == {"x", "observation_noise"}
    assert found["rough"][:, 10:].std(1).min() > found["smooth"][:, 10:].std(1).max()
    assert np.abs(found["walks"]).max() > 10
    curves = [
        fit.transition(np.linspace(-2, 0.5)).mean(0) for fit in found["seen_clearly"].values()
    ]
    assert np.ptp(curves, 0).max() < 0.2


@pytest.mark.slow
def test_only_the_samplers_find_both_modes(lesson):
    found = lesson(2)
    one, two, uncertain = found["one_mode"], found["two_modes"], found["uncertain"]
    assert max(*one.values(), two["frigola"], two["pgas"], uncertain["pgas"]) < 0.07
    assert min(two["variational"], two["marginal"], uncertain["frigola"]) > 0.15
    assert found["merged"]["variational"] < 0.15 < found["merged"]["marginal"]
    assert found["against_q_star"]["frigola"] < 0.07 < found["against_q_star"]["pgas"]


@pytest.mark.slow
def test_the_rule_spoils_forecasts_and_the_factorisation_spoils_the_rest(lesson):
    result = (found := lesson(3))["result"]
    coverage = result.table["coverage_90"]
    assert coverage["bound"] < 0.75 and coverage.drop("bound").min() > 0.82
    f = result.levels.xs("transition", level="level")["coverage_90"]
    noise = result.levels.xs("process_noise", level="level")["estimate"]
    assert f[["variational", "frigola"]].max() < 0.6 < 0.8 < f[["marginal", "pgas"]].min()
    assert noise[["variational", "frigola"]].min() > 1.5 * noise["pgas"]
    assert max(found["before"].transition, found["all_fixed"].transition) < 0.5
    assert found["seen_clearly"].transition > 0.65
    assert abs(found["gap"].value) < found["gap"].margin


@pytest.mark.slow
def test_each_check_fails_something_and_misses_something(lesson):
    with pytest.warns(gp.ConvergenceWarning, match="20 draws"):
        found = lesson(4)
    table = found["result"].table
    assert table.coverage_90["bound"] < 0.75 < 0.85 < table.coverage_90["constant"]
    assert table.nll["constant"] > table.nll["variational"]
    assert found["dealt_r_hat"] < 1.05 and found["distance"].sd_ratio["transition"] < 0.5
    assert not found["ranks"].table.passed["variational", "process_noise[x0]"]
    misled = found["misled"].levels.coverage_90["marginal"]
    assert misled["states"] < 0.3 < 0.85 < misled["forecasts"]
    assert found["marginal_ranks"].table.passed.sum() > found["ranks"].table.passed.sum()


@pytest.mark.slow
def test_a_stock_guide_becomes_a_backend_that_overstates_the_process_noise(lesson):
    result = (found := lesson(5))["result"]
    assert not result.failures and result.fits["mean-field"].converged
    noise = result.levels.loc["mean-field", "process_noise"]
    assert noise["estimate"] > 2 * noise["truth"] and noise["coverage_90"] == 0
    assert (
        noise["truth"] < found["full"].summary().sd["process_noise[x0]"] < 0.8 * noise["estimate"]
    )
    width = result.by_horizon.width_90
    assert width["mean-field", 2] > 1.2 * width["marginal", 2]


@pytest.mark.slow
def test_the_rates_are_uncertain_and_more_so_under_a_larger_gp(lesson):
    found = lesson(6)
    sd, exact = found["uncertainty"], found["draws"]["pgas"]
    assert found["exact"].converged and sd.variational.max() < 1e-9
    assert sd.pgas.between(0.08, 0.35).all() and (sd.marginal / sd.pgas).between(0.6, 1.5).all()
    assert (exact < found["draws"]["variational"].iloc[0]).mean().between(0.1, 0.9).all()
    assert min(exact.birth.corr(exact.predation), exact.death.corr(exact.conversion)) > 0.3
    assert found["correction"].std() < 0.25 * (found["equations"] - found["states"]).std()
    assert 9 < found["periods"].pgas[0.5] < 11
    assert (found["by_size"][1.0] > 2 * found["by_size"][0.01]).all()


@pytest.mark.slow
def test_hidden_states_depend_on_the_start_and_the_pool_beats_its_average_member(lesson):
    found = lesson(7)
    np.testing.assert_allclose(*(twin.data.y for twin in found["twins"]), atol=1e-9)
    speed, (first, second) = found["train"].states[:, 1], found["paths"].values()
    assert abs(np.corrcoef(second[:, 1], speed)[0, 1]) < 0.6 < np.corrcoef(first[:, 1], speed)[0, 1]
    assert np.corrcoef(found["speed_from"](second), speed)[0, 1] > 0.95
    gentle, strong, stronger = found["disagreement"].values()
    assert gentle < strong < stronger
    scores = found["scores"]
    assert (
        scores[["an equal mixture", "the fit"]].max()
        < scores["their average"]
        < found["one_state"] - 1
    )
    assert found["levels"].coverage_90.min() > 0.5
