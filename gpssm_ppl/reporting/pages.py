"""What every HTML report is made of: a template, pictures inside the page, and tables of text."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpssm_ppl import __version__
from gpssm_ppl.reporting import style

HEADINGS = {
    "rmse": "RMSE",
    "nll": "NLL",
    "crps": "CRPS",
    "joint_nll": "joint NLL",
    "coverage_90": "90% coverage",
    "coverage_90_recalibrated": "recalibrated",
    "width_90": "90% width",
}

Drawing = Callable[..., Axes]


class Picture(NamedTuple):
    description: str
    svg: str  # in base 64
    starts_row: bool = False


def render_page(template: str, **values: Any) -> str:
    pages = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined
    )
    return pages.get_template(template).render(version=__version__, **values)


def picture(description: str, figure: Figure, **saving: Any) -> Picture:
    figure.savefig(file := BytesIO(), format="svg", **saving)
    return Picture(description, b64encode(file.getvalue()).decode())


def titled_pictures(drawings: Mapping[str, Drawing], **size: float) -> list[Picture]:
    return [_cropped(title, _draw(title, drawing, **size)) for title, drawing in drawings.items()]


def pictures_to_one_scale(subject: str, drawings: Mapping[str, Drawing]) -> list[Picture]:
    """One picture a method. The page's text stands for their legends."""
    panels = {label: _draw(label, drawing, 4.0, 2.6) for label, drawing in drawings.items()}
    limits = np.array([ax.axis() for ax in panels.values()])
    for ax in panels.values():
        ax.axis((limits[:, 0].min(), limits[:, 1].max(), limits[:, 2].min(), limits[:, 3].max()))
        if legend := ax.get_legend():
            legend.remove()
    first, *others = (_cropped(f"{subject} by {label}", ax) for label, ax in panels.items())
    return [first._replace(starts_row=True), *others]


def _draw(title: str, drawing: Drawing, width: float = 3.8, height: float = 2.8) -> Axes:
    ax = drawing(ax=Figure((width, height)).subplots())
    ax.set_title(style.plain(title), fontsize="medium", fontweight="bold", y=1)
    return ax


def _cropped(description: str, ax: Any) -> Picture:
    # Unless they are listed, labels longer than their axis are cut off.
    texts = [ax.title, ax.xaxis.label, ax.yaxis.label, *filter(None, [ax.get_legend()])]
    return picture(description, ax.figure, bbox_inches="tight", bbox_extra_artists=texts)


def as_text(value: Any, form: str = "#.3g") -> str:
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if 99.5 <= abs(value) < 1e7 else format(value, form).rstrip(".")


def table_as_text(table: pd.DataFrame | None, columns: list[str] | None = None) -> Any:
    """Those columns as text, each value beside its standard error if it has one."""
    if table is None or table.empty:
        return None
    text = {}
    for name in columns or table.columns:
        share = name.startswith(("coverage", "stacking"))
        form = ".0%" if share else ".2f" if name.endswith("nll") else ""
        cells = table[name].map(partial(as_text, form=form or "#.3g"))
        if f"{name}_se" in table:
            errors = table[f"{name}_se"].map(partial(as_text, form=form or ".2g"))
            cells += errors.where(errors == "", " ± " + errors)
        text[HEADINGS.get(name, name.replace("_", " "))] = cells
    return pd.DataFrame(text)
