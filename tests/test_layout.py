import re
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "gpssm_ppl"
LAYERS = ["data", "numerics", "models", "inference", "prediction", "starts", "fitting"]
LAYERS += ["calibration", "runner", "reporting", "cli"]


def test_imports_point_one_way_but_for_late_ones_of_reporting():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    for place, layer in enumerate(LAYERS):
        for path in (PACKAGE / layer).rglob("*.py"):
            source = path.read_text("utf-8")
            for indent, used in re.findall(r"^( *)from gpssm_ppl\.(\w+)", source, re.M):
                assert used in LAYERS[: place + 1] or (indent and used == "reporting"), path
