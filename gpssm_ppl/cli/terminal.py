"""What the command line says while it works: progress, warnings and errors, all on stderr."""

import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from typer import Exit

from gpssm_ppl.numerics.progress import listening

FAILED, BAD_INPUT, INTERRUPTED, TERMINATED = 1, 2, 130, 143
LOG_SECONDS = 30  # between a label's lines, where there is no terminal to redraw
FLAGS = (
    "outputs|inputs|time|group|missing|date_format|decimal|step|fill_inputs|separator|header|"
    "skip_rows|keep|consecutive|overwrite|recalibrate|emission|likelihood|method"
)
COUNTS = "state_dim|num_inducing|input_lags|skip_rows"


def in_flags(message: object) -> str:
    """A message of the library on one line, with its keywords spelled as flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        return {"True": f"--{name}", "False": f"--no-{name}", "'": f"--{name} '"}.get(
            value, f"--{name}"
        )

    text = " ".join(str(message).split()).replace("pass continues=False", "leave out --continues")
    text = re.sub(rf"(?<!['\w])({FLAGS})=(True|False|')?", flag, text)
    return re.sub(
        rf"(?<!['\w.])({COUNTS})(?= must| or)", lambda m: "--" + m[1].replace("_", "-"), text
    )


def say(message: object) -> None:
    print(message, file=sys.stderr)  # a progress display keeps it above its own lines


def speaking_plainly(command: Callable[..., None]) -> Callable[..., None]:
    """Give warnings and expected errors one line each, and errors their exit status."""

    @wraps(command)
    def wrapped(**arguments: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {in_flags(message)}")
            try:
                command(**arguments)
            except BrokenPipeError:  # Typer ends quietly
                raise
            except (ValueError, OSError, ArithmeticError, MemoryError, ImportError) as error:
                say(f"Error: {in_flags(error) or type(error).__name__}")
                raise Exit(
                    BAD_INPUT if isinstance(error, ValueError | OSError) else FAILED
                ) from None
            except KeyboardInterrupt:
                say("Interrupted.")
                raise Exit(INTERRUPTED) from None

    return wrapped


@contextmanager
def ending_tidily() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that workers stop and finished work is reported."""
    received = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if received:
            sys.exit(TERMINATED)


@contextmanager
def progress_display() -> Iterator[Callable[[str, str], None]]:
    """Yield a function of a label and its latest message: a spinner each, or a plain log."""
    console, tasks = Console(stderr=True), {}
    due: dict[str, float] = {}
    label, message = (TextColumn(f"{{task.fields[{n}]}}", markup=False) for n in ("label", "text"))
    columns = SpinnerColumn(), label, TimeElapsedColumn(), message
    live = console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not live) as display:

        def show(label: str, text: str) -> None:
            ended = text == "ok" or text.startswith("failed")
            if not live and (ended or monotonic() > due.get(label, 0)):
                say(f"{label}: {text}")
                due[label] = monotonic() + LOG_SECONDS
            if label not in tasks:
                tasks[label] = display.add_task("", total=1, label=label, text=text)
            display.update(tasks[label], text=text, completed=ended)

        yield show


@contextmanager
def working_on(label: str) -> Iterator[None]:
    """Show the progress that this thread reports."""
    with progress_display() as show, listening(lambda text: show(label, text)):
        yield
