"""Every study runs to its end in its quick setting."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
COMMANDS = sorted(
    path.relative_to(ROOT).with_suffix("").as_posix().removesuffix("/__main__").replace("/", ".")
    for path in (ROOT / "studies").rglob("*.py")
    if '__name__ == "__main__"' in path.read_text()
)


def test_the_studies_are_found():
    assert {"studies.calibration", "studies.cundy", "studies.gpil"} <= set(COMMANDS)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_quick_setting_writes_tables(command, tmp_path):
    arguments = ["-m", command, "--quick", "--workers", "1", "--out", str(tmp_path)]
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    tables = [pd.read_csv(path) for path in tmp_path.glob("*.csv")]
    assert tables
    assert all(table.select_dtypes("number").notna().any(axis=None) for table in tables)
