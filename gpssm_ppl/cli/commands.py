"""The commands for one data set. Each checks all that it can before anything imports JAX."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

import gpssm_ppl as gp
from gpssm_ppl.calibration.methods import (
    BASELINES,
    DEFAULT_BACKENDS,
    DEFAULT_ROWS,
    labelled_methods,
)
from gpssm_ppl.cli import flags, sources, terminal
from gpssm_ppl.cli.flags import (
    ModelFlags,
    Options,
    Overwrite,
    ReaderFlags,
    Seed,
    Settings,
    Starts,
    flag,
)
from gpssm_ppl.cli.reports import Folder, check_folder, deliver
from gpssm_ppl.data.files import check_writable, write_table
from gpssm_ppl.data.limits import check_count
from gpssm_ppl.reporting.folder import comparison_files

HORIZON = 30
Source = Annotated[str, Argument(help="A table of data, or a built-in system such as kink.")]
FitFile = Annotated[Path, Argument(help="A fit that `fit`, `update` or `compare` saved.")]
Length = Annotated[int | None, flag("Rows of a built-in system to train on.", "N", min=1)]


def compare(
    source: Source,
    model_flags: ModelFlags,
    reader: ReaderFlags,
    out: Folder = None,
    backends: Annotated[
        list[str] | None, flag(f"By default {','.join(DEFAULT_ROWS)}.", "NAMES")
    ] = None,
    baselines: Annotated[bool, flag(f"Whether to add {', '.join(BASELINES)}.")] = True,
    option: Options = None,
    train: Annotated[
        float | None,
        flag("The share, or the number, of rows to train on. By default half.", "SIZE"),
    ] = None,
    test: Annotated[Path | None, flag("Test on this table, and train on all rows.", "FILE")] = None,
    continues: Annotated[bool, flag("Whether the --test table follows the training rows.")] = False,
    horizon: Annotated[
        int | None, flag("Steps ahead. By default 30, or fewer on a short series.", "N", min=1)
    ] = None,
    stride: Annotated[int | None, flag("Rows between forecasts.", "N", min=1)] = None,
    starts: Starts = None,
    update_every: Annotated[
        int | None, flag("Learn from the test data after every so many rows.", "N", min=1)
    ] = None,
    length: Length = None,
    settings: Settings = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Fit several backends, score their forecasts, and write a report."""
    names, options = flags.backend_names(backends), flags.assignments(option, "--option")
    labels = labelled_methods(names or DEFAULT_ROWS, baselines)
    if test and train is not None:
        raise ValueError("--test trains on all of the first table, so leave out --train.")
    records = sources.load_source(source, reader, length, settings, seed, parts=2)
    if test:
        past, future = records, sources.read_file(test, reader)
    else:
        past, future = sources.split(records, 0.5 if train is None else train)
    sequences, state_dim = sources.trainable(past)
    horizon = check_count("horizon", horizon or min(HORIZON, max(1, max(map(len, future)) // 3)))
    check_folder(out, comparison_files(labels), overwrite)

    from gpssm_ppl.calibration.compare import check_comparison

    model = model_flags.build(state_dim)
    names, options = list(labels), options | ({"starts": starts} if starts else {})
    task = past, future, flags.share_options(names, options), horizon, seed
    holding_out = {"baselines": False, "stride": stride, "continues": continues or not test}
    holding_out["update_every"] = update_every
    check_comparison(model, *task, **holding_out)  # type: ignore[arg-type]
    model = model_flags.settle(model, sequences)
    with terminal.progress_display() as show:
        result = gp.compare(model, *task, **holding_out, progress=show, interim=_say_so_far)
    deliver(result, out, overwrite)
    if result.failures:
        raise Exit(terminal.INTERRUPTED if result.interrupted else terminal.FAILED)


def _say_so_far(comparison: object) -> None:
    terminal.say(f"So far:\n{comparison}\nThe exact sampler goes on. Ctrl-C reports without it.")


def fit(
    source: Source,
    model_flags: ModelFlags,
    reader: ReaderFlags,
    out: Annotated[Path, flag("The netCDF file to write.", "FILE")],
    backend: Annotated[str, flag("One that `gpssm backends` lists.", "NAME")] = DEFAULT_BACKENDS[0],
    starts: Starts = None,
    option: Options = None,
    length: Length = None,
    settings: Settings = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Fit one backend to all of the data, and save the fit."""
    flags.check_choice("backend", backend)
    options = flags.assignments(option, "--option")
    records = sources.load_source(source, reader, length, settings, seed)
    sequences, state_dim = sources.trainable(records)
    check_writable(out, overwrite)

    from gpssm_ppl.fitting.run import check_fit

    model = model_flags.build(state_dim)
    options = {"starts": starts} | flags.share_options([backend], options)[backend][1]
    check_fit(model, sequences, backend, seed, options)
    model = model_flags.settle(model, sequences)
    with terminal.working_on(backend):
        fitted = gp.fit(model, sequences, backend, seed=seed, **options)
    fitted.save(out, overwrite=overwrite)
    print(f"{fitted}\nSaved: {out}")


def update(
    fit_file: FitFile,
    new_rows: Annotated[Path, Argument(help="A table of the rows that follow the fit's data.")],
    reader: ReaderFlags,
    out: Annotated[Path, flag("The netCDF file to write.", "FILE")],
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Learn from new rows, and save a new fit. Columns are the fit's unless flags name others."""
    _check_exist(fit_file, new_rows)
    check_writable(out, overwrite)

    gp.enable_compilation_cache()
    fitted = gp.load(fit_file)
    rows = gp.read_csv(new_rows, **sources.columns_of(fitted.data[0], reader))
    with terminal.working_on(fitted.backend):
        fitted = fitted.update(rows, seed=seed)
    fitted.save(out, overwrite=overwrite)
    print(f"{fitted}\nSaved: {out}")


def _check_exist(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if not path.exists():
            raise FileNotFoundError(f"There is no file {path}.")


def forecast(
    fit_file: FitFile,
    reader: ReaderFlags,
    history: Annotated[
        Path | None, Argument(help="The table to continue. By default the training data.")
    ] = None,
    horizon: Annotated[
        int | None, flag("Steps ahead. By default the rows of --future-inputs, or 30.", "N", min=1)
    ] = None,
    future_inputs: Annotated[Path | None, flag("One row of inputs a step.", "FILE")] = None,
    out: Annotated[Path | None, flag("Write a CSV file, and print nothing.", "FILE")] = None,
    level: Annotated[float, flag("The intervals' probability.", "P")] = 0.9,
    method: Annotated[str, flags.choice("method", "How uncertainty is carried on.")] = "sample",
    recalibrate: Annotated[
        bool | None, flag("Fit the intervals to backtests. By default, if those show the need.")
    ] = None,
    draws: Annotated[int, flag("Trajectories to draw.", "N")] = 1000,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Forecast from a saved fit. Columns are the fit's own unless flags name others."""
    flags.check_choice("method", method)
    check_count("draws", draws)
    if not 0 < level < 1:
        raise ValueError(f"--level must lie between 0 and 1, such as 0.9, not {level:g}.")
    _check_exist(fit_file, history, future_inputs)
    if out:
        check_writable(out, overwrite)

    gp.enable_compilation_cache()
    fitted = gp.load(fit_file)
    keywords = sources.columns_of(fitted.data[0], reader)
    if bool(inputs := list(fitted.data[0].input_names)) != bool(future_inputs):
        advice = f"the inputs {inputs}: give" if inputs else "no inputs: leave out"
        raise ValueError(f"The fit has {advice} --future-inputs.")
    past = gp.read_csv(history, **keywords) if history else None
    plan = sources.read_plan(future_inputs, keywords) if future_inputs else None
    horizon = horizon or (HORIZON if plan is None else len(plan))
    result = fitted.forecast(
        horizon,
        past,
        plan,
        method=method,
        draws=draws,
        seed=seed,
        recalibrate="auto" if recalibrate is None else recalibrate,
    )
    if result.recalibrated:
        terminal.say(result.note)
    frame = result.to_frame(level).rename_axis(result.index.name or "row")
    if out:
        write_table(frame, out, overwrite)
    else:
        print(frame.reset_index().to_string(index=False))


def simulate(
    system: Annotated[str, Argument(help="A built-in system, such as kink.")],
    out: Annotated[Path, flag("The CSV file to write.", "FILE")],
    length: Annotated[int | None, flag("Rows. By default the system's own.", "N", min=1)] = None,
    states: Annotated[bool, flag("Add the true states, as x0, x1, ...")] = False,
    settings: Settings = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write one run of a built-in system."""
    check_writable(out, overwrite)
    run = gp.simulate(system, length, seed, **flags.assignments(settings, "--set"))
    truth = {f"x{place}": values for place, values in enumerate(run.states.T) if states}
    write_table(run.data.to_frame().assign(**truth), out, overwrite)
    print(f"Wrote {len(run)} rows to {out}")


def backends() -> None:
    """List the backends and baselines, with their options."""
    from gpssm_ppl.fitting.run import method_named

    for name in (*gp.backends(), *BASELINES):
        method = method_named(name)
        print(f"{name:<12} {'Baseline. ' * (name in BASELINES)}{method.summary}")
        if method.options:
            print(" " * 12, ", ".join(f"{key}={value}" for key, value in method.options.items()))
