"""The `gpssm` command. JAX is imported only once the input has been checked."""

import atexit
import gc
import os
from typing import Annotated

from typer import Exit, Option, Typer

from gpssm_ppl import __version__
from gpssm_ppl.cli import commands, studies
from gpssm_ppl.cli.flags import with_groups
from gpssm_ppl.cli.terminal import ending_tidily, speaking_plainly

app = Typer(
    help="Fit Gaussian-process state-space models, and compare the ways to infer them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    commands.compare,
    commands.fit,
    commands.update,
    commands.forecast,
    commands.simulate,
    commands.backends,
    studies.sbc,
    studies.study,
):
    app.command()(speaking_plainly(with_groups(command)))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpssm_ppl {__version__}")
        raise Exit


@app.callback()
def _own_flags(
    version: Annotated[
        bool, Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is the command's own
        os.environ.setdefault("GPSSM_PPL_REPLAY", "1")
        gc.set_threshold(200_000)  # imports and tracing make many objects, and little garbage
        atexit.register(gc.freeze)
    with ending_tidily():
        app(arguments, prog_name="gpssm")
