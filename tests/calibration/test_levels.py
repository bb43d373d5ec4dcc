"""Fits here are built from known draws, so that every score has a value known beforehand."""

from dataclasses import replace

import numpy as np
import pytest

import gpssm_ppl as gp
from gpssm_ppl.prediction.responses import true_response

DRAWS, ROWS = 500, 400
# The data-free linear mean is this system's transition.
SYSTEM = gp.System("decay", lambda x, u: 0.5 * x, 0.3, 0.2, [0.0])
TRUTH = SYSTEM.simulate(ROWS)
LEVELS = ["states", "transition", "process_noise", "observation_noise"]


def known_fit(error=0.1, sd=0.1, *, stretch=None, priors=None, truth=TRUTH, **changes):
    """States that miss by `error` and claim `sd`, and f of variance 0.1² about the truth."""
    rng = np.random.default_rng(0)
    runs = truth if isinstance(truth, list) else [truth]
    states = np.concatenate([run.states for run in runs])
    x = states + error * rng.standard_normal(states.shape)
    x = x + sd * rng.standard_normal((DRAWS, *states.shape))
    ones = np.ones((DRAWS, 1))
    samples = {
        "lengthscale": ones[..., None],
        "signal_sd": 0.1 * ones,
        "v": rng.standard_normal((DRAWS, 1, 8)),
        "process_noise": 0.6 * ones,
        "observation_noise": rng.normal(0.2, 0.01, (DRAWS, 1)),
    }
    if stretch is not None:
        x = x * stretch[..., None]
        samples |= {
            "emission_matrix": 1 / stretch[..., None],
            "emission_offset": 0 * ones,
            "observation_correlation": ones[..., None],
        }
    emission = "identity" if stretch is None else "linear"
    model = gp.GPSSM(1, 8, emission=emission, priors=priors).data_free(1, runs[0].data.u.shape[1])
    sites = {name: values[None] for name, values in samples.items()}
    posterior = gp.Posterior(model, sites, x[None], **changes)
    return gp.Fit("known", posterior, tuple(run.data for run in runs), 0.0)


def test_scores_match_their_known_values():
    table = gp.calibration_levels(known_fit(), TRUTH)
    assert list(table.index) == LEVELS
    states, transition, process, observation = (table.loc[level] for level in LEVELS)
    assert states.rmse == pytest.approx(0.1, rel=0.1)
    assert states.nll == pytest.approx(np.log(0.1 * np.sqrt(2 * np.pi * np.e)), abs=0.1)
    assert states.coverage_90 == pytest.approx(0.9, abs=0.045)
    assert states.width_90 == pytest.approx(0.329, rel=0.02)
    assert transition.rmse < 0.015
    assert transition.width_90 == pytest.approx(0.329, rel=0.1)
    assert process.drop("nll").tolist() == pytest.approx([0.3, 0, 0, 0.6, 0.3])
    assert np.isnan(process.nll)
    assert (observation.coverage_90, observation.truth) == (1, 0.2)


def test_overconfident_states_do_not_cover():
    table = gp.calibration_levels(known_fit(sd=0.02), TRUTH)
    assert table.loc["states", "coverage_90"] == pytest.approx(0.258, abs=0.07)


def test_the_transition_is_scored_at_each_steps_own_state_and_input():
    driven = gp.System(
        "driven",
        lambda x, u: 0.5 * x + u,
        0.3,
        0.2,
        [0.0],
        inputs=lambda rng, n: rng.normal(size=n),
    )
    runs = [driven.simulate(5, seed=1), driven.simulate(9, seed=2)]
    # The fit ignores the input, so its error is the input of each step that was taken.
    inputs = np.concatenate([run.data.u[:-1] for run in runs])
    table = gp.calibration_levels(known_fit(truth=runs), runs)
    assert table.loc["transition", "rmse"] == pytest.approx(np.sqrt((inputs**2).mean()), abs=0.01)


