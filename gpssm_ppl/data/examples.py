"""Real data that ship with the package."""

from importlib.resources import as_file, files

from gpssm_ppl.data.series import Series
from gpssm_ppl.data.tables import read_csv


def sunspots() -> Series:
    """Yearly sunspot numbers from 1700 to 2008, indexed by year.

    Public-domain data from the US National Geophysical Data Center, as carried by statsmodels.
    """
    with as_file(files("gpssm_ppl.data") / "sunspots.csv") as path:
        return read_csv(path, "sunspots", time="year")


def hare_lynx() -> Series:
    """Thousands of hare and lynx pelts traded in each year from 1900 to 1920, indexed by year.

    Records of the Hudson's Bay Company, as carried by the Stan project's `example-models`.
    """
    with as_file(files("gpssm_ppl.data") / "hare_lynx.csv") as path:
        return read_csv(path, ["hare", "lynx"], time="year")
