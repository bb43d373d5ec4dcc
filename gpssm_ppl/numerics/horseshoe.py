"""Linear regression under the horseshoe prior, which leaves few coefficients far from zero.

    target ~ N(columns β, σ² I),     β_j ~ N(0, (σ τ λ_j scale_j)²),     τ, λ_j ~ half-Cauchy,

and p(σ²) ∝ 1/σ² (Carvalho, Polson and Scott 2010). A half-Cauchy's square is an inverse gamma
whose scale is an inverse gamma too, so Gibbs sampling needs no tuning (Makalic and Schmidt 2016).
"""

import numpy as np
from scipy.linalg import solve_triangular

from gpssm_ppl.numerics.threads import blas_on_one_thread

WIDEST = 1e10  # prior variance, in σ², so that an exact fit leaves the algebra well posed


@blas_on_one_thread()
def horseshoe_draws(
    columns: np.ndarray, target: np.ndarray, scale: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` successive draws of β. The first few dozen are warm-up."""
    rows, size = columns.shape
    gram, products, total = columns.T @ columns, columns.T @ target, target @ target
    # λ² and τ² begin wide, or the chain would keep the first sparse explanation that it met.
    local, shared, draws = np.ones(size), 100.0, np.empty((count, size))
    for draw in draws:
        sd = scale * np.sqrt(np.minimum(shared * local, WIDEST / rows))
        factor = np.linalg.cholesky(sd[:, None] * gram * sd + np.eye(size))
        mean = solve_triangular(factor, sd * products, lower=True)
        noise = np.sqrt(max(total - mean @ mean, 1e-12 * rows) / rng.chisquare(rows))  # σ
        draw[:] = sd * solve_triangular(factor.T, mean + noise * rng.standard_normal(size))
        squares = (draw / (noise * scale)) ** 2 / 2
        rates = rng.exponential(size=size) / (1 + 1 / local) + squares / shared
        local = rates / rng.exponential(size=size)
        rate = rng.exponential() / (1 + 1 / shared) + (squares / local).sum()
        shared = rate / rng.gamma((size + 1) / 2)
    return draws
