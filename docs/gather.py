"""Copy the manual's pages to one folder for MkDocs, and add a reference drawn from docstrings."""

import re
import shutil
from pathlib import Path

from latex2mathml.converter import convert

from gpssm_ppl import _MODULES

ROOT, PAGES = Path(__file__).parent.parent, Path("out/pages")
# They keep their places, so that links work both on the site and between the files.
PATTERNS = (
    *("*.md", "docs/*.md", "docs/*.png", "docs/*.css"),
    *("studies/README.md", "studies/lessons/*.py", "tests/reference/README.md"),
)
# Each public name goes under the heading of its package.
HEADINGS = {
    "data": "Data",
    "models": "The model",
    "fitting": "Fitting",
    "prediction": "Forecasts",
    "calibration": "Comparing and checking",
    "runner": "Studies",
    "inference": "Backends",
    "numerics": "Compilation",
    "reporting": "Figures",
}
# Modules of public names, and classes that users get from functions.
OTHERS = (
    *("data.systems", "reporting.plots", "fitting.state_count.StateChoice"),
    *("calibration.margins.Estimate", "calibration.sbc.SBC", "runner.study.Study"),
)
# These have further members, which serve only the library itself.
MEMBERS = {
    "GPSSM": "__call__, data_free, hyperparameters, state_space, prepare",
    "Posterior": "from_samples, from_point",
    "GaussianMarkovGuide": "",
    "systems": "kink, sinusoid, frigola, cartpole, cartpole_reduced, bouc_wen, bouc_wen_response",
}
FIELDS = {"Forecast": "forecasting.md#forecasts", "Posterior": "backends.md#your-own-backend"}
INTRODUCTION = """# Reference

After `import gpssm_ppl as gp`, each name here is `gp.<name>`. The exceptions are `StateChoice`,
`Estimate`, `SBC` and `Study`, which you only receive as results.
"""


def with_formulas(page: str) -> str:
    """Fenced LaTeX as MathML, which a browser shows with no script and no network."""

    def formula(match: re.Match) -> str:
        # The converter leaves no space around these, as LaTeX would.
        spaced = re.sub(r"\\(log|exp|sim)\b", r"\\,\g<0>\\,", match[1])
        return f'<div class="formula">{convert(spaced, display="block")}</div>'

    return re.sub(r"^```math\n(.*?)\n```$", formula, page, flags=re.M | re.S)


def entry(path: str) -> str:
    name, text = path.rpartition(".")[2], f"::: gpssm_ppl.{path}\n"
    if name in MEMBERS:
        text += f"    options:\n      members: [{MEMBERS[name]}]\n"
    if name in FIELDS:
        text += f"\nThe manual lists [the fields of a `{name}`](docs/{FIELDS[name]}).\n"
    return text


def reference() -> str:
    sections = {package: [f"## {heading}\n"] for package, heading in HEADINGS.items()}
    for path in (*(f"{module}.{name}" for name, module in _MODULES.items()), *OTHERS):
        sections[path.partition(".")[0]].append(entry(path))
    return "\n".join([INTRODUCTION, *map("\n".join, sections.values())])


shutil.rmtree(PAGES, ignore_errors=True)
for pattern in PATTERNS:
    for path in ROOT.glob(pattern):
        (copy := PAGES / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".md":
            copy.write_text(with_formulas(path.read_text("utf-8")), "utf-8")
        else:
            shutil.copyfile(path, copy)
(PAGES / "reference.md").write_text(reference(), "utf-8")
