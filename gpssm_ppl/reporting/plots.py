"""The public figures. Each draws on the axes that it is given, or on new ones, and returns them."""

from gpssm_ppl.reporting.forecast_plots import (
    plot_by_horizon,
    plot_calibration,
    plot_extreme_forecast,
    plot_forecast,
    plot_over_time,
    plot_pit,
    plot_pool,
    plot_rolling_forecasts,
)
from gpssm_ppl.reporting.posterior_plots import (
    plot_dependencies,
    plot_levels,
    plot_noise,
    plot_site,
    plot_transition,
)
from gpssm_ppl.reporting.ranks import plot_ranks
from gpssm_ppl.reporting.style import colour

__all__ = [
    "colour",
    "plot_by_horizon",
    "plot_calibration",
    "plot_dependencies",
    "plot_extreme_forecast",
    "plot_forecast",
    "plot_levels",
    "plot_noise",
    "plot_over_time",
    "plot_pit",
    "plot_pool",
    "plot_ranks",
    "plot_rolling_forecasts",
    "plot_site",
    "plot_transition",
]
