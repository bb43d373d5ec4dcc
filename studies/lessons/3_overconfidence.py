# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 3. Why the bound is overconfident
#
# Cundy (2017) found that his variational GP-SSM forecast with far too much confidence. Three
# approximations could be to blame:
#
# 1. the **forecast rule**, which takes the forecast from the bound;
# 2. the **Gaussian shape** of $q(x)$;
# 3. the **factorisation** $q(x)\,q(f)$, which makes the states independent of $f$.
#
# We remove them one at a time, on a system whose truth we know.

# %%
import matplotlib.pyplot as plt

import gpssm_ppl as gp

gp.enable_compilation_cache()

run = gp.simulate("kink", 180, observation_noise=0.5)
steps = {
    "bound": ("variational", {"method": "bound"}),
    "moments": ("variational", {"method": "moments"}),
    "variational": "variational",  # forecasts by sampling
    "frigola": ("frigola", {"tolerance": 0.01}),  # and q(x) has any shape
    "pgas": "pgas",  # and nothing is factorised
}
result = gp.compare(gp.GPSSM(1, 8), run[:60], run[60:], steps, 10, baselines=False, stride=3)
result

# %% [markdown]
# ## The forecast rule
#
# The first three rows are the same fit. They differ only in how they carry a state forward.
#
# - `"bound"` extends $q(x)$ into the future and maximises the bound. The variance then grows only
#   by $f$'s average slope and the process noise. It leaves out the uncertainty about $f$, and the
#   spread that $f$'s bends add.
# - `"moments"` puts both back, but keeps each step Gaussian.
# - `"sample"`, the default, draws one $f$ for each trajectory and follows it.

# %%
figure, axes = plt.subplots(3, figsize=(9, 7), sharex=True, sharey=True, layout="constrained")
for ax, label in zip(axes, ["bound", "moments", "variational"], strict=True):
    gp.plots.plot_rolling_forecasts(result, label, ax)
plt.show()

gp.plots.plot_by_horizon(result, "coverage_90")
plt.show()

# %% [markdown]
# The rule explains the overconfident forecasts: with any other, 90% intervals hold about 90% of
# the outcomes. That does not make the posterior right.
#
# ## The Gaussian shape, and then the factorisation
#
# `frigola` frees the shape of $q(x)$. `pgas` also restores the dependence between the states and
# $f$. Look beneath the forecasts, at $f$ and at the two noises.

# %%
fits = {label: result.fits[label] for label in ["variational", "frigola", "pgas"]}
figure, axes = plt.subplots(1, 3, figsize=(13, 3.4), sharey=True, layout="constrained")
for ax, (label, fit) in zip(axes, fits.items(), strict=True):
    gp.plots.plot_transition(fit, ax, truth=run.system).set_title(label)
plt.show()

figure, axes = plt.subplots(1, 2, figsize=(11, 2.6), layout="constrained")
for ax, site in zip(axes, ["process_noise", "observation_noise"], strict=True):
    gp.plots.plot_noise(fits, site, ax, truth=run.system)
plt.show()

result.levels.loc[list(fits), ["rmse", "coverage_90", "estimate", "truth"]].round(2)

# %% [markdown]
# Freeing the shape helps the states a little. Only removing the factorisation mends the rest.
#
# Under the factorisation, a path must suit *every* plausible $f$ at once, and each step pays
# $\mathrm{Var} f / 2Q$ for that (lesson 2). There are two ways to pay less, and both factorised
# fits take both: a **band for $f$ that is too narrow**, and a **process noise that is too large**.
# In forecasts the two mistakes partly cancel. In the exact posterior each path has its own $f$, so
# $f$ can stay uncertain while $Q$ is small. (`pgas` also samples the hyperparameters, which the
# others fix at one value. Exercise 2 separates that.)
#
# So check forecasts, states, $f$ and noises apart. This is one short series, and its coverages are
# rough: `docs/choosing-a-backend.md` repeats the comparison over noise levels, lengths and seeds.
#
# ## Exercises
#
# 1. Set `observation_noise` to 0.1, and then to 0.9. When does the factorisation matter?
# 2. Fix all four hyperparameters with `priors`: the true noises, `lengthscale` 1.2 and `signal_sd`
#    2. Is the variational band for $f$ still too narrow?
# 3. Is `pgas` better by more than chance? Ask `result.difference("pgas", "variational")`.
