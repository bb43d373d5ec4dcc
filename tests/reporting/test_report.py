import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import gpssm_ppl as gp
from gpssm_ppl.reporting import report, style
from gpssm_ppl.reporting.advice import next_steps
from gpssm_ppl.reporting.findings import findings
from gpssm_ppl.reporting.folder import fit_files

NAME, LABEL = "<script>$\\bad{$", "=../<b>$x^$"
MODEL = gp.GPSSM(state_dim=1, num_inducing=8)
RUN = replace(gp.systems.kink(), output_names=(NAME,)).simulate(120)


def new_axes():
    return Figure().subplots()


@pytest.fixture(scope="module")
def result():
    backends = {LABEL: "variational", "constant": "constant"}
    return gp.compare(MODEL, RUN[:60], RUN[60:], backends, 4, baselines=False)


@pytest.fixture(scope="module")
def folder(result, tmp_path_factory):
    settings = dict(matplotlib.rcParams.copy())
    page = result.save_report(tmp_path_factory.mktemp("reports") / "new" / "out")
    assert dict(matplotlib.rcParams.copy()) | {"backend": ""} == settings | {"backend": ""}
    return page.parent


@pytest.fixture(scope="module")
def overconfident():
    y = np.random.default_rng(0).normal(size=260) * np.where(np.arange(260) < 60, 1, 4)
    data = gp.Series(y, index=pd.period_range("2000-01", periods=260, freq="M"))
    return gp.compare(MODEL, data[:60], data[60:], ["constant", "linear"], 4, baselines=False)


def test_the_folder_holds_the_page_tables_and_fits(result, folder):
    assert [path.name for path in folder.parent.iterdir()] == ["out"]
    scores = pd.read_csv(folder / "scores.csv")
    assert scores.iloc[:, 0].tolist() == [f"'{LABEL}", "constant"]
    np.testing.assert_allclose(scores["nll"], result.table["nll"])
    assert gp.load(folder / "b_x.nc").backend == "variational"
    page = (folder / "report.html").read_text("utf-8")
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))


def test_fits_and_comparisons_print_as_text_and_as_escaped_html(result):
    fit = result.fits[LABEL]
    stuck = replace(fit.posterior, converged=False, diagnostics={"stopped": "<b>time ran out"})
    fit = replace(fit, backend=LABEL, posterior=stuck)
    assert all(text in repr(fit) for text in ("NOT converged", "<b>time ran out", NAME))
    assert LABEL in repr(result)
    for page in (fit._repr_html_(), result._repr_html_()):
        assert "<table" in page and "&lt;b&gt;" in page
        assert "<b>" not in page and "<script" not in page


def test_every_method_can_be_told_apart_without_colour():
    backends = {"narrow": "variational"} | {name: name for name in [*style.COLOURS, "a", "b"]}
    looks = style.line_styles(backends)
    assert len({(look["marker"], look["fillstyle"]) for look in looks.values()}) == len(backends)
    assert looks["variational"]["linestyle"] == "-"
    assert looks["narrow"]["color"] == gp.plots.colour("variational")


def test_labels_get_distinct_files_inside_the_folder():
    files = fit_files(["A", "a", "../a", "/", ".", "x" * 999]).values()
    assert len(set(files)) == 6 and all(re.fullmatch(r"\w{1,60}\.nc", file) for file in files)


def test_a_report_is_replaced_only_when_asked_and_only_whole(result, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda _: "new")
    old = {"scores.csv": b"old", "distances.csv": b"old", "notes.txt": b"mine"}
    for name, content in old.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(FileExistsError, match="overwrite"):
        result.save_report(tmp_path)
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(gp.Fit, "save", lambda *_: 1 / 0)
        result.save_report(tmp_path, overwrite=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == old
    assert result.save_report(tmp_path, overwrite=True).read_text() == "new"
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "distances.csv").exists()


def test_a_report_is_written_even_if_every_method_failed(result, tmp_path):
    failed = replace(result.outcomes[LABEL], status="failed: no luck", fit=None, scores=None)
    page = replace(result, outcomes={"only": failed}).save_report(tmp_path)
    assert "only has no scores (failed: no luck)" in page.read_text("utf-8")


