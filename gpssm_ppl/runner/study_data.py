"""The data axis of a study: from what the user wrote to training and test data for each seed."""

from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from gpssm_ppl.data.limits import check_memory
from gpssm_ppl.data.series import Series
from gpssm_ppl.data.simulation import Simulation, System
from gpssm_ppl.data.systems import simulate
from gpssm_ppl.data.tables import read_csv
from gpssm_ppl.runner.cells import grid


class Split(NamedTuple):
    train: list[Any]  # of Series, or of Simulation
    test: list[Any]
    continues: bool = True


class Source(NamedTuple):
    """One point on the data axis."""

    label: str
    varied: dict[str, Any]
    settings: dict[str, Any]

    def splits(self, seeds: list[int]) -> list[Split]:
        """Simulated data differ from seed to seed, and other data do not."""
        kind = next((kind for kind in MAKERS if kind in self.settings), None)
        if kind is None:
            raise ValueError(f"The data {self.label!r} need one of: {', '.join(MAKERS)}.")
        try:
            if kind == "system":
                return [_simulated(**self.settings, seed=seed) for seed in seeds]
            return [MAKERS[kind](**self.settings)] * len(seeds)
        except (TypeError, ValueError) as error:
            raise ValueError(f"In the data {self.label!r}: {error}") from None

    def size(self, seeds: list[int]) -> int:
        """About how many bytes `splits` would simulate."""
        if "system" not in self.settings:
            return 0
        train, test, _ = self.splits(seeds[:1])[0]
        return len(seeds) * sum(
            r.states.nbytes + r.data.y.nbytes + r.data.u.nbytes for r in train + test
        )


def sources(data: Any) -> list[Source]:
    """From {label: entry}, a list of entries or one entry. `vary` makes several of one."""
    if not isinstance(data, Mapping) or MAKERS.keys() & data.keys():
        entries = [_settings(entry) for entry in (data if isinstance(data, list) else [data])]
        names = [_name(entry, place) for place, entry in enumerate(entries)]
        if len(set(names)) < len(names):
            raise ValueError(f"The data {names} repeat a name. Label them: {{label: data}}.")
        data = dict(zip(names, entries, strict=True))
    found = []
    for label, entry in data.items():
        settings = _settings(entry)
        vary = settings.pop("vary", {})
        if not isinstance(vary, Mapping) or not (points := grid(vary)):
            raise ValueError(f"vary must give a list of values for each setting, not {vary!r}.")
        found += [Source(str(label), varied, settings | varied) for varied in points]
    return found


def _settings(entry: Any) -> dict[str, Any]:
    if isinstance(entry, Mapping):
        return dict(entry)
    if isinstance(entry, tuple) and len(entry) == 2:
        return {"train": entry[0], "test": entry[1]}
    return {"system" if isinstance(entry, str | System) else "series": entry}


def _name(settings: dict[str, Any], place: int) -> str:
    if "file" in settings:
        return Path(settings["file"]).stem
    system = settings.get("system", f"data{place}")
    return system.name if isinstance(system, System) else str(system)


def _simulated(
    system: str | System,
    length: int | None = None,
    test_length: int | None = None,
    sequences: int = 1,
    seed: int = 0,
    **settings: Any,
) -> Split:
    """One run cut in two, or several runs to train on and as many fresh ones to test on."""
    if not isinstance(sequences, Integral) or sequences < 1:
        raise ValueError(f"sequences must be a whole number from 1 up, not {sequences!r}.")
    length = simulate(system, 1, **settings).system.length if length is None else length
    test_length = length if test_length is None else test_length
    if sequences == 1:
        return _cut(simulate(system, length + test_length, seed, **settings), length)
    check_memory(f"{sequences:,} sequences", sequences * (5000 + 16 * (length + test_length)))
    first = 2 * sequences * seed
    lengths = enumerate([length] * sequences + [test_length] * sequences, first)
    runs = [simulate(system, rows, own_seed, **settings) for own_seed, rows in lengths]
    return Split(runs[:sequences], runs[sequences:], continues=False)


def _read(file: Any, length: int | None = None, **reading: Any) -> Split:
    return _cut(read_csv(file, **reading), length)


def _cut(series: Any, length: int | None = None) -> Split:
    """The first `length` rows of each sequence, or its first half, and the rest."""
    parts = [(s, len(s) // 2 if length is None else length) for s in _listed(series)]
    if not all(0 < rows < len(s) for s, rows in parts):
        raise ValueError(f"length={length} must leave rows both to train on and to test on.")
    return Split([s[:rows] for s, rows in parts], [s[rows:] for s, rows in parts])


def _given(train: Any, test: Any, continues: bool = True) -> Split:
    return Split(_listed(train), _listed(test), continues)


def _listed(records: Any) -> list[Any]:
    items = records if isinstance(records, list) else [records]
    if not items or not all(isinstance(item, Series | Simulation) for item in items):
        raise ValueError(f"Expected a Series, a Simulation or a list of them, not {records!r}.")
    return items


MAKERS: dict[str, Any] = {"system": _simulated, "file": _read, "series": _cut, "train": _given}
