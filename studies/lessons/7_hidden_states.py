# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 7. Hidden states and inputs
#
# In the earlier lessons every state was measured, if noisily. Most real systems also have states
# that nobody measures, and inputs that drive them. This lesson asks what the data can say about
# such states, why fits from different starts disagree, and what is gained by pooling them.
#
# Our system is a damped pendulum. A torque pushes it, and we see its angle but not its speed.

# %%
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpssm_ppl as gp

gp.enable_compilation_cache()


def swing(x, u):
    """The next (point, state) angles and speeds, under (point, input) torques."""
    angle, speed = x.T
    speed = speed + 0.5 * (u[:, 0] - np.sin(angle) - 0.4 * speed)
    return np.column_stack([angle + 0.5 * speed, speed])


def torques(rng, length):
    """Random torques, each held for four steps."""
    return np.repeat(rng.uniform(-0.7, 0.7, length), 4)[:length]


names = {"output_names": ("angle",), "input_names": ("torque",)}
pendulum = gp.System("pendulum", swing, 0.01, 0.05, [0, 0], inputs=torques, num_outputs=1, **names)
run = pendulum.simulate(300)
train, test = run[:60], run[60:]

# %% [markdown]
# ## What is identified
#
# Here is a second system, whose hidden state is not the speed but an arbitrary mixture of the speed
# and the angle. It converts that to the speed, swings, and converts back. Under the same torques it
# gives exactly the same angles, so no amount of data could say which of the two is the real one.

# %%
mixing = np.array([[1.0, 0.0], [2.0, -3.0]])


def disguised_swing(x, u):
    return swing(x @ np.linalg.inv(mixing).T, u) @ mixing.T


twins = [
    gp.System("twin", step, 0, 0, [0, 0], inputs=torques, num_outputs=1).simulate(60)
    for step in (swing, disguised_swing)
]
figure, axes = plt.subplots(1, 2, figsize=(10, 2.8), layout="constrained")
for state, (ax, title) in enumerate(zip(axes, ["measured state", "hidden state"], strict=True)):
    ax.plot(twins[0].states[:, state], label="pendulum")
    ax.plot(twins[1].states[:, state], "--", label="in disguise")
    ax.set(title=title, xlabel="time")
axes[0].legend()
plt.show()

# %% [markdown]
# Any invertible change of the hidden state would do as well, even a nonlinear one. So the hidden
# state's values, its process noise and the shape of $f$ along it are **not identified**. What is
# identified is whatever such a change leaves alone: the noise-free outputs, the observation noise,
# the response to the inputs, and so the forecasts.
#
# A fit has to begin from some guess at the hidden state, which is called a *start*. Since the data
# have no preference among the disguises, it stays near the one that it began in. To see this, we
# give `gp.bind` two starts of our own: the last change in the angle, and the last angle itself.

# %%
model, angle = gp.GPSSM(state_dim=2, num_inducing=8), train.data.y[:, 0]
last = np.concatenate([angle[:1], angle[:-1]])
guesses = {"from the last change": (angle - last) / 0.5, "from the last angle": last}
guided = {
    label: gp.fit(gp.bind(model, train.data, start=np.column_stack([angle, guess])), train.data)
    for label, guess in guesses.items()
}
paths = {label: fit.states().mean(0) for label, fit in guided.items()}


def speed_from(states):
    """The linear function of these states that is nearest to the true speed."""
    design = np.column_stack([states, np.ones(len(states))])
    return design @ np.linalg.lstsq(design, train.states[:, 1])[0]


figure, axes = plt.subplots(1, 3, figsize=(13, 3), layout="constrained")
for label, states in paths.items():
    for ax, values in zip(axes, [*states.T, speed_from(states)], strict=True):
        ax.plot(values, label=label)
titles = ["measured state", "hidden state", "the speed, regressed on both"]
for ax, title, truth in zip(axes, titles, train.states.T[[0, 1, 1]], strict=True):
    ax.plot(truth, "k--", linewidth=1, label="truth")
    ax.set(title=title, xlabel="time")
axes[2].legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# The two fits agree on the measured state and not on the hidden one. One hidden state looks like
# the speed, but that came from our start, and is no discovery. Yet both fits know the speed, for a
# linear regression on either pair of states recovers it. To hold the states to a meaning, write
# their equations as the mean, as in lesson 6.
#
# ## Why starts differ
#
# If you give no start, `gp.fit` makes several, from the last change, from a linear summary of the
# recent past, and from the state of a small neural network. It runs the backend, here the default
# `marginal`, from each. The results that it keeps are the fit's `members`. (By default a linear
# autoregression joins them. Giving a number of `starts` leaves it out.)

# %%
fit = gp.fit(model, train.data, starts=7)
members = fit.members
fit

