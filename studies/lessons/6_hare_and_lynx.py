# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 6. Hares, lynx and your own equations
#
# So far the GP has had to learn all of the dynamics. Often you already have equations, and what you
# want to know is their rates. In this lesson the equations become the model's mean, their rates
# become sites with priors, and the GP is left with whatever the equations miss.
#
# The data are the numbers of hare and lynx pelts, in thousands, that the Hudson's Bay Company
# traded from 1900 to 1920. We treat them as a noisy measure of the two populations. Their errors
# are likely to be proportional to their size, so we model their logarithms.

# %%
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import gpssm_ppl as gp

gp.enable_compilation_cache()

pelts = gp.hare_lynx()
data = gp.Series(np.log(pelts.y), index=pelts.index, output_names=("log hare", "log lynx"))

ax = plt.subplots(figsize=(7, 3), layout="constrained")[1]
ax.plot(pelts.index, pelts.y, ".-", label=pelts.output_names)
ax.set(xlabel="year", ylabel="thousands of pelts", xticks=pelts.index[::5])
ax.legend()
plt.show()

# %% [markdown]
# ## The equations as a mean
#
# In Lotka and Volterra's equations, hares $H$ multiply and are eaten by lynx $L$, which multiply
# when there are hares to eat and otherwise die out:
#
# $$\frac{d \log H}{dt} = \text{birth} - \text{predation} \cdot L, \qquad
#   \frac{d \log L}{dt} = \text{conversion} \cdot H - \text{death}.$$
#
# A mean is a JAX function that takes this year's state to the next year's, so it has to integrate
# the equations. Euler's method would add a little to every cycle until the populations exploded.
# The leapfrog method keeps the cycles closed, and we take two of its steps in a year.
#
# Each call of `numpyro.sample` adds a site, which every backend then learns. The priors say that
# a population changes by a factor of about two in a year, and that the two terms of each equation
# balance at a few tens of thousands of pelts.

# %%
PRIOR_MEDIANS = {"birth": 0.7, "predation": 0.03, "death": 0.7, "conversion": 0.03}
RATES = list(PRIOR_MEDIANS)


def one_year(x, birth, predation, death, conversion):
    """The logarithms of the two populations, a year after they were `x`."""
    hare, lynx = x
    for _ in range(2):
        hare = hare + (birth - predation * jnp.exp(lynx)) / 4
        lynx = lynx + (conversion * jnp.exp(hare) - death) / 2
        hare = hare + (birth - predation * jnp.exp(lynx)) / 4
    return jnp.stack([hare, lynx])


def lotka_volterra(x, u):
    priors = {name: dist.LogNormal(np.log(median), 0.7) for name, median in PRIOR_MEDIANS.items()}
    return one_year(x, *(numpyro.sample(name, prior) for name, prior in priors.items()))


# %% [markdown]
# ## A GP for what the equations miss
#
# Twenty steps cannot teach a kernel or tell two noises apart without help, so we say what we
# believe. A `signal_sd` of 0.1 lets the GP correct each year's change by about a tenth, and the
# long lengthscale makes that correction smooth. Each noise is probably about a tenth too.
#
# We bind the model once, so that all three backends answer exactly the same question.


# %%
def with_gp_of_size(signal_sd):
    noise = dist.LogNormal(np.log(0.1), 0.4)
    priors = {"signal_sd": signal_sd, "lengthscale": 1.5}
    priors |= {"process_noise": noise, "observation_noise": noise}
    return gp.bind(gp.GPSSM(2, 8, mean=lotka_volterra, priors=priors), data)


model = with_gp_of_size(0.1)
fits = {backend: gp.fit(model, data, backend) for backend in ["variational", "marginal", "pgas"]}
fits["pgas"]

# %% [markdown]
# ## Variational against exact
#
# The chains of `pgas` have mixed, so its row in each panel is the exact posterior.

# %%
figure, axes = plt.subplots(2, 2, figsize=(9, 4.2), layout="constrained")
for ax, rate in zip(axes.flat, RATES, strict=True):
    gp.plots.plot_site(fits, rate, ax)
plt.show()


def rate_draws(fit):
    """A row for each draw, and a column for each rate."""
    posterior = fit.to_arviz().posterior
    return pd.DataFrame({rate: posterior[rate].to_numpy().ravel() for rate in RATES})


draws = {backend: rate_draws(fit) for backend, fit in fits.items()}
uncertainty = pd.DataFrame({backend: np.log(d).std(ddof=0) for backend, d in draws.items()})
uncertainty.round(2)

