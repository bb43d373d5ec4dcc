# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 5. Write your own backend
#
# A backend is a function of a bound model, a list of series and a JAX key. It returns a
# `Posterior`. Forecasts, scores, reports and saving then come with it.
#
# We build one from stock NumPyro parts: `AutoNormal`, a guide in which every latent number is an
# independent Gaussian, trained by `SVI`.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from numpyro.optim import Adam

import gpssm_ppl as gp

gp.enable_compilation_cache()


def mean_field(model, data, key, *, family=AutoNormal, steps=8000, learning_rate=0.01):
    """Independent Gaussians for every site, by stochastic variational inference."""
    start = model.start  # from `bind`. SBC binds without data, and so has none
    values = start.sites | {"x": model.binding.scaling.x.restore(start.states)} if start else {}
    guide = family(model, init_loc_fn=init_to_value(values=values))
    svi = SVI(model, guide, Adam(learning_rate), Trace_ELBO())

    for_training, for_draws = jax.random.split(key)
    trained = svi.run(for_training, steps, data, integrate_f=True, progress_bar=False)
    samples = guide.sample_posterior(
        for_draws, trained.params, data, integrate_f=True, sample_shape=(500,)
    )

    elbo = -np.asarray(trained.losses)
    earlier, last = map(np.median, np.array_split(elbo, 8)[-2:])
    return gp.Posterior.from_samples(
        model,
        samples,
        converged=bool(abs(last - earlier) < 1),
        iterations=steps,
        objective_trace=elbo,
    )


gp.register_backend("mean-field", mean_field, replace=True)

# %% [markdown]
# - Keyword arguments become the backend's options, and their types are checked.
# - `integrate_f=True` leaves the sites `x`, `v` and the hyperparameters, which is all that
#   `from_samples` needs.
# - `replace=True` lets you edit the cell and run it again.
#
# ## Compare it

# %%
run = gp.simulate("kink", 180)
names = ["mean-field", "variational", "marginal", "pgas"]
model = gp.GPSSM(1, 8)
result = gp.compare(model, run[:60], run[60:], names, 10, baselines=False)
result

# %% [markdown]
# Check that it has stopped climbing before you believe anything else.

# %%
fit = result.fits["mean-field"]
ax = plt.subplots(figsize=(6, 3), layout="constrained")[1]
ax.plot(np.median(fit.objective_trace.reshape(80, -1), 1), color=gp.plots.colour(fit.backend))
ax.set(xlabel="hundreds of steps", ylabel="median ELBO (nats)")
plt.show()

# %% [markdown]
# ## What does it get wrong?
#
# This guide drops every dependence, even that between one state and the next. Lesson 3 says what
# to expect: a process noise that is too large. Unlike `variational`, it gives the noises an
# interval. Does that interval hold the truth?

# %%
figure, axes = plt.subplots(1, 2, figsize=(11, 3.2), layout="constrained")
gp.plots.plot_noise(result.fits, "process_noise", axes[0], truth=run.system)
gp.plots.plot_levels(result, axes[1])
plt.show()
result.distances.round(2)

# %% [markdown]
# `result.save_report("out")` writes the full report, with your backend in every table.
#
# ## Exercises
#
# 1. Swap in `AutoMultivariateNormal`, which keeps every linear dependence. Does the process noise
#    move towards that of `pgas`?
# 2. Does the wrong process noise of `mean-field` show in its forecasts?
#
# ## Solutions
#
# **1.** It moves part of the way. A Gaussian can tie each state to the one before only by a fixed
# slope, whereas the true tie bends with $f$. The smaller the process noise, the more that mismatch
# costs, so the guide still prefers a large one.

# %%
full = gp.fit(model, run.data[:60], "mean-field", family=AutoMultivariateNormal)
gp.plots.plot_noise(result.fits | {"full covariance": full}, truth=run.system)
plt.show()

# %% [markdown]
# **2.** It does not show in their coverage, which was near 90% above. But the first few steps,
# which could be forecast sharply, get intervals that are wider than they need be. Further ahead the
# kink is chaotic, and no method knows much.

# %%
gp.plots.plot_by_horizon(result, "width_90")
plt.show()
