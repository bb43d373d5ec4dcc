"""The data that a command names: a file, or a built-in system."""

from pathlib import Path
from typing import Any

import pandas as pd

import gpssm_ppl as gp
from gpssm_ppl.cli.flags import ReaderFlags, assignments
from gpssm_ppl.data.dates import JOIN
from gpssm_ppl.data.series import MIN_OBSERVED_ROWS, Series, as_sequences, check_trainable
from gpssm_ppl.data.tables import read_inputs


def is_system(source: str, reader: ReaderFlags) -> bool:
    return source in gp.systems.SYSTEMS and not reader.outputs


def read_file(path: str | Path, reader: ReaderFlags) -> list[Series]:
    if not Path(path).expanduser().exists():
        systems = f" Built-in systems: {', '.join(gp.systems.SYSTEMS)}." * (not Path(path).suffix)
        raise FileNotFoundError(f"There is no file {path}.{systems}")
    if not reader.outputs:
        raise ValueError(f"Say which columns of {path} to model, with --outputs.")
    return as_sequences(gp.read_csv(path, **reader.keywords()))


def load_source(
    source: str, reader: ReaderFlags, length: int | None, settings: Any, seed: int, parts: int = 1
) -> list[Any]:
    """The file's sequences, or one run of the system that is `parts` times `length` long."""
    if not is_system(source, reader):
        if length or settings:
            raise ValueError(f"--length and --set are for built-in systems, and {source} is none.")
        return read_file(source, reader)
    if reader != ReaderFlags():
        raise ValueError(f"{source} is a built-in system, so it takes no flags for reading files.")
    system = gp.simulate(source, 1, **assignments(settings, "--set")).system
    return [system.simulate(parts * (length or system.length), seed)]


def split(records: list[Any], train: float) -> tuple[list[Any], list[Any]]:
    """Each sequence's first rows and the rest. `train` is a share below 1, or a count."""
    if not (0 < train < 1 or (train >= 1 and train.is_integer())):
        raise ValueError(
            f"--train must be a share such as 0.5, or a number of rows, not {train:g}."
        )
    cuts = [int(train * len(record) if train < 1 else train) for record in records]
    for record, cut in zip(records, cuts, strict=True):
        if not 0 < cut < len(record):
            raise ValueError(
                f"--train {train:g} leaves nothing to {'test' if cut else 'train'} on in a "
                f"sequence of {len(record)} rows. Training needs at least {MIN_OBSERVED_ROWS}."
            )
    pairs = list(zip(records, cuts, strict=True))
    return [record[:cut] for record, cut in pairs], [record[cut:] for record, cut in pairs]


def trainable(records: list[Any]) -> tuple[list[Series], int]:
    """The checked sequences, and the number of states to use unless told."""
    known = isinstance(records[0], gp.Simulation)
    sequences = [record.data for record in records] if known else records
    check_trainable(sequences)
    return sequences, records[0].system.state_dim if known else len(sequences[0].output_names)


def columns_of(like: Series, reader: ReaderFlags) -> dict[str, Any]:
    """The reader's keywords, with the training data's columns wherever the flags name none."""
    keywords = reader.keywords()
    time = [] if like.index.name is None else str(like.index.name).split(JOIN)
    trained = {"outputs": like.output_names, "inputs": like.input_names, "time": time}
    return keywords | {name: keywords[name] or columns for name, columns in trained.items()}


def read_plan(path: Path, keywords: dict[str, Any]) -> pd.DataFrame:
    """Future inputs, with their times if the file has the history's time column."""
    keywords = {name: value for name, value in keywords.items() if name not in ("outputs", "group")}
    try:
        return read_inputs(path, **keywords)
    except ValueError as error:
        if not any(f"no column {column!r}" in str(error) for column in keywords["time"]):
            raise
        keywords.update(time=None, step=None)
        return read_inputs(path, **keywords)
