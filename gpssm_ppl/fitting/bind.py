from gpssm_ppl.data.series import as_sequences
from gpssm_ppl.fitting.constants import *
from gpssm_ppl.fitting.subspace import *
from gpssm_ppl.inference.starting import *
from gpssm_ppl.models.runtime import in_float64


@in_float64
def bind(model, data, *, start=None):
    data = as_sequences(data)
    model, batch = scaled(model, data).prepare(data)
    E, D = model.state_dim, batch.y.shape[1]
    lags = min(10, most_lags(batch))
    if E > D and lags >= E:
        states = subspace_states(batch, E, lags, reads_states(model))
    elif E >= D:
        states = delay_states(batch, E)
    else:
        states = principal_components(filled_outputs(batch), E)
    return settled(model, batch, states)


def check_model(model, sequences):
    from gpssm_ppl.data.series import check_trainable

    check_trainable(sequences)
