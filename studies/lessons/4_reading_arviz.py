# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 4. Reading calibration and convergence with ArviZ
#
# Four checks answer four different questions. We run each on something that fails it, and on
# something wrong that passes it.

# %%
import arviz_plots as azp
import arviz_stats as azs
import matplotlib.pyplot as plt
from arviz_base import from_dict

import gpssm_ppl as gp

gp.enable_compilation_cache()

model, run = gp.GPSSM(1, 8), gp.simulate("kink", 260)
train = run[:60]
methods = {
    "marginal": "marginal",
    "variational": "variational",
    "bound": ("variational", {"method": "bound"}),
    "constant": "constant",
}
result = gp.compare(model, train, run[60:], methods, 6, baselines=False, stride=1)

# %% [markdown]
# ## Coverage: do 90% intervals hold 90% of the outcomes?
#
# `bound` is the overconfident forecast rule of lesson 3. `constant` ignores time, and always
# forecasts the training mean and standard deviation.

# %%
gp.plots.plot_calibration(result)
plt.show()
result.table[["coverage_90", "coverage_90_se", "width_90", "nll"]].round(2)

# %% [markdown]
# **What it misses:** sharpness. `constant` covers well and knows nothing, as its width and its log
# score show. Rank methods by a proper score, and use coverage to explain the ranking.
#
# ## PIT: is the whole predictive distribution right?
#
# The probability integral transform is the forecast's probability of a value below the outcome.
# It is uniform for a calibrated forecast. ArviZ plots its distribution function less the uniform
# one, for the one-step forecasts, with a band for chance. High on the left means too many outcomes
# in the lower tail, and low on the right means too many in the upper one.

# %%
trees = result.to_arviz()
for label in methods:
    azp.plot_ppc_pit(trees[label], figure_kwargs={"figsize": (6, 2.5), "layout": "constrained"})
    plt.title(label)
    plt.show()

# %% [markdown]
# The variational forecasts have too thin a lower tail: a fit to 60 rows is too sure of how low the
# kink goes. `marginal` leans the same way, but less in the far tail.
#
# **What it misses:** later steps. One step ahead `bound` looks like `variational`, and its harm
# comes further on. And `constant`, which knows nothing, has the best-looking curve.
#
# ## R-hat: do the chains agree?
#
# R-hat compares the spread between chains with the spread within them, and should be under 1.05.
# The effective sample size (ESS) says how many independent draws they are worth. Here is a run
# that is far too short, and so warns, and a default one. In a rank plot, chains that have mixed
# stay in the band. The band assumes independent draws, so we thin long chains first.

# %%
hasty = gp.fit(model, train.data, "pgas", warmup=1, max_draws=20)
patient = gp.fit(model, train.data, "pgas")
noises = ["process_noise", "observation_noise"]
for label, fit in {"hasty": hasty, "patient": patient}.items():
    tree = fit.to_arviz()
    print(label, azs.summary(tree, var_names=noises, kind="diagnostics"), sep="\n")
    step = max(tree.posterior.sizes["draw"] // 40, 1)
    thinned = tree.sel(draw=slice(None, None, step))
    azp.plot_rank(thinned, var_names=noises, figure_kwargs={"figsize": (9, 3), "layout": "tight"})
    plt.suptitle(label)
    plt.show()

# %% [markdown]
# **What it misses:** chains that agree on the wrong thing. Deal the variational draws of the states
# into four "chains". They are independent, so R-hat passes. But the posterior is too narrow,
# above all for $f$: `sd_ratio` is its spread over that of the exact one.

# %%
variational = result.fits["variational"]
dealt = from_dict({"posterior": {"x": variational.states().reshape(4, -1, len(train))}})
dealt_r_hat = float(azs.rhat(dealt)["x"].max())
print(f"Largest R-hat of the variational states: {dealt_r_hat:.3f}")
distance = gp.distance_from_reference(variational, patient)
distance.round(2)

# %% [markdown]
# ## Ranks: is the posterior right?
#
# Simulation-based calibration draws a truth from the prior, simulates data from it, fits them, and
# ranks the truth among the posterior draws. An exact method has uniform ranks, so its curves stay
# in the grey bands. It needs no reference method.

# %%
ranks = gp.sbc(model, "variational", replicates=30, length=60, workers=1)
ranks.plot()
plt.show()
ranks

# %% [markdown]
# The hyperparameters fail, as any point estimate must: the truth is always above or below it.
# The curves for $f$ are high on the left and low on the right, which means too narrow.
#
# **What it misses:** your data. It tests the method on data from the model's own prior, and says
# nothing of whether the model suits a real series. Only held-out forecasts do that. With 30
# replicates it also misses all but gross errors, so use 200 or more.
#
# ## Exercises
#
# 1. From which step do the intervals of `bound` fail?
# 2. Fit `marginal` with `priors={"observation_noise": 0.02}`, which is false. Does coverage notice?
# 3. Run `gp.sbc` on `marginal`. Does it share the faults of `variational`?
#
# ## Solutions
#
# **1.** They start to fail at the second step, and get worse over the next few. The rule leaves
# out some variance at every step, and what it leaves out accumulates.

# %%
gp.plots.plot_by_horizon(result)
plt.show()

# %% [markdown]
# **2.** It does not. The fit calls the observation noise process noise, and its forecasts cover
# the outcomes as well as before, though with wider intervals and a worse log score. Its states
# are far too certain, but only a simulation, whose truth we know, can show that.

# %%
false_model = gp.GPSSM(1, 8, priors={"observation_noise": 0.02})
misled = gp.compare(false_model, train, run[60:], ["marginal"], 6, baselines=False, stride=1)
misled.levels.round(2)

# %% [markdown]
# **3.** It has much less of them. Its curves for $f$ are far flatter, and those of its
# hyperparameters are no longer straight lines. Some quantities may still fail, where the truth lies
# outside all the draws too often: `marginal` is a better approximation, but it is not exact.

# %%
marginal_ranks = gp.sbc(model, "marginal", replicates=30, length=60, workers=1)
marginal_ranks.plot()
plt.show()
marginal_ranks
