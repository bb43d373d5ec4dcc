"""What a comparison shows, in plain sentences that claim no more than its standard errors allow."""

from collections.abc import Iterable

import numpy as np

from gpssm_ppl.calibration.comparison import Comparison
from gpssm_ppl.calibration.methods import BASELINES, REFERENCE
from gpssm_ppl.reporting.advice import coverage_of, next_steps

POOR_COVERAGE, AMPLE_COVERAGE = 0.8, 0.95


def findings(comparison: Comparison) -> list[str]:
    sentences = [*_accuracy(comparison), *_calibration(comparison)] if comparison.scores else []
    sentences += _beneath_forecasts(comparison) + next_steps(comparison)
    if unconverged := [label for label, fit in comparison.fits.items() if not fit.converged]:
        sentences.append(f"{_listed(unconverged)} did not converge: read those scores with care.")
    failures = comparison.failures.items()
    return sentences + [f"{label} has no scores ({status})." for label, status in failures]


def why_no_distances(comparison: Comparison) -> str:
    runs = [o for o in comparison.outcomes.values() if o.method.backend == REFERENCE]
    if not runs:
        return f"{REFERENCE} was not among the backends"
    if comparison.reference:
        return f"no other backend was fitted beside {REFERENCE}"
    return f"{REFERENCE} did not {'converge' if runs[0].scores else 'finish'}"


def _accuracy(comparison: Comparison) -> list[str]:
    table = comparison.table.loc[list(comparison.scores)].sort_values("nll")
    best, *others = table.index
    if not others:
        return []
    gaps = {label: comparison.difference(label, best) for label in others}
    lead = f"{best} has the best log score (NLL {table.nll[best]:.2f})"
    if any(np.isnan(gap.margin) for gap in gaps.values()):
        sentences = [f"{lead}, but the test data are too short to tell that from chance."]
    elif close := [label for label, gap in gaps.items() if gap.value <= gap.margin]:
        sentences = [f"{lead}, but its lead over {_listed(close)} could be chance."]
    else:
        sentences = [f"{lead}, and leads every other method by more than chance would explain."]
    if comparison.backend_fits and comparison.fits[best].backend in BASELINES:
        sentences.append("No GP-SSM has a better log score than that baseline.")
    # Over several outputs, the RMSE is that of the one with the largest numbers.
    if (nearest := table.rmse.idxmin()) != best and len(comparison.holdout.output_names) == 1:
        sentences.append(f"{nearest} has the smallest RMSE ({table.rmse[nearest]:.3g}).")
    return sentences


def _calibration(comparison: Comparison) -> list[str]:
    narrow, suspect, wide, judged = [], [], [], False
    for label in comparison.scores:
        coverage, margin = coverage_of(comparison, label)
        judged |= bool(np.isfinite(margin))
        recalibrated = comparison.table.coverage_90_recalibrated[label]
        figures = f"{label} ({coverage:.0%}; {recalibrated:.0%} recalibrated)"
        if coverage < 0.9 - margin:
            narrow.append(figures)
        elif coverage < POOR_COVERAGE:
            suspect.append(figures)
        elif coverage > np.maximum(0.9 + margin, AMPLE_COVERAGE):
            wide.append(figures)
    verdicts = {
        "Overconfident, with 90% intervals that hold too few outcomes": narrow,
        "Perhaps overconfident, though the test data are too short to be sure": suspect,
        "Too cautious, with 90% intervals that hold too many outcomes": wide,
    }
    sentences = [f"{verdict}: {_listed(who)}." for verdict, who in verdicts.items() if who]
    if judged and not narrow and not suspect:
        sentences.insert(0, "No method's forecasts are clearly overconfident.")
    return sentences


def _beneath_forecasts(comparison: Comparison) -> list[str]:
    if comparison.levels is None:
        return []
    coverage, sentences = comparison.levels["coverage_90"], []
    for level in ("states", "noise_free_outputs", "transition", "step_response"):
        poor = [
            f"{label} ({share:.0%})"
            for (label, its_level), share in coverage.items()
            if its_level == level and share < POOR_COVERAGE
        ]
        if poor:
            what = level.replace("_", " ")
            sentences.append(
                f"The 90% intervals hold too little of the true {what} for {_listed(poor)}."
            )
    return sentences


def _listed(items: Iterable[str]) -> str:
    *most, last = items
    return f"{', '.join(most)} and {last}" if most else last
