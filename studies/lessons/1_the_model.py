# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 1. What a GP-SSM is
#
# A state-space model explains a series $y_t$ by a hidden state $x_t$ that moves by a function $f$:
#
# $$x_{t+1} = f(x_t) + \text{process noise}, \qquad y_t = x_t + \text{observation noise}.$$
#
# In a GP-SSM, $f$ is unknown and has a Gaussian-process prior. Learning $f$ would be regression
# if we knew the states, and finding the states would be smoothing if we knew $f$. We know neither.

# %%
import shutil
from importlib.util import find_spec

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.inspect import get_model_relations

import gpssm_ppl as gp

numpyro.enable_x64()  # needed only when you hand the model to NumPyro yourself
gp.enable_compilation_cache()

# %% [markdown]
# ## It is a NumPyro model
#
# Calling a `GPSSM` runs a NumPyro program, so handlers work on it. These are its sites. `v` holds
# the whitened values of $f$ at a few *inducing inputs*, and `f_residual` the little that they
# leave undetermined. The whole path `x` is one site.

# %%
model = gp.GPSSM(state_dim=1, num_inducing=8)
trace = handlers.trace(handlers.seed(model, 0)).get_trace(length=60)
for name, site in trace.items():
    print(f"{name:<18} {site['type']:<14} {site['value'].shape}")

# %% [markdown]
# Here is its graph, with $f$ integrated out. Without Graphviz you get each site's parents instead.

# %%
call = {"length": 60, "integrate_f": True}
parents = get_model_relations(model, model_kwargs=call)["sample_sample"]
can_draw = shutil.which("dot") and find_spec("graphviz")
numpyro.render_model(model, model_kwargs=call) if can_draw else parents

# %% [markdown]
# ## Draws from the prior
#
# A number in `priors` fixes a site. With all four hyperparameters fixed, draws differ only in $f$
# and the noise. The top row plots each next state's mean against the state, so it shows $f$ where
# the path went. Where $f$ crosses the diagonal gently the path settles. Where it crosses steeply
# the path oscillates, or turns chaotic.


# %%
def show_prior(mean="zero", lengthscale=0.8):
    """Plot four draws from the prior, and return their (draw, time, state) paths."""
    fixed = {"signal_sd": 1.5, "process_noise": 0.1, "observation_noise": 0.2}
    prior = gp.GPSSM(1, 20, mean=mean, priors=fixed | {"lengthscale": lengthscale})
    draws = Predictive(prior, num_samples=4)(jax.random.key(0), length=60)

    axes = plt.subplots(2, 4, figsize=(11, 5), sharey=True, layout="constrained")[1]
    for (top, bottom), x, f, y in zip(axes.T, draws["x"], draws["f"], draws["y"], strict=True):
        top.axline((0, 0), slope=1, color="lightgrey")
        top.plot(x[:-1], f, ".")
        top.set(xlabel="state x", xlim=(min(x.min(), -4), max(x.max(), 4)))
        bottom.plot(x, linewidth=1, label="state x")
        bottom.plot(y, "k.", markersize=3, label="output y")
        bottom.set(xlabel="time")
    axes[0, 0].set(ylabel="f(x)")
    axes[1, 0].legend()
    plt.show()
    return draws["x"]


paths = show_prior()

# %% [markdown]
# ## Two kinds of noise
#
# Process noise changes where the system goes next. Observation noise changes only what we see.
# Below, one function (the "kink") is run with each, and each output is plotted against the one
# before.

# %%
runs = {
    "process noise": gp.simulate("kink", 400, process_noise=0.3, observation_noise=0.01),
    "observation noise": gp.simulate("kink", 400, process_noise=0.01, observation_noise=0.3),
}
grid, kink = np.linspace(-6.5, 1.6, 100), gp.systems.kink().transition

figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharex=True, sharey=True, layout="constrained")
misses = {}
for ax, (kind, run) in zip(axes, runs.items(), strict=True):
    y = run.data.y
    misses[kind] = np.std(y[1:] - kink(y[:-1]))
    ax.plot(y[:-1], y[1:], ".", markersize=4)
    ax.plot(grid, kink(grid), "k--", label="true f")
    ax.set(title=f"{kind} 0.3: scatter {misses[kind]:.2f}", xlabel="output", ylabel="next output")
    ax.legend()
plt.show()

# %% [markdown]
# On the left the points scatter evenly above and below $f$, and regressing each output on the last
# would find it. On the right they scatter sideways too, so the vertical scatter is large where $f$
# is steep. Regression flattens that slope and calls the error noise.
#
# ## A first fit
#
# The GP-SSM infers the states instead of trusting the outputs. We fit it by two methods, or
# *backends*. The default, `marginal`, integrates the states out with a filter, and `variational`
# optimises a Gaussian approximation to them. The `gp-narx` baseline is the regression.


# %%
def show_fits(run):
    """Plot what each method makes of f, and return the fits."""
    fits = {backend: gp.fit(model, run.data, backend) for backend in ["marginal", "variational"]}
    fits["gp-narx"] = gp.fit(model, run.data, "gp-narx", order=1)
    axes = plt.subplots(1, 3, figsize=(13, 3.4), sharey=True, layout="constrained")[1]
    for ax, (backend, fit) in zip(axes, fits.items(), strict=True):
        gp.plots.plot_transition(fit, ax, truth=run.system).set_title(backend)
    plt.show()
    return fits


fits = show_fits(gp.simulate("kink", 60))
fits["marginal"]

# %% [markdown]
# The true process noise is 0.05 and the true observation noise 0.28. How well a method tells them
# apart is the subject of lesson 3.
#
# ## Exercises
#
# 1. Draw from the prior with `lengthscale` 0.3 and then 3. Which gives more chaotic paths?
# 2. Draw with `mean="identity"`. What does a path do once it is far from the inducing inputs, which
#    lie between -3 and 3?
# 3. Simulate with `process_noise=0.3, observation_noise=0.01` and fit the methods again. Why do
#    they now agree?
#
# ## Solutions
#
# **1.** The short lengthscale does. The slope of $f$ is typically `signal_sd / lengthscale`, and a
# fixed point repels the path if the slope there is steeper than one. That ratio is 5 in the first
# figure, and a half in the second, where the paths settle.

# %%
rough, smooth = show_prior(lengthscale=0.3), show_prior(lengthscale=3.0)

# %% [markdown]
# **2.** Many paths are trapped near a fixed point, but one that gets away becomes a random walk.
# Far from the inducing inputs, `v` says nothing about $f$, so $f$ is its mean plus the residual.
# The mean leaves the state where it is, and the residual is drawn anew at each step, with a
# standard deviation of `signal_sd`.

# %%
walks = show_prior(mean="identity")

# %% [markdown]
# **3.** With so little observation noise the outputs are the states. There is nothing left to
# infer about them, and learning $f$ is the regression that `gp-narx` does.

# %%
seen_clearly = show_fits(gp.simulate("kink", 60, process_noise=0.3, observation_noise=0.01))