def test_findings_mind_the_standard_errors(result, overconfident):
    assert findings(result)[0].startswith(LABEL) and "more than chance" in findings(result)[0]
    twins = replace(result, outcomes=dict.fromkeys("ab", result.outcomes["constant"]))
    assert "could be chance" in findings(twins)[0]
    assert not any(sentence.startswith("Overconfident") for sentence in findings(twins))
    assert any(re.match("Overconfident.*constant.*linear", s) for s in findings(overconfident))


@pytest.fixture(scope="module")
def advice():
    """What is advised when a fit to white noise meets other test data."""
    train = gp.Series(10 + np.random.default_rng(0).normal(size=60))

    def given(test):
        result = gp.compare(
            MODEL, train, gp.Series(test), ["variational"], 1, baselines=False, draws=200
        )
        return result, " ".join(next_steps(result))

    return given


def test_advice_follows_the_evidence(advice):
    noise, rows = np.random.default_rng(1).normal(size=200), np.arange(200)
    assert advice(10 + noise)[1] == ""
    assert "student_t" in advice(10 + noise + 8 * (rows % 20 == 0))[1]
    assert "more states" in advice(10 + 0.5 * noise + np.sin(rows / 3))[1]
    result, text = advice(10 + noise * np.where(rows < 100, 1, 4))
    assert "update_every" in text
    covered = gp.plots.plot_over_time(result, ax=new_axes()).lines[0].get_ydata()
    assert covered[5:].max() < 0.6 < 0.7 < covered[:5].min()
    for worst in (True, False):
        ax = gp.plots.plot_extreme_forecast(result, "variational", new_axes(), worst=worst)
        mean, outcome = ax.lines[0].get_ydata()[0], ax.lines[1].get_ydata()[-1]
        assert abs(mean - outcome) > 6 if worst else abs(mean - outcome) < 0.2


def test_intervals_below_zero_on_positive_data_call_for_another_likelihood():
    data = gp.Series(np.random.default_rng(0).exponential(size=120))
    result = gp.compare(MODEL, data[:60], data[60:], ["variational"], 1, baselines=False, draws=200)
    assert "lognormal" in next_steps(result)[-1]


def test_calibration_figures_show_overconfidence(overconfident):
    levels, held = gp.plots.plot_calibration(overconfident, new_axes()).lines[1].get_data()
    assert held[np.isclose(levels, 0.9)] < 0.5
    density = gp.plots.plot_pit(overconfident, new_axes()).lines[1].get_ydata()
    assert min(density[[0, -1]]) > 3 * density[1:-1].max()
    raw, mended = (
        gp.plots.plot_by_horizon(overconfident, score, new_axes()).lines[0].get_ydata()
        for score in ("coverage_90", "coverage_90_recalibrated")
    )
    assert raw.max() < 0.6 < 0.75 < mended.min()


def test_a_forecast_plots_its_mean_at_its_dates(overconfident):
    forecast, ax = overconfident.fits["linear"].forecast(4), new_axes()
    assert forecast.plot(ax) is ax
    times, mean = ax.lines[-1].get_data()
    assert times[0] == np.datetime64("2005-01-01")
    np.testing.assert_array_equal(mean, forecast.mean[:, 0])
    with pytest.raises(ValueError, match="no output 'z'"):
        forecast.plot(ax, output="z")


def test_the_transition_is_drawn_near_the_truth(result):
    ax = gp.plots.plot_transition(result.fits[LABEL], new_axes(), truth=RUN.system)
    lines = {line.get_label(): line.get_data() for line in ax.lines}
    grid, true = lines["truth"]
    np.testing.assert_allclose(true, RUN.system.transition(grid, None))
    assert np.median(np.abs(lines["mean of f"][1] - true)) < 0.3


PROBE = """<body><iframe src="out/report.html" width="360"></iframe>
<iframe src="out/report.html" width="1200"></iframe><script>
const views = () => [frames[0], frames[1]].map(({document}) => ({
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  drawn: [...document.images].map(image => image.naturalWidth > 0 && image.width > 200),
}))
onload = () => document.body.textContent = JSON.stringify(views())</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_the_page_fits_a_phone_and_a_desktop_in_chromium(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "out")
    (tmp_path / "probe.html").write_text(PROBE)
    off = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", "--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--disable-{feature}" for feature in off]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()]
    shown = subprocess.run(["chromium", *flags], capture_output=True, text=True, timeout=120).stdout
    for view in json.loads(re.search(r"<body>(.*)</body>", shown, re.S)[1]):
        assert view == {"overflow": 0, "drawn": [True] * 17}
