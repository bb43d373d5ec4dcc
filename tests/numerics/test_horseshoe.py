import numpy as np
from scipy.stats import halfcauchy

from gpssm_ppl.numerics.horseshoe import horseshoe_draws


def test_the_posterior_agrees_with_quadrature_over_its_scales():
    rng = np.random.default_rng(0)
    columns, scale = rng.standard_normal((12, 2)) @ [[1, 0.6], [0, 1]], np.array([1.0, 0.3])
    target = columns @ [0.9, 0.2] + rng.standard_normal(12)
    nodes = halfcauchy.ppf((np.arange(50) + 0.5) / 50)
    shared, *local = (grid.ravel() for grid in np.meshgrid(nodes, nodes, nodes))
    variances = (shared[:, None] * np.stack(local, 1) * scale) ** 2
    precision = columns.T @ columns + np.eye(2) / variances[:, None]
    means = np.linalg.solve(precision, columns.T @ target)
    left = target @ target - means @ columns.T @ target
    weights = (np.linalg.det(precision) * variances.prod(1)) ** -0.5 * left ** (-12 / 2)
    spreads = np.einsum("nii->ni", np.linalg.inv(precision)) * left[:, None] / (12 - 2)
    mean, square = (np.average(a, 0, weights) for a in (means, means**2 + spreads))

    draws = horseshoe_draws(columns, target, scale, 12_000, rng)
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.025)
    np.testing.assert_allclose(draws.std(0), np.sqrt(square - mean**2), rtol=0.06)
