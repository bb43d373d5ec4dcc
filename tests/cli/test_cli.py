import json
import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version
from inspect import signature
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import gpssm_ppl as gp
from gpssm_ppl.cli import app, flags, terminal
from gpssm_ppl.cli.terminal import in_flags
from gpssm_ppl.inference.registry import BACKENDS, BASELINE_NAMES, Backend
from gpssm_ppl.models.gpssm import EMISSIONS
from gpssm_ppl.numerics.kernels import KERNELS
from gpssm_ppl.prediction.forecaster import METHODS
from gpssm_ppl.reporting import report

EARLY_ERRORS = {
    "compare absent.csv --outputs y": "no file absent.csv",
    "compare kinky": "Built-in systems: kink",
    "compare data.csv": "--outputs",
    "compare data.csv --outputs z": "no column 'z'",
    "compare data.csv --outputs day": "--missing",
    "compare data.csv --outputs y --train 500": "--train 500",
    "compare data.csv --outputs y --out data.csv": "is a file",
    "compare kink --out taken": "--overwrite",
    "compare kink --backends gpil,nope": "no backend 'nope'",
    "compare kink --state-dim many": "--state-dim must be a whole number",
    "compare kink --num-inducing 0": "--num-inducing must be",
    "compare kink --kernel nope": "no kernel 'nope'",
    "compare kink --option nope": "NAME=VALUE",
    "compare kink --set nope=1": "Unknown setting 'nope'",
    "fit kink --backend gpil --out data.csv": "--overwrite",
    "fit kink --backend nope --out fit.nc": "no backend 'nope'",
    "forecast absent.nc": "no file absent.nc",
    "forecast data.csv --level 90": "--level",
    "simulate nope --out new.csv": "Unknown system",
    "sbc --backends pgas --state-dim auto": "cannot be auto",
    "study absent.toml": "no file absent.toml",
}
WITHOUT_JAX = """
import json, sys
from typer.testing import CliRunner
from gpssm_ppl.cli import app
runs = {line: CliRunner().invoke(app, line) for line in sys.argv[1:]}
print(json.dumps({line: (run.exit_code, run.output) for line, run in runs.items()}))
sys.exit("jax" in sys.modules)
"""


def gpssm(line, status=0):
    run = CliRunner().invoke(app, line, catch_exceptions=False)
    assert run.exit_code == status, run.output
    return run.output


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=64, name="day")
    frame = pd.DataFrame({"u": rng.normal(size=64), "y": rng.normal(size=64)}, days)
    frame[:60].to_csv("data.csv")
    frame[60:][["u"]].to_csv("plan.csv")
    return frame


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(report, "render", lambda comparison: repr(comparison))


def test_help_and_input_errors_answer_in_one_line_without_jax(tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "scores.csv").touch()
    helps = ["--help", "compare --help"]
    command = [sys.executable, "-c", WITHOUT_JAX, *helps, *EARLY_ERRORS]
    answers = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert all(answers[line][0] == 0 and "Usage" in answers[line][1] for line in helps)
    for line, message in EARLY_ERRORS.items():
        status, output = answers[line]
        assert (status, output.count("\n")) == (2, 1) and message in output, (line, output)


def test_the_version_is_the_installed_one():
    assert gpssm("--version") == f"gpssm_ppl {version('gpssm_ppl')}\n"


def test_a_log_shows_progress_now_and_then(monkeypatch, capsys):
    with terminal.progress_display() as show:
        for now, text in ((1, "first"), (2, "too soon"), (100, "later"), (101, "ok")):
            monkeypatch.setattr(terminal, "monotonic", lambda now=now: now)
            show("job", text)
    assert capsys.readouterr().err.split() == ["job:", "first", "job:", "later", "job:", "ok"]


def test_flags_keep_up_with_the_library():
    keywords = list(signature(gp.read_csv).parameters)[1:]
    assert [field.name for field in fields(flags.ReaderFlags)] == keywords
    for name, choices in (("kernel", KERNELS), ("emission", EMISSIONS), ("method", METHODS)):
        assert set(flags.CHOICES[name]) == set(choices)
    assert set(flags.CHOICES["backend"]) == {*BACKENDS, *BASELINE_NAMES}
    advice = "Use header=False, date_format= or fill_inputs='hold' on 'time=3'."
    assert in_flags(advice) == "Use --no-header, --date-format or --fill-inputs 'hold' on 'time=3'."