def test_states_of_unpinned_scale_are_scored_through_their_own_emission():
    stretch = np.random.default_rng(1).uniform(0.5, 4, (DRAWS, 1))
    table = gp.calibration_levels(known_fit(stretch=stretch), TRUTH)
    assert list(table.index) == ["noise_free_outputs", "observation_noise"]
    pinned = gp.calibration_levels(known_fit(), TRUTH)
    np.testing.assert_allclose(table.iloc[0], pinned.loc["states"])


@pytest.mark.parametrize(("gain", "first_level"), [(1.0, "states"), (2.0, "noise_free_outputs")])
def test_a_fixed_emission_pins_the_states_if_it_is_the_true_one(gain, first_level):
    priors = {"emission_matrix": gain, "emission_offset": 0.0}
    fit = known_fit(stretch=np.full((DRAWS, 1), 1 / gain), priors=priors)
    assert gp.calibration_levels(fit, TRUTH).index[0] == first_level


def test_hidden_states_leave_only_the_outputs():
    hidden = gp.System("hidden", lambda x, u: 0.5 * x, 0.3, 0.2, [0.0, 0.0], num_outputs=1)
    run = hidden.simulate(ROWS)
    fit = known_fit(truth=replace(run, states=run.states[:, :1]))
    assert list(gp.calibration_levels(fit, run).index) == ["noise_free_outputs", LEVELS[-1]]


def test_the_step_response_is_the_same_in_any_coordinates():
    driven = replace(
        SYSTEM, transition=lambda x, u: 0.5 * x + 2 * u, inputs=lambda r, n: r.normal(size=n)
    )
    run, stretch = driven.simulate(ROWS), np.random.default_rng(1).uniform(0.5, 4, (DRAWS, 1))
    fit = known_fit(stretch=stretch, truth=run)
    matrix = np.stack([np.full_like(stretch, 0.5), 2 * stretch], -1)
    sites = {"v": np.zeros((1, DRAWS, 1, 8)), "mean_matrix": matrix[None]}
    fit = replace(fit, posterior=replace(fit.posterior, sites=fit.posterior.sites | sites))
    geometric = 4 * run.data.u.std() * (1 - 0.5 ** np.arange(1, 21))
    np.testing.assert_allclose(true_response([run]).ravel(), geometric)
    assert gp.calibration_levels(fit, run).loc["step_response", "rmse"] < 1e-9


def test_with_unpinned_states_distances_include_forecasts():
    one, other = (known_fit(stretch=np.ones((DRAWS, 1))) for _ in range(2))
    other.posterior.sites["process_noise"] *= 2
    table = gp.distance_from_reference(other, one)
    assert list(table.index) == ["noise_free_outputs", "observation_noise", "forecasts"]
    assert table.loc["forecasts", "sd_ratio"] == pytest.approx(1.9, abs=0.1)


@pytest.mark.parametrize("baseline", ["constant", "gp-narx"])
def test_baselines_without_states_have_no_levels(baseline):
    assert gp.calibration_levels(replace(known_fit(), backend=baseline), TRUTH).empty


@pytest.mark.parametrize("truth", [TRUTH[:100], SYSTEM.simulate(ROWS, seed=1), TRUTH.data, []])
def test_the_truth_of_other_data_is_refused(truth):
    with pytest.raises(ValueError, match="truth"):
        gp.calibration_levels(known_fit(), truth)


def test_distance_is_in_the_references_standard_deviations():
    table = gp.distance_from_reference(known_fit(0.2, 0.05), known_fit(0.0, 0.1))
    assert list(table.index) == ["states", "transition", "observation_noise"]
    assert table.loc["states"].tolist() == pytest.approx([2.0, 0.5], rel=0.1)
    assert table.loc["transition"].tolist() == pytest.approx([0.0, 1.0])


def test_a_reference_must_have_converged_on_the_same_data():
    with pytest.raises(ValueError, match="did not converge"):
        gp.distance_from_reference(known_fit(), known_fit(converged=False))
    with pytest.raises(ValueError, match="different data"):
        gp.distance_from_reference(known_fit(), known_fit(truth=TRUTH[:50]))
