"""Flags that several commands share. Each group is a dataclass whose fields become flags."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any

from typer import Option

import gpssm_ppl as gp
from gpssm_ppl.calibration.methods import BASELINES, BUILT_IN, POOLED, labelled_methods
from gpssm_ppl.cli.terminal import say, working_on
from gpssm_ppl.data.limits import check_count
from gpssm_ppl.data.simulation import LIKELIHOODS

CHOICES = {
    "kernel": ("se", "matern32", "matern52"),
    "mean": ("linear", "identity", "zero"),
    "emission": ("identity", "linear", "gp"),
    "likelihood": ("auto", *LIKELIHOODS),
    "method": ("sample", "moments", "bound"),
    "backend": BUILT_IN,
}


def flag(text: str, metavar: str | None = None, **settings: Any) -> Any:
    return Option(help=text, metavar=metavar, **settings)


def choice(name: str, text: str) -> Any:
    return Option(f"--{name}", help=text, metavar="|".join(CHOICES[name]))


Seed = Annotated[int, flag("The same seed repeats a result.", "N", min=0)]
Starts = Annotated[int | None, flag("Pool at most this many starts.", "N", min=1)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output.")]
Options = Annotated[
    list[str] | None,
    flag("For each backend that has it, or as BACKEND.NAME=VALUE. Repeatable.", "NAME=VALUE"),
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        help="A built-in system's setting, such as process_noise=0.1.",
        metavar="NAME=VALUE",
    ),
]


@dataclass
class ModelFlags:
    state_dim: Annotated[
        str | None,
        flag("Latent states. By default one an output, or a built-in system's own.", "N|auto"),
    ] = None
    num_inducing: Annotated[int | None, flag("Inducing inputs for each state.", "N")] = None
    kernel: Annotated[str | None, choice("kernel", "The GP's kernel.")] = None
    mean: Annotated[str | None, choice("mean", "The GP's mean function.")] = None
    emission: Annotated[str | None, choice("emission", "How states are measured.")] = None
    likelihood: Annotated[str | None, choice("likelihood", "The outputs' noise.")] = None
    feedthrough: Annotated[
        bool | None, flag("Whether a row's inputs act on its own outputs. By default the data say.")
    ] = None
    sequence_offsets: Annotated[bool, flag("Give each sequence a level of its own.")] = False
    input_lags: Annotated[int, flag("Earlier inputs that f also sees.", "N")] = 0

    def __post_init__(self) -> None:
        if self.state_dim not in (None, "auto"):
            check_count("state_dim", parse_value(str(self.state_dim)))
        if self.num_inducing is not None:
            check_count("num_inducing", self.num_inducing)
        check_count("input_lags", self.input_lags, minimum=0)
        for name in ("kernel", "mean", "emission", "likelihood"):
            check_choice(name, getattr(self, name))

    def build(self, state_dim: int) -> Any:
        """The model, with `state_dim` states unless the flags give a number. This imports JAX."""
        gp.enable_compilation_cache()
        given = {name: value for name, value in vars(self).items() if value not in (None, "auto")}
        return gp.GPSSM(**given | {"state_dim": int(given.get("state_dim", state_dim))})

    def settle(self, model: Any, train: Any) -> Any:
        """`model`, or for --state-dim auto the one whose number of states suits `train` best."""
        if self.state_dim != "auto":
            return model
        with working_on("states"):
            chosen = gp.choose_state_dim(model, train)
        say(f"{chosen.table.to_string(float_format='{:.4g}'.format)}\nChose {chosen.best} states.")
        return self.build(chosen.best)


@dataclass
class ReaderFlags:
    outputs: Annotated[
        list[str] | None, flag("Columns by name or by number from 0, as a,b.", "COLUMNS")
    ] = None
    inputs: Annotated[list[str] | None, flag("Columns of known inputs.", "COLUMNS")] = None
    time: Annotated[list[str] | None, flag("The times, or their parts as a,b.", "COLUMNS")] = None
    group: Annotated[str | None, flag("The column that names each sequence.", "COLUMN")] = None
    missing: Annotated[list[str] | None, flag("A code for no value. Repeatable.", "CODE")] = None
    keep: Annotated[list[str] | None, flag("A real value that looks like a code.", "VALUE")] = None
    date_format: Annotated[str | None, flag("Such as %d/%m/%Y.", "FORMAT")] = None
    decimal: Annotated[str | None, flag("The decimal mark.", "MARK")] = None
    step: Annotated[str | None, flag("The spacing of the times: 0.5, 15min, MS.", "SIZE")] = None
    fill_inputs: Annotated[str | None, flag("Repeat the last known input in gaps.", "hold")] = None
    consecutive: Annotated[
        bool, Option("--consecutive", help="Take the rows as they lie, whatever their dates.")
    ] = False
    separator: Annotated[str | None, flag("The character between cells.", "MARK")] = None
    header: Annotated[bool | None, flag("Whether the first row names the columns.")] = None
    skip_rows: Annotated[int, flag("Lines to ignore at the top.", "N", min=0)] = 0
    sheet: Annotated[str, flag("A workbook's sheet, by name or by number.", "NAME")] = "0"

    def keywords(self) -> dict[str, Any]:
        """As `read_csv` takes them."""
        return vars(self) | {
            "outputs": split_names(self.outputs),
            "inputs": split_names(self.inputs),
            "time": split_names(self.time),
            "keep": self.keep or [],
            "missing": [parse_value(code) for code in self.missing or ()],
            "step": self.step and parse_value(self.step),
            "separator": "\t" if self.separator == r"\t" else self.separator,
        }


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter, and hand `command` the dataclass."""
    own = signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
    fields = {name: signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def wrapped(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    flat = [p for name, p in own.items() if name not in groups]
    flat += [p for group in fields.values() for p in group.values()]
    shown = signature(command).replace(
        parameters=[p.replace(kind=Parameter.KEYWORD_ONLY) for p in flat]
    )
    vars(wrapped)["__signature__"] = shown
    wrapped.__annotations__ = {p.name: p.annotation for p in flat}
    return wrapped


def check_choice(name: str, value: object) -> None:
    if value is not None and value not in CHOICES[name]:
        raise ValueError(f"There is no {name} {value!r}. Choose from: {', '.join(CHOICES[name])}.")


def split_names(values: Sequence[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",")]


def backend_names(values: Sequence[str] | None) -> list[str]:
    for name in (names := split_names(values)):
        check_choice("backend", None if name == POOLED else name)
    return names


def parse_value(text: str) -> Any:
    """A number, a list, true or false where the text is one, and otherwise the text."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def assignments(values: Sequence[str] | None, name: str) -> dict[str, Any]:
    parts = [value.partition("=") for value in values or ()]
    for key, sign, text in parts:
        if not key or not text:
            raise ValueError(f"{name} takes NAME=VALUE, not {key + sign + text!r}.")
    return {key.replace("-", "_"): parse_value(text) for key, _, text in parts}


def share_options(names: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    """{name: (name, options)}, with each option given to the backends that it is for."""
    from gpssm_ppl.fitting.run import method_named  # imports JAX

    methods = labelled_methods(names, baselines=False)
    known = {
        name: [
            *method_named(method.backend).options,
            *["method", "starts"] * (name not in BASELINES),
        ]
        for name, method in methods.items()
    }
    shared: dict[str, Any] = {name: (name, {}) for name in names}
    for key in sorted(options, key=lambda key: "." in key):  # one backend's own come last, and win
        owner, _, option = key.rpartition(".")
        takers = [n for n in names if option in known[n] and owner in ("", n.replace("-", "_"))]
        if not takers:
            have = "; ".join(f"{name} has {', '.join(known[name]) or 'none'}" for name in names)
            raise ValueError(f"No backend here has the --option {key!r}: {have}.")
        for name in takers:
            shared[name][1][option] = options[key]
    return shared