# %% [markdown]
# The table gives the standard deviation of each rate's logarithm, which was 0.7 under the prior.
#
# - The data have taught us a good deal about every rate, but each is still uncertain by about
#   a tenth or more.
# - `variational` finds rates well inside the exact intervals. But it treats every hyperparameter
#   as a single number, so it says **nothing about how uncertain they are**.
# - `marginal` samples the rates with the states integrated out. Its intervals are close to the
#   exact ones, because over the width of the noise these equations are nearly linear.
#
# The exact posterior also shows which combinations of the rates are known. Birth and predation rise
# together, since the data say more about the number of lynx at which the two balance than about
# either. The same holds for death and conversion.

# %%
figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for ax, (first, second) in zip(axes, [RATES[:2], RATES[2:]], strict=True):
    for backend, size in {"pgas": 6, "variational": 90}.items():
        colour = gp.plots.colour(backend)
        ax.scatter(first, second, size, colour, data=draws[backend], label=backend)
    ax.set(xlabel=first, ylabel=second)
axes[0].legend()
plt.show()

# %% [markdown]
# ## What did the GP find?
#
# `fit.transition` gives draws of all of $f$. Its mean, less the mean of the equations over the
# draws of the rates, is the GP's correction. We look at it in the states that the years visited.

# %%
exact = fits["pgas"]
states = exact.states().mean(0)
equations = np.mean([one_year(states.T, *rates).T for rates in draws["pgas"].to_numpy()], 0)
correction = exact.transition(states).mean(0) - equations

figure, axes = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
for column, ax in enumerate(axes):
    ax.plot(data.index[:-1], np.diff(data.y[:, column]), "k.", label="observed")
    ax.plot(data.index, (equations - states)[:, column], label="by the equations")
    ax.plot(data.index, correction[:, column], label="added by the GP")
    ax.set(title=data.output_names[column], xlabel="year", xticks=data.index[::5])
axes[0].set_ylabel("change over the next year")
axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# The equations explain most of each year's change, and the GP adds little. That is a finding:
# in these two decades there is no large, smooth fault in them. The GP still matters, because the
# rates' intervals now allow for the faults that the data cannot rule out.
#
# ## Exercises
#
# 1. Small cycles of these equations last $2\pi / \sqrt{\text{birth} \cdot \text{death}}$ years.
#    Give a 90% interval for that period. Could you get one from `variational`?
# 2. Set `signal_sd` to 0.01, which trusts the equations, and then to 1, which does not. What
#    happens to the uncertainty about the rates?
# 3. Forecast the 1920s, in pelts. Do the intervals stay above zero?
#
# ## Solutions
#
# **1.** Any function of the rates has a posterior, which you get by applying it to each draw. The
# period is about ten years, as the peaks in the data suggest. `variational` has one draw, so both
# ends of its interval are the same number.

# %%
periods = {backend: 2 * np.pi / np.sqrt(d.birth * d.death) for backend, d in draws.items()}
periods = pd.DataFrame({backend: p.quantile([0.05, 0.5, 0.95]) for backend, p in periods.items()})
periods.round(1)

# %% [markdown]
# **2.** A large GP can imitate most changes in the rates, so the data no longer pin them down, and
# their uncertainty goes back towards the prior's 0.7. **The rates mean something only as far as you
# trust the equations.** Since `marginal` agreed with `pgas`, we use it here to save time.

# %%
by_size = {size: rate_draws(gp.fit(with_gp_of_size(size), data)) for size in [0.01, 1.0]}
by_size = pd.DataFrame({size: np.log(d).std() for size, d in by_size.items()})
by_size.round(2)

# %% [markdown]
# **3.** The exponential of a quantile is the same quantile of the exponential, so the intervals
# carry over to pelts, and are positive. The cycle goes on, and the intervals widen as its timing
# and size become uncertain.

# %%
forecast = exact.forecast(10)
lower, upper = np.exp(forecast.interval(0.9))

ax = plt.subplots(figsize=(7, 3), layout="constrained")[1]
for column, name in enumerate(pelts.output_names):
    ax.plot(pelts.index, pelts.y[:, column], ".-", label=name)
    ax.fill_between(forecast.index, lower[:, column], upper[:, column], alpha=0.3)
ax.set(xlabel="year", ylabel="thousands of pelts", ylim=(0, None))
ax.legend()
plt.show()
