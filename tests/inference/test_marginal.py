import jax
import numpy as np

import gpssm_ppl as gp
from gpssm_ppl.inference.marginal import _occam_slopes
from gpssm_ppl.numerics.runtime import in_float64


@in_float64
def test_the_occam_slopes_are_those_of_a_regression_at_the_inducing_inputs():
    model = gp.GPSSM(1, 6).data_free()
    free = {name: np.zeros(site.shape) for name, site in model.sites().items()}
    z = model.binding.inducing["v"][0]

    def precision(log_lengthscale, log_amplitude):
        gram = np.exp(2 * log_amplitude - (z - z.T) ** 2 / (2 * np.exp(2 * log_lengthscale)))
        factor = np.linalg.cholesky(gram)
        return np.eye(6) + factor.T @ factor / 0.3**2

    found = jax.device_get(_occam_slopes(free, model, {"v": np.linalg.inv(precision(0, 0))[None]}))
    for name, step in (("lengthscale", np.array([1e-5, 0])), ("signal_sd", np.array([0, 1e-5]))):
        up, down = (np.linalg.slogdet(precision(*side * step))[1] / 2 for side in (1, -1))
        np.testing.assert_allclose(found[name].item(), (up - down) / 2e-5, rtol=1e-4)
    assert not found["process_noise"].any()
