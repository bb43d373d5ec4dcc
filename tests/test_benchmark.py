import jax
import numpy as np

from gpssm_ppl.numerics.runtime import compiled
from studies.speed import ratios


def test_the_direct_formula_agrees_with_ours_and_calls_no_lapack(monkeypatch):
    programs = []

    def recording(function):
        return lambda at: (
            programs.append(jax.jit(function).lower(at).as_text()) or compiled(function)(at)
        )

    monkeypatch.setattr(ratios, "compiled", recording)
    monkeypatch.setattr(ratios, "warm_seconds", lambda call: np.nan)
    ratios.psi(2, 1, 3, 4)  # it compares the two values itself
    assert "lapack" not in programs[-1]
