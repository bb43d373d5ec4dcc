"""What a killed process leaves behind, and what one finds that runs beside another."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gpssm_ppl.cli.reports import check_folder, deliver
from gpssm_ppl.reporting.folder import staged

BUSY = """
import pathlib, time
import gpssm_ppl as gp
from gpssm_ppl.cli import app, main
from gpssm_ppl.data.files import atomic_path
from gpssm_ppl.reporting.folder import staged

def cell():
    print("busy", flush=True)
    time.sleep(600)

@app.command()
def busy():
    with staged("out", ["a"], False), atomic_path("fit.nc") as partial:
        partial.write_text("half")
        gp.run_cells(cell, [{}], workers=2)

main(["busy"])
"""
COMPILING = """
import jax, gpssm_ppl as gp
gp.enable_compilation_cache("compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for power in range(2, 6):
    jax.jit(lambda x: x**power)(1.0)
"""


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_neither_workers_nor_partial_files_outlast_a_signal(tmp_path, number, status):
    with subprocess.Popen(
        [sys.executable, "-c", BUSY], cwd=tmp_path, stdout=subprocess.PIPE
    ) as run:
        assert run.stdout.readline() == b"busy\n"
        children = psutil.Process(run.pid).children(recursive=True)
        assert len(list(tmp_path.glob(".partial-*"))) == 2
        run.send_signal(number)
        for _ in range(600):
            if not (left := list(filter(alive, children))):
                break
            time.sleep(0.05)
        for child in left:
            child.kill()
    assert (run.returncode, left, list(tmp_path.iterdir())) == (status, [], [])


def test_the_compilation_cache_mends_itself(tmp_path):
    def run():
        env = {name: value for name, value in os.environ.items() if "JAX" not in name}
        subprocess.run(
            [sys.executable, "-Werror", "-c", COMPILING], cwd=tmp_path, env=env, check=True
        )
        return sorted(tmp_path.glob("compiled/*-cache"))

    cut, empty, unstamped, whole = entries = run()
    written = whole.stat().st_mtime_ns
    cut.write_bytes(cut.read_bytes()[:-9])
    empty.write_bytes(b"")
    for entry in (empty, unstamped):
        Path(str(entry).removesuffix("cache") + "atime").unlink()
    assert run() == entries
    assert whole.stat().st_mtime_ns == written


class Result:
    """Runs `meanwhile` in the middle of saving its report."""

    def __init__(self, text, meanwhile=lambda: None):
        self.text, self.meanwhile = text, meanwhile

    def save_report(self, folder, overwrite=False):
        with staged(folder, ["page"], overwrite) as stage:
            (stage / "page").write_text(self.text)
            meanwhile, self.meanwhile = self.meanwhile, lambda: None
            meanwhile()


@pytest.mark.parametrize("out", [None, Path("out")])
def test_two_runs_at_once_each_get_a_folder(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    deliver(Result("a", lambda: deliver(Result("b"), out, False)), out, False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out-2"]
    assert sorted(path.read_text() for path in tmp_path.glob("*/page")) == ["a", "b"]


def test_a_run_without_a_report_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_folder(None, ["page"], False)
    with pytest.raises(ZeroDivisionError):
        deliver(Result("a", lambda: 1 / 0), None, False)
    assert not list(tmp_path.iterdir())
