"""The GP-SSM as a NumPyro model (Frigola 2015; Cundy 2017, section 2.5).

    x_0 ~ N(m0, P0)                        a_t = [x_t, u_t]
    v   ~ N(0, I)                          whitened values of f at the inducing inputs
    f_t ~ N(mean(a_t) + A(a_t) v, B(a_t))
    x_{t+1} ~ N(f_t, Q)                    y_t ~ N(g(x_t), R)

This is the only place that states priors and fixed values. Every backend reads them from here.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from gpssm_ppl.data.limits import check_count
from gpssm_ppl.data.series import Data, Series, as_sequences
from gpssm_ppl.models import binding as constants
from gpssm_ppl.models import priors as prior_tools
from gpssm_ppl.models.batch import Batch, make_batch
from gpssm_ppl.models.binding import Affine, Binding, Start
from gpssm_ppl.models.distributions import Outputs, StatePath, output_given
from gpssm_ppl.models.state_space import Conditional, Gaussian, KnownMean, StateSpace, step_inputs
from gpssm_ppl.numerics.kernels import KERNELS
from gpssm_ppl.numerics.linalg import gram
from gpssm_ppl.numerics.runtime import require_float64
from gpssm_ppl.numerics.sparse_gp import SparseGP

SETTINGS = ("state_dim", "num_inducing", "kernel", "mean", "emission", "input_lags", "standardize")


def _check_choice(name: str, value: object, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


@jax.tree_util.register_pytree_node_class
class GPSSM:
    """A Gaussian-process state-space model. Calling it runs the NumPyro program.

    Args:
        state_dim: The number of latent states.
        num_inducing: Inducing inputs for each state's GP.
        kernel: "se", "matern32" or "matern52".
        mean: "linear" (stable, estimated by `bind`), "identity", "zero", or a JAX function of
            one state vector and one input vector, in the data's units.
        emission: "identity", "linear" or "gp". By default "identity", or "linear" if outputs
            outnumber states.
        input_lags: How many earlier inputs f also sees.
        priors: Site name to a NumPyro distribution, or to a number that fixes the value, in the
            data's units. Noises are standard deviations.
        standardize: Whether `bind` takes the scale of the default priors from the data.
    """

    __name__ = "GPSSM"  # NumPyro labels a model by its function's name
    unsaved_priors: tuple[str, ...] = ()  # on a loaded model: those that were made of code

    def __init__(
        self,
        state_dim: int = 1,
        num_inducing: int = 20,
        *,
        kernel: str = "se",
        mean: str | Callable[[Array, Array], Array] = "linear",
        emission: str | None = None,
        input_lags: int = 0,
        priors: Mapping[str, Any] | None = None,
        standardize: bool = True,
    ) -> None:
        _check_choice("kernel", kernel, KERNELS)
        if not callable(mean):
            _check_choice("mean", mean, ("linear", "identity", "zero"))
        if emission is not None:
            _check_choice("emission", emission, prior_tools.EMISSION_SITES)
        self.state_dim = check_count("state_dim", state_dim)
        self.num_inducing = check_count("num_inducing", num_inducing)
        self.input_lags = check_count("input_lags", input_lags, minimum=0)
        self.kernel, self.mean, self.standardize = kernel, mean, bool(standardize)
        self.emission: Any = emission
        self.priors = prior_tools.checked_priors(priors or {}, emission)
        self.binding: Any = None  # a Binding, once bound
        self.start: Start | None = None

    def __call__(
        self,
        data: Data | Batch | None = None,
        *,
        length: int | None = None,
        observe: bool = True,
        integrate_f: bool = False,
    ) -> None:
        """Run the model on `data`, or draw `length` steps of one output with no inputs.

        With `observe=False` the outputs are drawn and only the data's inputs are used. With
        `integrate_f` there are no sites for f and g, and a step is N(mean + A v, B + Q).
        """
        require_float64()
        if data is None:
            if length is None:
                raise ValueError("Pass data, or length= to draw from the prior.")
            outputs = len(self.binding.scaling.y.scale) if self.binding else 1
            data, observe = Series(np.zeros((length, outputs))), False
        model, batch = self.prepare(data)
        scaling = model.binding.scaling

        def white_noise(name: str, shape: tuple[int, ...]) -> Any:
            return numpyro.sample(name, dist.Normal().expand(shape).to_event())

        values = {
            name: (numpyro.sample if site.is_free else numpyro.deterministic)(name, site.prior)
            for name, site in model.hyperparameters().items()
        }
        v = {name: white_noise(name, z.shape[:2]) for name, z in model.binding.inducing.items()}
        system = model.state_space(values).given(v)

        steps = np.ones(self.state_dim, bool) & batch.real[:, None]
        f_residual = None if integrate_f else white_noise("f_residual", steps.shape)
        x = numpyro.sample("x", StatePath((system, batch, f_residual), scaling.x, steps))
        states = scaling.x.standardise(x)
        if not integrate_f:
            f = output_given(system.transition, step_inputs(states, batch), f_residual).mean
            numpyro.deterministic("f", scaling.x.restore(f[1:]))

        has_g = model.emission == "gp" and not integrate_f
        g_residual = white_noise("g_residual", batch.y.shape) if has_g else None
        outputs_given_x = output_given(system.emission, states, g_residual)
        numpyro.sample(
            "y",
            Outputs(outputs_given_x, scaling.y, batch.observed),
            obs=scaling.y.restore(batch.y) if observe else None,
        )

    def hyperparameters(self) -> dict[str, prior_tools.Hyperparameter]:
        """The prior or fixed value of each hyperparameter site of a bound model."""
        return prior_tools.hyperparameters(
            self.binding.scaling, self.emission, self.input_lags, self.priors
        )

    def constrain(self, free: Mapping[str, Array]) -> tuple[dict[str, Array], Array]:
        """Site values and their log prior density, from unconstrained coordinates."""
        return prior_tools.constrain(self.hyperparameters(), free)

    @jax.jit
    def values(self, free: Mapping[str, Array]) -> dict[str, Array]:
        return self.constrain(free)[0]

    @jax.jit
    def unconstrain(self, values: Mapping[str, Array]) -> dict[str, Array]:
        return prior_tools.unconstrain(self.hyperparameters(), values)

    def state_space(self, values: Mapping[str, Array], *, noisy_v: bool = False) -> StateSpace:
        """The standardised system at these hyperparameters, with each v at its prior.

        With `noisy_v`, the inducing values carry their function's noise, as GPIL's do.
        """
        binding = self.binding
        own = {n: site.units.standardise(values[n]) for n, site in self.hyperparameters().items()}

        def gp(prefix: str, noise: Array) -> SparseGP:
            hypers = own[f"{prefix}lengthscale"], own[f"{prefix}signal_sd"]
            inducing = binding.inducing[f"{prefix}v"]
            return SparseGP.prior(self.kernel, inducing, *hypers, noise**2 if noisy_v else None)

        known = None
        if callable(self.mean):
            units = prior_tools.point_units(binding.scaling, self.input_lags)
            known = KnownMean(self.mean, units, self.state_dim)
        q, r = own["process_noise"], own["observation_noise"]
        mean, readout = binding.mean, binding.readout
        transition = Conditional(mean.matrix, mean.offset, jnp.diag(q**2), gp("", q), known)
        if self.emission == "linear":
            noise_cov = gram(r[:, None] * own["observation_correlation"])
            emission = Conditional(own["emission_matrix"], own["emission_offset"], noise_cov)
        else:
            g = gp("emission_", r) if self.emission == "gp" else None
            emission = Conditional(readout.matrix, readout.offset, jnp.diag(r**2), g)
        return StateSpace(binding.initial, transition, emission)

    def data_free(self, outputs: int = 1, inputs: int = 0) -> Self:
        """The model bound to constants that no data had a part in, as prior draws need."""
        size, count = self.state_dim, self.num_inducing
        emission = self.emission or ("linear" if outputs > size else "identity")
        if emission == "identity" and outputs > size:
            raise ValueError(
                f"The identity emission needs a state for each output, but there are {outputs} "
                f"outputs and {size} states. Raise state_dim or use emission='linear'."
            )
        prior_tools.checked_priors(self.priors, emission)
        width = size + inputs * (self.input_lags + 1)
        inducing = {"v": constants.data_free_inducing(size, count, width)}
        if emission == "gp":
            inducing["emission_v"] = constants.data_free_inducing(outputs, count, size)
        binding = Binding(
            constants.unit_scaling(outputs, inputs, size),
            Gaussian(np.zeros(size), np.eye(size)),
            constants.fixed_mean(self.mean, size, width),
            Affine(np.eye(outputs, size), np.zeros(outputs)),
            inducing,
        )
        return self.replace(emission=emission, binding=binding, start=None)

    def prepare(self, data: Data | Batch) -> tuple[Self, Batch]:
        """The data as a standardised batch, and the model, with data-free constants if unbound."""
        if isinstance(data, Batch):
            return self, data
        sequences = as_sequences(data)
        given = sequences[0].y.shape[1], sequences[0].u.shape[1]
        model = self if self.binding else self.data_free(*given)
        scaling = model.binding.scaling
        if given != (bound := (len(scaling.y.scale), len(scaling.u.scale))):
            raise ValueError(
                f"The model is bound to {bound[0]} outputs and {bound[1]} inputs, "
                f"but the data have {given[0]} and {given[1]}."
            )
        return model, make_batch(sequences, scaling, self.input_lags)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def replace(self, **changes: Any) -> Self:
        """A copy with other attributes, unchecked."""
        model = copy.copy(self)
        vars(model).update(changes)
        return model

    def with_inducing(self, inducing: dict[str, Any]) -> Self:
        return self.replace(binding=self.binding._replace(inducing=inducing))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"GPSSM({settings})"

    # As a pytree the model is an argument of compiled functions, so that new constants or prior
    # parameters need no compilation. The start has the data's length and stays behind.
    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.priors, self.binding), tuple(self.settings.items())

    @classmethod
    def tree_unflatten(cls, settings: tuple, leaves: tuple) -> Self:
        model = object.__new__(cls)
        vars(model).update(settings, priors=leaves[0], binding=leaves[1], start=None)
        return model
