"""Copy the manual's pages to one folder for MkDocs, and add a reference drawn from docstrings."""

import shutil
from pathlib import Path

from gpssm_ppl import _MODULES

ROOT, PAGES = Path(__file__).parent.parent, Path("out/pages")
# They keep their places, so that links work both on the site and between the files.
PATTERNS = ("*.md", "docs/*.md", "docs/*.png", "studies/README.md", "studies/lessons/*.py")

shutil.rmtree(PAGES, ignore_errors=True)
for pattern in (*PATTERNS, "tests/reference/README.md"):
    for path in ROOT.glob(pattern):
        (copy := PAGES / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
names = [f"{module}.{name}" for name, module in _MODULES.items()]
entries = "".join(
    f"::: gpssm_ppl.{name}\n\n" for name in (*names, "data.systems", "reporting.plots")
)
introduction = "# Reference\n\nAfter `import gpssm_ppl as gp`, each of these is `gp.<name>`.\n\n"
(PAGES / "reference.md").write_text(introduction + entries, "utf-8")
