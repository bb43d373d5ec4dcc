"""The look that all figures share. Nothing here changes Matplotlib's global settings."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from gpssm_ppl.calibration.methods import BASELINES

# Okabe and Ito's palette, which colour-blind readers can tell apart. Baselines are grey.
COLOURS = {
    "marginal": "#332288",
    "variational": "#0072B2",
    "frigola": "#E69F00",
    "gpil": "#009E73",
    "pgas": "#D55E00",
    "nuts": "#CC79A7",
    "constant": "#9A9A9A",
    "linear": "#707070",
    "gp-narx": "#454545",
}
SPARE_COLOURS = ("#56B4E9", "#117733", "#882255", "#999933")
MARKERS = dict(zip(COLOURS, "dosD^vPX*", strict=True))
SPARE_MARKERS = "<>ph"
VARIANTS = (("-", "full"), ("--", "none"), (":", "left"), ("-.", "top"))
TRUTH = "#000000"
PRIOR = {"color": "#9A9A9A", "marker": "|"}
MEMBER = "#CC6677"  # of a pool
BAND = "#E4E4E4"  # what chance alone would give


def colour(backend: str) -> str:
    """The colour that a backend or baseline has in every figure."""
    return COLOURS.get(backend, SPARE_COLOURS[0])


def line_styles(backends: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Keywords for `plot`, by label, given each label's backend. Dashes tell its variants apart."""
    spare, styles = cycle(zip(SPARE_COLOURS, SPARE_MARKERS, strict=True)), {}
    for name in dict.fromkeys(backends.values()):
        shade, marker = (COLOURS[name], MARKERS[name]) if name in COLOURS else next(spare)
        labels = [label for label in backends if backends[label] == name]
        # The label that is the backend's own name keeps the solid line.
        for label, (dashes, fill) in zip(sorted(labels, key=name.__ne__), cycle(VARIANTS)):
            look = {"color": shade, "marker": marker, "linestyle": dashes, "markersize": 4}
            if name in BASELINES:  # thinner, and behind the backends
                look |= {"linewidth": 1, "zorder": 1.9}
            styles[label] = look | {"fillstyle": fill, "label": plain(label)}
    return styles


def unjoined(look: dict[str, Any]) -> dict[str, Any]:
    """One of `line_styles`, for points that no line joins."""
    return look | {"linestyle": "", "markersize": 7}


def plain(text: object) -> str:
    """A user's name, made safe from mathtext and from legends' hiding of a leading underscore."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def axes(ax: Axes | None = None, size: tuple[float, float] = (6.0, 3.6)) -> Axes:
    """`ax`, or the axes of a new figure, in the shared style."""
    if ax is None:
        from matplotlib import pyplot  # the report draws without it

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#EEEEEE", linewidth=0.8)
    ax.set_axisbelow(True)
    return ax


def logarithmic(ax: Axes, side: Literal["x", "y"]) -> None:
    """Give one axis a logarithmic scale, with room at its ends and plain numbers."""
    ax.set(**{f"{side}scale": "log"})
    axis = ax.xaxis if side == "x" else ax.yaxis
    low, high = axis.get_view_interval()
    ax.set(**{f"{side}lim": (low / 1.5, high * 1.5)})
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 30 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def legend(ax: Axes) -> None:
    """A legend to the right of the axes, where it hides nothing."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def place_of(choice: int | str, names: Sequence[str], kind: str) -> int:
    """The position of a column or state that was chosen by name or by number."""
    if choice in names:
        return names.index(choice)
    if isinstance(choice, int) and 0 <= choice < len(names):
        return choice
    raise ValueError(f"There is no {kind} {choice!r}. Choose from {list(names)}, or by number.")
