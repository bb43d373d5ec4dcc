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
# that exact answer beside what four backends make of the same question.
#
# | Backend | Its answer |
# |---|---|
# | `variational` | The Gaussian $q(x)$ that maximises the bound |
# | `gpil` | A Gaussian that matches moments, step by step |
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
# the kink once, drop the uncertainty about its inducing values, and narrow the first state's prior
# to where the data were. Then we swap only the smoother that `fit.states` uses on new data.

# %%
run = gp.simulate("kink", 60, process_noise=0.3, observation_noise=0.2)
noises = {"process_noise": 0.3, "observation_noise": 0.2}
learned = gp.fit(gp.GPSSM(1, 8, priors=noises), run.data, "variational")

binding = learned.model.binding
narrow = binding._replace(initial=binding.initial._replace(cov=binding.initial.cov / 6))
model = learned.model.replace(binding=narrow)
known = replace(learned, posterior=replace(learned.posterior, model=model, v_factors={}))

SMOOTHERS = {"variational": "variational", "gpil": "gaussian"}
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


def exact(fit, y):
    """The (time, grid) posterior density of each state."""
    units, (mean, cov) = binding.scaling.x, fit.model.binding.initial
    first_state = norm.pdf(grid, units.restore(mean), units.scale * cov[0] ** 0.5)
    seen = norm.pdf(np.array(y)[:, None], grid, noises["observation_noise"])
    seen = np.nan_to_num(seen, nan=1.0)  # a missing output says nothing
    total = np.zeros_like(seen)
    for f in fit.transition(grid, draws=500):
        step = norm.pdf(grid, f, noises["process_noise"])  # (from, to)
        forward, backward = [first_state * seen[0]], [np.ones_like(grid)]
        for t in range(1, len(y)):
            forward.append(forward[-1] @ step * seen[t])
            backward.insert(0, step @ (backward[0] * seen[-t]))
        total += np.multiply(forward, backward)
    return total / np.trapezoid(total, grid)[:, None]


def show(fit, y, backends=SMOOTHERS, time=0):
    """Plot each answer for one state. Returns its largest gap from the exact CDF."""
    density, gaps = exact(fit, y)[time], {}
    cdf = (np.cumsum(density) - density / 2) / density.sum()
    size = (2.8 * len(backends), 2.8)
    axes = plt.subplots(1, len(backends), figsize=size, sharey=True, layout="constrained")[1]
    for ax, backend in zip(axes, backends, strict=True):
        draws = answer(fit, backend, y)[:, time]
        gaps[backend] = np.abs((draws[:, None] < grid).mean(0) - cdf).max()
        ax.hist(draws, grid[::2], density=True, color=gp.plots.colour(backend))
        ax.plot(grid, density, color="black", linewidth=1, label="exact")
        ax.set(title=f"{backend}: gap {gaps[backend]:.2f}", xlabel=f"state at time {time}")
        ax.set_xlim(grid[density > density.max() / 50][[0, -1]] + [-0.5, 0.5])
    axes[0].set_ylabel("density")
    axes[0].legend()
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
# - `gpil` matches a mean and a variance, so it spans both modes and the valley between them. Its
#   width is fair and its **shape is wrong**.
# - `frigola` and `pgas` sample, so they can take any shape.
#
# ## When $f$ is uncertain
#
# So far $q^*(x)$ has been close to exact, because $f$ was nearly known. Where $f$ has variance
# $V(x)$, the true model takes wider steps, of variance $Q + V(x)$. But $q^*(x)$ keeps $Q$, and
# multiplies each step by $\exp(-V(x) / 2Q)$: it **avoids places where $f$ is uncertain**.
#
# Give $f$ its uncertainty back, and the first state its wide prior. A low second output may now
# have come from a state above 2, where there were no data and $f$ could be anything.

# %%
uncertain = show(learned, [np.nan, -2.2, -1.2, 0.2], ["frigola", "pgas"])

# %% [markdown]
# `frigola` leaves that mode out. This is the price of treating the states as independent of $f$,
# and no shape of $q(x)$ removes it. Lesson 3 shows what it does to a whole fit.
#
# ## Exercises
#
# 1. In `hidden_start`, raise the second output towards the top of the kink, near 0.9. When do the
#    modes merge, and which Gaussian answer recovers first?
# 2. Hide the first two outputs. How many modes has the first state now?
# 3. Solve $q^*(x)$ on the grid: in `exact`, use one `step` made from the mean of the draws of $f$,
#    times $\exp(-V / 2Q)$. Check it against `frigola`'s histogram.
