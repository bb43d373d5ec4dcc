# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 2. One posterior, four answers
#
# With one state and a few steps, the posterior over the states can be summed on a grid. We set
# that exact answer beside the four answers that the backends give to the same question.
#
# | Backend | Its answer |
# |---|---|
# | `variational` | The Gaussian $q(x)$ that maximises the bound |
# | `marginal` and `gpil` | A Gaussian that matches moments, step by step |
# | `frigola` | Draws from $q^*(x)$, the best $q(x)$ of any shape that is independent of $f$ |
# | `pgas` | Draws from the posterior itself |

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

import gpssm_ppl as gp

gp.enable_compilation_cache()

# %% [markdown]
# ## One model for all
#
# Each backend would learn a slightly different $f$. To ask them all the same question, we learn
# the kink once and drop the uncertainty about its inducing values. Then we swap only the smoother
# that `fit.states` uses on new data. We take the model's `data_free` form, in which the first
# state's prior is a standard normal, and so stays near where the data were.

# %%
run = gp.simulate("kink", 60, process_noise=0.3, observation_noise=0.2)
noises = {"process_noise": 0.3, "observation_noise": 0.2}
model = gp.GPSSM(1, 8, priors=noises)
learned = gp.fit(model.data_free(), run.data, "variational")
known = replace(learned, posterior=replace(learned.posterior, v_factors={}))

SMOOTHERS = {"variational": "variational", "marginal": "gaussian"}
SMOOTHERS |= {"frigola": "frigola", "pgas": "particle"}


def answer(fit, backend, y):
    """(draw, time) states for the outputs `y`, by that backend's smoother."""
    swapped = replace(fit, posterior=replace(fit.posterior, smoother=SMOOTHERS[backend]))
    return swapped.states(gp.Series(y), draws=2000)[..., 0]


# %% [markdown]
# ## The exact answer
#
# On a grid the model is a hidden Markov model, which the forward-backward algorithm solves. We
# do that for each of many draws of $f$ and add the results, so that draws which explain the
# outputs better count for more.

# %%
grid = np.linspace(-8, 7, 301)


def transitions(fit):
    """For each draw of f, the (from, to) density of a step."""
    return (norm.pdf(grid, f, noises["process_noise"]) for f in fit.transition(grid, draws=500))


def on_the_grid(fit, y, steps):
    """The (time, grid) posterior density of each state."""
    units, (mean, cov) = fit.model.binding.scaling.x, fit.model.binding.initial
    first_state = norm.pdf(grid, units.restore(mean), units.scale * cov[0] ** 0.5)
    seen = norm.pdf(np.array(y)[:, None], grid, noises["observation_noise"])
    seen = np.nan_to_num(seen, nan=1.0)  # a missing output says nothing
    total = np.zeros_like(seen)
    for step in steps(fit):
        forward, backward = [first_state * seen[0]], [np.ones_like(grid)]
        for t in range(1, len(y)):
            forward.append(forward[-1] @ step * seen[t])
            backward.insert(0, step @ (backward[0] * seen[-t]))
        total += np.multiply(forward, backward)
    return total / np.trapezoid(total, grid)[:, None]


def show(fit, y, backends=SMOOTHERS, steps=transitions):
    """Plot each answer for the first state. Returns its largest gap from the grid's CDF."""
    density, gaps = on_the_grid(fit, y, steps)[0], {}
    cdf = (np.cumsum(density) - density / 2) / density.sum()
    size = (2.8 * len(backends), 2.8)
    axes = plt.subplots(1, len(backends), figsize=size, sharey=True, layout="constrained")[1]
    for ax, backend in zip(axes, backends, strict=True):
        draws = answer(fit, backend, y)[:, 0]
        gaps[backend] = np.abs((draws[:, None] < grid).mean(0) - cdf).max()
        ax.hist(draws, grid[::2], density=True, color=gp.plots.colour(backend))
        ax.plot(grid, density, color="black", linewidth=1, label="grid")
        ax.set(title=f"{backend}: gap {gaps[backend]:.2f}", xlabel="first state")
        ax.set_xlim(grid[density > density.max() / 50][[0, -1]] + [-0.5, 0.5])
    axes[0].set_ylabel("density")
    axes[0].legend(loc="upper left")
    plt.show()
    return gaps


