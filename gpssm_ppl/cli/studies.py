"""The commands that run many fits."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

import gpssm_ppl as gp
from gpssm_ppl.cli import flags, terminal
from gpssm_ppl.cli.flags import ModelFlags, Options, Overwrite, Seed, flag
from gpssm_ppl.cli.reports import Folder, check_folder, deliver
from gpssm_ppl.reporting.folder import PAGE

Cache = Annotated[Path | None, flag("Keep finished fits here, to resume from.", "FOLDER")]
Workers = Annotated[int | None, flag("Processes. By default one a core.", "N", min=1)]
Cluster = Annotated[str | None, flag("A Dask scheduler to use instead.", "ADDRESS")]


def sbc(
    model_flags: ModelFlags,
    backends: Annotated[list[str], flag("The backends to check, as a,b.", "NAMES")],
    out: Folder = None,
    replicates: Annotated[int, flag("Data sets to draw from the prior.", "N", min=2)] = 200,
    length: Annotated[int, flag("Rows in each.", "N", min=1)] = 50,
    option: Options = None,
    cache: Cache = None,
    workers: Workers = None,
    cluster: Cluster = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Check backends by simulation-based calibration."""
    names, options = flags.backend_names(backends), flags.assignments(option, "--option")
    if model_flags.state_dim == "auto":
        raise ValueError("Nothing in this model may depend on data, so --state-dim cannot be auto.")
    check_folder(out, ["sbc.csv", "ranks.csv", PAGE], overwrite)
    model, chosen = model_flags.build(1), flags.share_options(names, options)
    running = {"cache": cache, "workers": workers, "cluster": cluster}
    with terminal.working_on("sbc"):
        result = gp.sbc(model, chosen, replicates=replicates, length=length, seed=seed, **running)
    deliver(result, out, overwrite)
    if result.summary["failed"].any():
        raise Exit(terminal.FAILED)


def study(
    file: Annotated[Path, Argument(help="A TOML file of data, models, backends and seeds.")],
    out: Folder = None,
    cache: Cache = None,
    workers: Workers = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit and score every combination that a file lists."""
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    check_folder(out, ["study.csv", PAGE], overwrite)
    gp.enable_compilation_cache()
    with terminal.working_on("study"):
        result = gp.run_study(file, cache=cache, workers=workers, cluster=cluster)
    deliver(result, out, overwrite)
    if len(result.failures):
        raise Exit(terminal.FAILED)
