"""The ranks of simulation-based calibration, as ECDF differences inside simultaneous bands."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

from gpssm_ppl.calibration.bands import band, counts_below
from gpssm_ppl.calibration.sbc import SBC
from gpssm_ppl.reporting import style

COLUMNS = 5


def plot_ranks(result: SBC, new_figure: Callable[..., Figure] | None = None) -> Figure:
    """A block of panels for each backend, since failed fits give each its own band."""
    if result.ranks.empty:
        raise ValueError("There are no ranks to plot: every fit failed.")
    if new_figure is None:
        from matplotlib import pyplot  # the report draws without it

        new_figure = pyplot.figure

    groups = dict(list(result.ranks.groupby("backend", sort=False)))
    rows, bins = -(-result.ranks.shape[1] // COLUMNS), result.draws + 1
    figure = new_figure(figsize=(11, len(groups) * (1.6 * rows + 0.8)), layout="constrained")
    blocks = figure.subfigures(len(groups), squeeze=False)[:, 0]
    uniform = np.linspace(0, 1, bins + 1)
    for block, (label, ranks) in zip(blocks, groups.items(), strict=True):
        size, panels = len(ranks), block.subplots(rows, COLUMNS, squeeze=False).ravel()
        lower, upper = np.array(band(size, bins, result.threshold)) / size - uniform
        for ax, quantity in zip(panels, ranks, strict=False):
            difference = counts_below(ranks[quantity].to_numpy(), bins) / size - uniform
            passed = result.table.loc[(label, quantity), "passed"]
            style.axes(ax).fill_between(uniform, lower, upper, color=style.BAND, linewidth=0)
            ax.plot(uniform, difference, color=style.colour(label))
            title = style.plain(quantity) + ("" if passed else ": fails")
            ax.set_title(title, fontsize="small", fontweight="normal" if passed else "bold")
            ax.tick_params(labelsize="x-small")
        for ax in panels[ranks.shape[1] :]:
            ax.remove()
        block.suptitle(f"{style.plain(label)}, {size} replicates")
        block.supxlabel("Rank of the true value, as a share of the draws", fontsize="small")
        block.supylabel("ECDF less uniform", fontsize="small")
    return figure
