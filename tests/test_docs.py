"""The manual's examples run, its links lead somewhere, and its tables match the code."""

import re
import shlex
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest
from typer.main import get_command

import gpssm_ppl as gp
from gpssm_ppl.cli import app
from gpssm_ppl.data.limits import LIMITS
from gpssm_ppl.fitting.baselines import BASELINES
from gpssm_ppl.inference.registry import BACKENDS

ROOT = Path(__file__).parent.parent
PATHS = [ROOT / "README.md", ROOT / "studies" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in PATHS}
WITHOUT_FITS = ["docs/data.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def prose(text):
    return re.sub(r"^```.*?^```|`[^`\n]*`", "", text, flags=re.M | re.S)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty folder to run in. What examples change for the whole process is put back."""
    monkeypatch.chdir(tmp_path)
    float64, registered = jax.enable_x64.value, set(BACKENDS)
    yield
    jax.config.update("jax_enable_x64", float64)
    for name in set(BACKENDS) - registered:
        del BACKENDS[name]
    plt.close("all")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page in WITHOUT_FITS else pytest.mark.slow)
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_the_python_examples_run_in_order(page, scratch):
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {"__name__": "__main__"})


def test_the_shell_examples_use_real_commands_and_flags():
    scripts = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"^gpssm (.*)", scripts, re.M)
    assert len(lines) > 10
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES if f"({page}" not in PAGES["README.md"]] == ["README.md"]


def test_the_look_up_page_has_every_public_name_and_each_options_default():
    page = PAGES["docs/look-up.md"]
    assert [name for name in gp.__all__ if not re.search(rf"`{name}\b", page)] == []
    for name, method in (BACKENDS | BASELINES).items():
        rows = "".join(re.findall(rf"^\| `{name}` \|.*", page, re.M))
        stated = dict(re.findall(r"`(\w+)=([^`]+)`", rows))
        assert stated == {option: repr(default) for option, default in method.options.items()}


def test_the_manual_names_every_figure():
    manual = "".join(PAGES.values())
    assert [name for name in gp.plots.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_the_stated_limits_are_the_real_ones():
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) \|$", PAGES["docs/look-up.md"], re.M)
    assert {name: int(limit.replace(",", "")) for name, limit in rows} == LIMITS
