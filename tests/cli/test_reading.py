from pathlib import Path

import pandas as pd
from typer.testing import CliRunner

from gpssm_ppl.cli import app


def run(line):
    return CliRunner().invoke(app, line, catch_exceptions=False).output


def test_refusals_name_flags_that_work_and_forecast_finds_several_time_columns(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    rows = [f"2024-01-01,{9 - row}:00,{row % 3},{y}" for row, y in enumerate([1, 2, -999, 4, 3])]
    Path("data.csv").write_text("\n".join(["day,clock,u,y", *rows]))
    Path("plan.csv").write_text("day,clock,u\n2024-01-01,10:00,1\n")
    fit = "fit data.csv --outputs y --inputs u --backend constant --out fit.nc --overwrite"
    assert "--keep" in run(fit)
    assert "--consecutive" in run(f"{fit} --keep -999")
    assert "Saved" in run(f"{fit} --keep -999 --consecutive")
    assert "Saved" in run(f"{fit} --missing -999 --time day,clock")
    run("forecast fit.nc data.csv --missing -999 --future-inputs plan.csv --out next.csv")
    assert pd.read_csv("next.csv").iloc[0, :2].tolist() == ["2024-01-01 10:00:00", 2.5]
