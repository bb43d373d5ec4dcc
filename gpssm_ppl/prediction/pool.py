"""Several posteriors, from different starts, as one mixture.

Members share the outputs' and inputs' units, but not their hidden coordinates. A system is whole in
itself, so the mixture is a stack of systems in which each member has its share.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from gpssm_ppl.inference.posterior import Posterior
from gpssm_ppl.models.state_space import StateSpace


class Pool(NamedTuple):
    members: tuple[Posterior, ...]  # the lead first
    weights: tuple[float, ...] = (1.0,)

    def stack(self, systems_of: Callable[[Posterior], StateSpace], count: int) -> StateSpace:
        """`count` systems, taken evenly from those that `systems_of` gives for each member."""
        if len(self.members) == 1:
            return systems_of(self.members[0])
        owners = np.searchsorted(np.cumsum(self.weights), (np.arange(count) + 0.5) / count)
        parts = [
            spread_over(jax.device_get(systems_of(self.members[owner])), (owners == owner).sum())
            for owner in np.unique(owners)
        ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def spread_over(systems: StateSpace, count: int) -> StateSpace:
    """`count` of a stack of systems, evenly spaced, and repeated if there are too few."""
    index = np.arange(count) * len(systems.initial.mean) // count
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], systems)
