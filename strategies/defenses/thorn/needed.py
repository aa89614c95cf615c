"""Whether the model needs a site whose lesson stands out, as labelled reference examples show it.

A site with most of one class teaches what no peer does, just as an attacker would. But without it
the model does clearly worse on that class, and without an attacker it does not.
"""

import numpy as np

from fedthorn.strategies.core.defense import State
from fedthorn.strategies.core.knowledge import Probe, losses
from fedthorn.strategies.core.updates import Indices, Updates
from fedthorn.strategies.numerics.arrays import Mask, Vector

# What a site must save: a share of the whole loss, and so much of one class's.
OF_ALL, OF_ONE_CLASS = 0.03, 1.2

_NEEDED = "needed/"


def needed(
    updates: Updates, in_question: Mask, probe: Probe | None, state: State
) -> tuple[Mask, State]:
    """Who has ever proved needed, and the entries of the state that change."""
    found = np.array([_NEEDED + client in state for client in updates.ids])
    if probe is None or probe.labels is None or not (asked := in_question & ~found).any():
        return found, {}
    others = np.flatnonzero(~asked)
    without = _losses(updates, others, probe)
    sizes = np.maximum(np.bincount(probe.labels), 1)
    for row in np.flatnonzero(asked):
        with np.errstate(invalid="ignore"):
            saved = without - _losses(updates, np.append(others, row), probe)
            by_class = np.bincount(probe.labels, saved) / sizes
            found[row] = saved.mean() > OF_ALL * without.mean() and by_class.max() > OF_ONE_CLASS
    return found, {_NEEDED + updates.ids[row]: np.array(True) for row in np.flatnonzero(found)}


def _losses(updates: Updates, rows: Indices, probe: Probe) -> Vector:
    """Of these clients' average model."""
    models, counts = [updates.models[row] for row in rows], updates.counts[rows]
    average = {
        name: np.average([model[name] for model in models], 0, counts).astype(array.dtype)
        for name, array in updates.base.items()
    }
    return losses(probe, average)
