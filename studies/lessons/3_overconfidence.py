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
    "marginal": "marginal",  # or else the states stay Gaussian, but nothing is factorised
    "pgas": "pgas",  # any shape, and nothing is factorised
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
# `frigola` frees the shape of $q(x)$. `marginal` instead restores the dependence between the states
# and $f$: it keeps Gaussian states, but finds them anew for each draw of $f$. `pgas` does both.
# Look beneath the forecasts, at $f$ and at the two noises.

# %%
fits = {label: result.fits[label] for label in ["variational", "frigola", "marginal", "pgas"]}
figure, axes = plt.subplots(2, 2, figsize=(10, 6), sharex=True, sharey=True, layout="constrained")
for ax, (label, fit) in zip(axes.flat, fits.items(), strict=True):
    gp.plots.plot_transition(fit, ax, truth=run.system).set_title(label)
plt.show()

figure, axes = plt.subplots(1, 2, figsize=(11, 2.6), layout="constrained")
for ax, site in zip(axes, ["process_noise", "observation_noise"], strict=True):
    gp.plots.plot_noise(fits, site, ax, truth=run.system)
plt.show()

result.levels.loc[list(fits), ["rmse", "coverage_90", "estimate", "truth"]].round(2)

# %% [markdown]
# Freeing the shape changes little. Removing the factorisation mends most of the harm, even in
# `marginal`, whose states are still Gaussian.
#
# Under the factorisation, a path must suit *every* plausible $f$ at once, and each step pays
# $\mathrm{Var} f / 2Q$ for that (lesson 2). There are two ways to pay less, and both factorised
# fits take both: a **band for $f$ that is too narrow**, and a **process noise that is too large**.
# In forecasts the two mistakes partly cancel. In the exact posterior each path has its own $f$, so
# $f$ can stay uncertain while $Q$ is small. (`marginal` and `pgas` also sample the hyperparameters,
# which the others fix at one value. Exercise 2 separates that.)
#
# So check forecasts, states, $f$ and noises apart. This is one short series, and its coverages are
# rough: `docs/results.md` repeats the comparison over noise levels, lengths and seeds.
#
# ## Exercises
#
# 1. Set `observation_noise` to 0.02, with a `process_noise` of 0.3. Does the factorisation still
#    matter?
# 2. Fix all four hyperparameters with `priors`: the true noises, `lengthscale` 1.2 and `signal_sd`
#    2. Is the variational band for $f$ still too narrow?
# 3. Does `pgas` forecast better than `variational` by more than chance?
#
# ## Solutions
#
# **1.** Much less. When the outputs pin the states down, the states can hardly depend on $f$, so
# little is lost by making them independent. `marginal` was close to `pgas` above and is far
# quicker, so here it serves as the reference. The column `sd_ratio` is the width of the variational
# posterior over that of the reference.


# %%
def against_marginal(model, data):
    fit, reference = (gp.fit(model, data, backend) for backend in ["variational", "marginal"])
    return gp.distance_from_reference(fit, reference).sd_ratio


clear = gp.simulate("kink", 60, process_noise=0.3, observation_noise=0.02)
seen_clearly = against_marginal(gp.GPSSM(1, 8), clear.data)
before = gp.distance_from_reference(fits["variational"], fits["marginal"]).sd_ratio
print(f"sd_ratio for f: {before['transition']:.2f} before, {seen_clearly['transition']:.2f} now")

# %% [markdown]
# **2.** It is, so the point estimates of the hyperparameters were not to blame.

# %%
fixed = {"process_noise": 0.05, "observation_noise": 0.5, "lengthscale": 1.2, "signal_sd": 2.0}
all_fixed = against_marginal(gp.GPSSM(1, 8, priors=fixed), run.data[:60])
all_fixed.round(2)

# %% [markdown]
# **3.** No. `difference` pairs the two log scores value by value, which cancels the luck that they
# share, and the gap that is left lies within its margin. Forecasts alone would never have shown
# that one of these posteriors is wrong.

# %%
gap = result.difference("pgas", "variational")
print(f"NLL of pgas less that of variational: {gap.value:.2f} ± {gap.margin:.2f}")