# %% [markdown]
# ## An easy case
#
# When every output is seen, each state is confined to a stretch over which $f$ is nearly straight.
# The posterior is then nearly Gaussian, and all four agree.

# %%
one_mode = show(known, [-1.8, -0.7, 0.8, -2.5])

# %% [markdown]
# ## Two modes
#
# Now hide the first output. The second is near -0.7, and the kink takes that value twice: once on
# its gentle side and once on its steep side.

# %%
hidden_start = [np.nan, -0.7, 0.8, -2.5]
ax = gp.plots.plot_transition(learned, truth=run.system)
ax.axhline(hidden_start[1], color="black", linestyle=":")
plt.show()

two_modes = show(known, hidden_start)

# %% [markdown]
# - `variational` minimises KL$(q \,\|\, p)$, which punishes mass where the posterior has none. It
#   picks one mode and ignores the other: it is **too narrow**.
# - `marginal` matches a mean and a variance, so it spans both modes and the valley between them.
#   Its width is fair and its **shape is wrong**.
# - `frigola` and `pgas` sample, so they can take any shape.
#
# ## When $f$ is uncertain
#
# So far $q^*(x)$ has been close to exact, because $f$ was nearly known. Where $f$ has variance
# $V(x)$, the true model takes wider steps, of variance $Q + V(x)$. But $q^*(x)$ keeps $Q$, and
# multiplies each step by $\exp(-V(x) / 2Q)$: it **avoids places where $f$ is uncertain**.
#
# So we fit the model in the usual way, which gives the first state a wide prior, and leave $f$ its
# uncertainty. A low second output may now have come from a state above 2, where there were no data
# and $f$ could be anything.

# %%
unsure, low_second = gp.fit(model, run.data, "variational"), [np.nan, -2.2, -1.2, 0.2]
uncertain = show(unsure, low_second, ["frigola", "pgas"])

# %% [markdown]
# `frigola` leaves that mode out. This is the price of treating the states as independent of $f$,
# and no shape of $q(x)$ removes it. Lesson 3 shows what it does to a whole fit.
#
# ## Exercises
#
# 1. Hide the first output, and put the second at the top of the kink, near 0.9. What becomes of the
#    two modes, and of the Gaussian answers?
# 2. Hide the first two outputs, and follow them with -0.7. How many modes has the first state now?
# 3. Solve $q^*(x)$ on the grid, with one step made from the mean of the draws of $f$, times
#    $\exp(-V / 2Q)$. Check it against `frigola`'s histogram in the last example.
#
# ## Solutions
#
# **1.** The two states that lead to the same value approach each other as that value rises, and at
# the top of the kink they meet. With only one mode to pick, `variational` is now nearly right. But
# `marginal` is far too wide. It treats one state and the next as jointly Gaussian, so it cannot
# see that only a narrow range of states leads to so high a value.

# %%
merged = show(known, [np.nan, 0.9, -2.5, -1.5])

# %% [markdown]
# **2.** It has three large modes, and some small ones. Two second states lead to -0.7, and each of
# those has two first states that lead to it, of which one lies far out in the prior's tail. The
# number of modes can double with each hidden step, which is why a long gap is hard for a Gaussian.

# %%
three_modes = show(known, [np.nan, np.nan, -0.7, 0.8])

# %% [markdown]
# **3.** Now the grid agrees with `frigola` and not with `pgas`. So the missing mode was no failure
# of `frigola`'s sampler. It draws correctly from a distribution that is not the posterior.


# %%
def factorised(fit):
    f, noise = fit.transition(grid), noises["process_noise"]
    return [norm.pdf(grid, f.mean(0), noise) * np.exp(-f.var(0) / (2 * noise**2))]


against_q_star = show(unsure, low_second, ["frigola", "pgas"], factorised)
