import jax
import numpy as np
import pandas as pd
import pytest

import gpssm_ppl as gp
from gpssm_ppl.inference.registry import BACKENDS, Backend
from gpssm_ppl.runner import study as runner

MODEL = gp.GPSSM(1, 8)
SMALL = {"horizon": 3, "stride": 5, "workers": 1}
KINK = {"system": "kink", "length": 50, "test_length": 12}
STUDY_FILE = """
horizon = 3
stride = 5
[data.record]
file = "record.csv"
outputs = ["y"]
length = 50
[models.small]
num_inducing = 8
priors = {process_noise = 0.1}
[backends]
wide = {backend = "guess", noise = 2.0}
constant = {}
"""


def guess(model, data, key, *, noise=0.5):
    """Takes the outputs for the states, and the prior mean for f."""
    if noise > 100:
        raise FloatingPointError("too noisy")
    one = np.ones((2, 1))
    sites = {"x": np.stack([data[0].y - 1, data[0].y + 1]), "v": np.zeros((2, 1, 8))}
    sites |= {"lengthscale": one[..., None], "signal_sd": one, "process_noise": one}
    return gp.Posterior.from_samples(model, sites | {"observation_noise": noise * one})


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(BACKENDS, "guess", Backend(guess))


def test_a_grid_gives_one_tidy_table_and_a_report(tmp_path):
    data = {"<i>kink": KINK | {"vary": {"observation_noise": [0.1, 0.3]}}}
    backends = {"=1+1": "guess", "broken": ("guess", {"noise": 1e3})}
    with pytest.warns(RuntimeWarning, match="4 of 8 cells failed"):
        study = gp.run_study(data, MODEL, backends, seeds=2, **SMALL)
    assert study.axes == ["data", "observation_noise", "model", "backend"]
    assert set(study.failures["error"]) == {"FloatingPointError: too noisy"}
    assert study.summary()["failed"].tolist() == [0, 2, 0, 2]
    assert study.summary("observation_noise")["truth"].tolist() == pytest.approx([0.1, 0.3])

    run = gp.simulate("kink", 62, seed=1, observation_noise=0.3)
    alone = gp.compare(MODEL, run[:50], run[50:], "guess", 3, seed=1, baselines=False, stride=5)
    cell = study.table.query("observation_noise == 0.3 and seed == 1 and backend == '=1+1'")
    scores = ["rmse", "nll", "coverage_90", "width_90"]
    assert list(cell["level"]) == list(alone.levels.loc["guess"].index)
    np.testing.assert_array_equal(cell[scores], alone.levels[scores])

    page = study.save_report(tmp_path).read_text("utf-8")
    assert "too noisy" in page
    assert "&lt;i&gt;kink" in page
    assert "<i>kink" not in page
    assert set(pd.read_csv(tmp_path / "study.csv")["backend"]) == {"'=1+1", "broken"}
    with pytest.raises(FileExistsError):
        study.save_report(tmp_path)


def test_backends_share_a_binding_wherever_their_cells_run():
    bindings = []

    def spy(model, data, key):
        bindings.append(model.binding)
        runner._latest_binding.clear()  # as if the next cell ran in another process
        return guess(model, data, key)

    gp.register_backend("guess", spy, replace=True)
    gp.run_study(KINK, MODEL, {"a": "guess", "b": "guess"}, **SMALL)
    assert bindings[0] is not bindings[1]
    jax.tree.map(np.testing.assert_array_equal, *bindings)


def test_a_study_file_reuses_cells_until_its_data_change(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY_FILE)

    def run(seed):
        gp.simulate("kink", 62, seed).data.to_frame().to_csv(tmp_path / "record.csv", index=False)
        return gp.run_study(tmp_path / "study.toml", cache=tmp_path / "cells", workers=1).table

    first, again, changed = run(0), run(0), run(1)
    assert first[["backend", "level", "error"]].to_numpy().tolist() == [
        ["wide", "forecasts", ""],
        ["constant", "forecasts", ""],
    ]
    pd.testing.assert_frame_equal(first, again)  # times included
    assert (first["rmse"] != changed["rmse"]).all()


def test_each_form_of_data_is_split_as_documented():
    run = gp.simulate("kink", 20)
    data = [run, (run.data[:15], run.data[15:]), {"system": "cartpole", "sequences": 2}]
    names, cells = runner._plan(data, backends="constant")
    assert [name["data"] for name in names] == ["data0", "data1", "cartpole"]
    assert [[len(s) for s in cell["split"].train] for cell in cells] == [[10], [15], [40, 40]]
    assert [cell["model"].state_dim for cell in cells] == [1, 1, 5]
    train, test, continues = cells[2]["split"]
    assert len({sequence.data.y.tobytes() for sequence in train + test}) == 4
    assert not continues


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data": "kinky"}, "Unknown system"),
        ({"data": KINK | {"nois": 1}}, "Unknown setting 'nois'"),
        ({"data": KINK | {"vary": {"length": 5}}}, "list of values"),
        ({"data": {"a": {"length": 5}}}, "need one of"),
        ({"data": ["kink", "kink"]}, "repeat a name"),
        ({"data": np.zeros(9)}, "Expected a Series"),
        ({"models": {"states": 2}}, "states"),
        ({"backends": {"a": ("guess", {"typo": 1})}}, "no option"),
        ({"seeds": [1, 1]}, "twice"),
        ({"seeds": 10**8}, "100,000,000 fits"),
        ({"seeds": 10**4, "data": KINK | {"vary": {"length": range(50, 99)}}}, "490,000 fits"),
        ({"data": KINK | {"sequences": 10**10}}, "GB of memory"),
        ({"horizon": 0}, "horizon"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        gp.run_study(**{"data": KINK, "backends": "guess"} | settings, cache=tmp_path / "cells")
    assert not list(tmp_path.iterdir())


def test_a_misspelt_key_in_a_study_file_is_named(tmp_path):
    (tmp_path / "study.toml").write_text('data = "kink"\nseed = 3')
    with pytest.raises(ValueError, match="unknown key 'seed'"):
        gp.run_study(tmp_path / "study.toml")
