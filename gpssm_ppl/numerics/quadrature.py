"""Expectations under a standard normal, as weighted sums over nodes."""

import itertools
from functools import cache

import numpy as np


@cache
def gauss_hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights in one dimension, exact for polynomials of degree below 2 × count."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


def normal_nodes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """(node, size) nodes and weights: Gauss-Hermite up to two dimensions, and cubature above."""
    if size > 2:
        return size**0.5 * np.vstack([np.eye(size), -np.eye(size)]), np.full(2 * size, 0.5 / size)
    nodes, weights = gauss_hermite(15 if size == 1 else 4)
    grid = np.array(list(itertools.product(range(len(nodes)), repeat=size)))
    return nodes[grid], weights[grid].prod(-1)
