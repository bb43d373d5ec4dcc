"""`bind`: settle the constants that come from data, and find starts for the states."""

from typing import Any

from numpyro import handlers

from gpssm_ppl.data.limits import check_memory
from gpssm_ppl.data.series import Data, Series, as_sequences, check_trainable
from gpssm_ppl.fitting.arguments import points
from gpssm_ppl.inference.starting import with_regressed_v
from gpssm_ppl.models.gpssm import GPSSM, SETTINGS
from gpssm_ppl.models.sites import checked_priors
from gpssm_ppl.models.support import check_code, check_distinct_outputs, check_support
from gpssm_ppl.numerics.runtime import in_float64
from gpssm_ppl.starts.constants import start_at
from gpssm_ppl.starts.lags import delay_states
from gpssm_ppl.starts.proposals import at_states, proposals
from gpssm_ppl.starts.signals import scaled, training_rows, with_likelihood
from gpssm_ppl.starts.trials import polished, ranked

WIDEST = 256  # arguments of f: the states, and each input at each of its lags
WAYS = "Change the model through mean=, likelihood= and priors=, which every backend honours."


def as_model(model: Any) -> GPSSM:
    """The GPSSM that a program stands for. A change that backends would miss is refused."""
    if isinstance(model, handlers.condition | handlers.substitute) and model.data is not None:
        inner = as_model(model.fn)
        return inner.replace(priors=inner.priors | checked_priors(model.data, inner.site_names))
    if not isinstance(model, GPSSM):
        raise TypeError(f"model must be a GPSSM, not {type(model).__name__}. {WAYS}")
    kinds = type(model).__mro__
    own = {name for kind in kinds[: kinds.index(GPSSM)] for name in vars(kind)}
    if changed := [n for n in own - {"__init__", "__repr__"} if callable(vars(GPSSM).get(n))]:
        raise TypeError(f"No backend would follow {type(model).__name__}'s {min(changed)}. {WAYS}")
    plain = object.__new__(GPSSM)
    vars(plain).update({name: getattr(model, name) for name in SETTINGS}, **vars(model))
    return plain


@in_float64
def check_model(model: GPSSM, sequences: list[Series]) -> None:
    """Raise at once if this model cannot be fitted to these data."""
    if model.unsaved_priors:
        names = ", ".join(model.unsaved_priors)
        raise ValueError(f"The priors on {names} were not saved. Build the model again to refit.")
    check_trainable(sequences)
    rows, size, count = sum(map(len, sequences)), model.state_dim, model.num_inducing
    if rows - len(sequences) < 2:
        raise ValueError("The data hold fewer than two steps from one row to the next.")
    inputs = len(sequences[0].input_names)
    if (width := size + inputs * (model.input_lags + 1)) > WIDEST:
        raise ValueError(
            f"With {inputs} inputs and input_lags={model.input_lags}, f would have {width:,} "
            f"arguments, and it takes at most {WIDEST}. Use fewer lags or inputs."
        )
    check_memory(
        f"{rows:,} rows with {size} states and {count} inducing inputs",
        8
        * size
        * (rows * (40 * size + 6 * count + 8 * width) + (10 * size + 4 * width) * count**2),
    )
    if not model.binding:
        shape = len(sequences[0].output_names), inputs, len(sequences)
        model = with_likelihood(model, sequences).data_free(*shape, blank=True)
    model.prepare(sequences[0][:1])
    model.check_sequences(len(sequences))
    sites = model.sites()
    check_code(model)
    check_support(model, sequences)
    if (correlation := sites.get("observation_correlation")) and correlation.is_free:
        check_distinct_outputs(sequences)


@in_float64
def bind(model: GPSSM, data: Data, *, start: Any = None) -> GPSSM:
    """The model with its scaling, inducing inputs, "auto" choices and starts settled.

    Several starts for the states are tried. The one that forecasts the training data best leads,
    and the others are its `rivals`. `start` gives (time, state) states of your own instead, in the
    data's units, with the sequences end to end. The result depends on no seed.
    """
    model, sequences = as_model(model).replace(binding=None), as_sequences(data)
    check_model(model, sequences)
    model = scaled(model, sequences)
    training = training_rows(model, sequences)
    if start is not None:
        start = points(start, model.state_dim, "start")
        if len(start) != (rows := training.batch.length):
            raise ValueError(f"start has {len(start)} rows, but the data have {rows}.")
        return at_states(model, training, start)
    training, entrants, extra = proposals(model, training)
    if len(entrants) > 1:
        lead = ranked(entrants, training.batch)
        # With its v, a start can also find the states of rows that it was not made from.
        rivals = (with_regressed_v(rival, training.batch) for rival in lead.rivals + extra)
        return lead.replace(rivals=tuple(rivals))
    # A regression on the states gives a start for the GP and the noises, but for no other site.
    others = any(site.role in ("mean", "likelihood") for site in model.sites().values())
    plain = model.likelihood == "gaussian" and not others
    return entrants[0] if plain else polished(entrants[0], training.batch)


def with_start(model: GPSSM, sequences: list[Series]) -> GPSSM:
    """A model whose constants are settled, with a plain start if it has none, as under SBC."""
    if model.start:
        return model
    training = training_rows(model, sequences)
    states = delay_states(training.signals, model.state_dim)
    return model.replace(start=start_at(model, training, states))