def test_options_reach_the_backends_that_have_them():
    options = flags.assignments(["gp-narx.order=3", "method=moments"], "--option")
    assert flags.share_options(["gpil", "gp-narx"], options) == {
        "gpil": ("gpil", {"method": "moments"}),
        "gp-narx": ("gp-narx", {"order": 3}),
    }
    assert "order=None" in gpssm("backends")
    assert "'nope'" in gpssm("compare kink --option nope=1", 2)


def test_compare_on_a_file_gives_the_scores_of_the_library(no_figures):
    line = "compare data.csv --outputs y --inputs u --time day --backends constant --no-baselines"
    assert "of 10 steps" in gpssm(line) and "out-2" in gpssm(line)
    data = gp.read_csv("data.csv", "y", "u")
    direct = gp.compare(gp.GPSSM(), data[:30], data[30:], ["constant"], 10, baselines=False)
    assert pd.read_csv("out/scores.csv").crps[0] == pytest.approx(direct.table.crps["constant"])


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(("error", "status"), [(RuntimeError, 1), (KeyboardInterrupt, 130)])
def test_a_method_that_stops_shows_in_the_exit_status(monkeypatch, no_figures, error, status):
    def stop(model, data, key):
        raise error

    monkeypatch.setitem(BACKENDS, "gpil", Backend(stop))
    compare = gp.compare
    monkeypatch.setattr(gp, "compare", lambda *a, **k: compare(*a, **k, threads=1), raising=False)
    line = "compare kink --length 60 --num-inducing 8 --backends gpil,constant --no-baselines"
    assert "Warning: gpil has no scores" in gpssm(line, status)
    assert pd.read_csv("out/scores.csv").rmse.notna().tolist() == [False, True]


def test_fit_then_forecast_continues_the_dates(table):
    gpssm("fit data.csv --outputs y --inputs u --time day --backend constant --out fit.nc")
    assert "--future-inputs" in gpssm("forecast fit.nc data.csv", 2)
    gpssm("forecast fit.nc data.csv --future-inputs plan.csv --out next.csv")
    written = pd.read_csv("next.csv")
    assert written.day.tolist() == table.index[60:].astype(str).tolist()
    np.testing.assert_allclose(written.y_mean, table.y[:60].mean())
    table[60:][["u"]].to_csv("plan.csv", index=False)
    assert "2024-03-04" in gpssm("forecast fit.nc --future-inputs plan.csv --recalibrate")


def test_update_learns_from_the_rows_that_follow(table):
    gpssm("fit data.csv --outputs y --inputs u --time day --backend constant --out fit.nc")
    table[60:].to_csv("new.csv")
    gpssm("update fit.nc new.csv --out later.nc")
    assert [len(gp.load(name).data[0]) for name in ("fit.nc", "later.nc")] == [60, len(table)]
    assert "has not seen" in gpssm("update later.nc new.csv --out again.nc", 2)


def test_the_models_flags_reach_the_fit():
    line = "fit data.csv --outputs y --inputs u --backend linear --out fit.nc --starts 1"
    gpssm(f"{line} --feedthrough --sequence-offsets --likelihood gaussian")
    model = gp.load("fit.nc").model
    assert (model.feedthrough, model.sequence_offsets) == (True, True)
    assert "--likelihood" in gpssm(f"{line} --likelihood poisson --overwrite", 2)


def test_auto_fits_the_number_of_states_that_was_chosen(monkeypatch):
    chosen = SimpleNamespace(best=2, table=pd.DataFrame({"score": [0.5]}))
    monkeypatch.setitem(vars(gp), "choose_state_dim", lambda model, data: chosen)
    gpssm("fit data.csv --outputs y --state-dim auto --backend constant --out fit.nc")
    assert gp.load("fit.nc").model.state_dim == 2


def test_simulate_writes_the_seeded_run():
    gpssm("simulate kink --out kink.csv --length 9 --seed 3 --set observation_noise=0 --states")
    states = gp.simulate("kink", 9, 3).states
    np.testing.assert_allclose(pd.read_csv("kink.csv")[["y", "x0"]], np.tile(states, 2))


def test_a_study_file_runs_into_a_report(tmp_path):
    (tmp_path / "grid.toml").write_text('data = "sinusoid"\nbackends = ["constant"]\nhorizon = 2')
    gpssm("study grid.toml --workers 1")
    assert pd.read_csv("out/study.csv").backend.tolist() == ["constant"]
    assert "--overwrite" in gpssm("study grid.toml --out out", 2)
