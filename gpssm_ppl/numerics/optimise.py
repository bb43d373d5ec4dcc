"""Limited-memory BFGS whose first guess at the inverse Hessian is the caller's.

Given the inverse Fisher information, the first step is a natural-gradient step, and the stored
pairs then learn the few slow directions along which natural gradients alone would crawl
(Jamshidian and Jennrich 1997). The L-BFGS of SciPy and Optax start only from a multiple of I.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gpssm_ppl.numerics.progress import report

MEMORY = 30
DAMPING = 10
PATIENCE = 20  # iterations over which the gain is compared with the tolerance


class Maximum(NamedTuple):
    position: Any
    extra: Any  # what the objective returned there, beside its value
    trace: np.ndarray
    converged: bool


def maximise(
    objective: Callable[[Any], tuple[tuple[Any, Any], Any]],
    start: Any,
    precondition: Callable[[Any, Any], Any] | None = None,
    *,
    max_iterations: int,
    tolerance: float,
    label: str = "objective",
) -> Maximum:
    """Climb until PATIENCE iterations gain less than `tolerance`.

    `objective(position)` returns ((value, extra), gradient), and `precondition(position, vector)`
    multiplies a vector by the first guess. All are pytrees of one structure.
    """
    leaves = jax.tree.leaves(start)
    structure: Any = jax.tree.structure(start)
    ends = np.cumsum([0] + [np.size(leaf) for leaf in leaves])

    def flat(tree: Any) -> np.ndarray:
        return np.concatenate(
            [np.zeros(0), *(np.asarray(a).ravel() for a in jax.tree.leaves(tree))]
        )

    def nested(vector: np.ndarray) -> Any:
        spans = zip(ends, ends[1:], leaves, strict=False)
        return structure.unflatten([vector[a:b].reshape(np.shape(leaf)) for a, b, leaf in spans])

    def evaluate(position: np.ndarray) -> tuple[float, Any, np.ndarray]:
        (value, extra), gradient = objective(nested(position))
        gradient = flat(gradient)
        return float(value) if np.isfinite(gradient).all() else np.nan, extra, gradient

    def natural(vector: np.ndarray) -> np.ndarray:
        assert precondition
        return flat(precondition(nested(position), nested(vector)))

    def first_guess(vector: np.ndarray) -> np.ndarray:
        if precondition:
            # Far from the optimum curvature grows with the gradient, so large steps are damped.
            damping = (1 + DAMPING * np.abs(natural(gradient))) ** -0.5
            return damping * natural(damping * vector)
        if not pairs:
            return vector / max(np.abs(vector).max(initial=0), 1)
        _, change, curvature = pairs[-1]
        return vector * curvature / _dot(change, change)

    position = flat(start)
    value, extra, gradient = evaluate(position)
    if not np.isfinite(value):
        raise FloatingPointError(f"The {label} is not finite at the start.")
    # Long series keep fewer pairs, so that the optimiser's memory stays under 1 GB.
    pairs: deque = deque(maxlen=int(np.clip(5e7 // max(len(position), 1), 3, MEMORY)))
    trace, converged = [value], False
    while not converged and len(trace) <= max_iterations:
        direction = _two_loops(gradient, pairs, first_guess)
        slope = _dot(gradient, direction)
        size = 1 / max(np.abs(direction).max(initial=0), 1)
        for _ in range(20):
            candidate = evaluate(position + size * direction)
            if (gain := candidate[0] - value) > 1e-4 * size * slope > 0:
                break
            peak = size * slope / (2 * (size * slope - gain) + 1e-300)  # of the fitted parabola
            size *= np.clip(np.nan_to_num(peak), 0.1, 0.5)
        else:
            # No step helps. If that holds for the first guess too, rounding is all that is left.
            converged = not pairs
            pairs.clear()
            continue
        step, change = size * direction, gradient - candidate[2]
        if (curvature := _dot(step, change)) > 1e-8 * size * slope:
            pairs.append((step, change, curvature))
        position, (value, extra, gradient) = position + step, candidate
        trace.append(value)
        converged = len(trace) > PATIENCE and value - trace[-PATIENCE - 1] < tolerance
        report(f"iteration {len(trace) - 1}, {label} {value:.1f}")
    return Maximum(nested(position), jax.device_get(extra), np.array(trace), bool(converged))


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    # Not BLAS: its threads would spin against XLA's, and its sums vary with their number.
    return np.einsum("i,i", left, right)


def _two_loops(
    gradient: np.ndarray, pairs: deque, first_guess: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The quasi-Newton direction (Nocedal and Wright, algorithm 7.4)."""
    vector, shares = gradient.copy(), []
    for step, change, curvature in reversed(pairs):
        shares.append(_dot(step, vector) / curvature)
        vector -= shares[-1] * change
    vector = first_guess(vector)
    for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
        vector += (share - _dot(change, vector) / curvature) * step
    return vector