# %% [markdown]
# Each member may have its own disguise, so a fit reports states, $f$ and sites from its leading
# member alone. An average over different disguises would mean nothing.
#
# The members also differ in a way that matters. The GP's prior is not the same in every disguise,
# because a function that is smooth in one set of coordinates may be rough in another. Each start
# also has its own inducing inputs and lengthscales. So the members are different explanations of
# the same sixty rows, and no short chain travels from one to another. They agree where the data
# were, and part elsewhere. We ask each what a steady torque would do: first a gentle one, then one
# as strong as the strongest in training, and then one that is stronger still.


# %%
def true_angles(plan):
    """The noise-free angles that follow the training data, under these torques."""
    states = [train.states[-1:]]
    for torque in [train.data.u[-1], *plan[:-1]]:
        states.append(swing(states[-1], torque[None]))
    angles = np.concatenate(states[1:])[:, 0]
    return gp.Series(angles, index=test.data.index[: len(plan)], output_names=("angle",))


figure, axes = plt.subplots(3, figsize=(8, 8), sharex=True, layout="constrained")
disagreement = {}
for ax, torque in zip(axes, [0.2, 0.7, 0.8], strict=True):
    plan = np.full((30, 1), torque)
    gp.plots.plot_pool(fit, len(plan), ax, inputs=plan, observed=true_angles(plan))
    ax.set(title=f"a steady torque of {torque}", ylim=(-1.5, 3.5))
    disagreement[torque] = np.std([m.forecast(30, inputs=plan).mean for m in members], 0).mean()
plt.show()

# %% [markdown]
# The thin lines are the members' means, and the black dots show what the true pendulum would do.
# The harder the push, the more the members disagree. But the true pendulum now swings higher than
# it ever did in training, and under the last torque it goes over the top, which the members do not
# foresee. **Their disagreement is a warning, but it is no bound on the error.**
#
# ## What pooling buys
#
# The fit's forecast is the mixture of its members' forecasts, so it is wider where they disagree.
# We score each member on the test data, from origins ten rows apart, by the negative logarithm of
# its predictive density (NLL).

# %%
origins = range(len(train), len(run), 10)
outcomes = test.data.y.reshape(-1, 10, 1)


def densities(fit):
    """The predictive density of each test value, in forecasts of ten steps."""
    forecasts = fit.rolling_forecasts(run.data, origins, 10, joint=False)
    return np.exp([f.log_density(y) for f, y in zip(forecasts, outcomes, strict=True)]).ravel()


def nll(densities):
    return -np.log(densities).mean(-1)


each = np.array([densities(member) for member in members])
scores = pd.Series(nll(each), name="NLL").rename(lambda place: f"member {place}")
scores["their average"], scores["an equal mixture"] = nll(each).mean(), nll(each.mean(0))
scores["the fit"] = nll(densities(fit))
scores.round(2)

# %% [markdown]
# Lower is better. An equal mixture beats the average member, and that is no accident of these data.
# Its density is the mean of the members' densities, and the logarithm of a mean is never less than
# the mean of the logarithms. The gap grows with the members' disagreement. The last row is the
# fit's own mixture, or *pool*, which starts from the shares in `fit.weights`.
#
# A pool need not beat its best member, but you cannot be sure in advance which one that is.
# **Pooling is insurance against an unlucky start.** It is not the exact posterior, since its
# weights are not posterior probabilities, and it cannot mend a fault that all the members share.
#
# ## Exercises
#
# 1. Is the hidden state needed at all? Score a model with one state.
# 2. How would you check the two guided fits against the truth, given that their states cannot be
#    compared with it?
# 3. How does the score depend on the number of members? Try all equal mixtures of each size.
#
# ## Solutions
#
# **1.** It is needed. An angle alone does not say which way the pendulum is moving, so a model with
# one state cannot swing, and has to call the swinging noise.

# %%
one_state = nll(densities(gp.fit(gp.GPSSM(1, 8), train.data, "variational")))
print(f"NLL with one state: {one_state:.2f}, and with two: {scores['the fit']:.2f}")

# %% [markdown]
# **2.** Check only what is identified. With a hidden state, `gp.calibration_levels` does that by
# itself: it gives the noise-free outputs, the response to a step in the torque, and the observation
# noise. On these, both fits are near the truth, though their hidden states differ.

# %%
levels = pd.concat({label: gp.calibration_levels(fit, train) for label, fit in guided.items()})
levels[["rmse", "coverage_90", "estimate", "truth"]].round(3)

# %% [markdown]
# **3.** On average each further member helps, by the same inequality as above, and the second helps
# most. So `starts=3` keeps much of the gain when you are short of time.

# %%
sizes = pd.RangeIndex(1, len(members) + 1, name="members")
by_size = [np.mean([nll(np.mean(pool, 0)) for pool in combinations(each, n)]) for n in sizes]
pd.Series(by_size, sizes, name="NLL").round(2)
