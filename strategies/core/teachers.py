"""Which sites hold a class that the others lack, as the output layer shows it.

A site with no example of a class can only lower that class's score. Its update to the class's bias
is negative in every turn, and behind a ReLU so is the whole row of weights. This is evidence from
a site's peers, and holds from their first turn, so the site itself cannot make it up.
"""

import numpy as np

from fedthorn.strategies.core.defense import State
from fedthorn.strategies.core.layers import Layer
from fedthorn.strategies.core.memory import ClientMemory
from fedthorn.strategies.core.updates import Updates, fixed_positions
from fedthorn.strategies.numerics.arrays import Mask
from fedthorn.strategies.numerics.geometry import ratio

MAX_CLASSES = 1000
# A shorter row may fall as a whole by chance.
FEWEST_INPUTS, INPUTS = 12, 64
MAX_HOLDERS = 2
# Weight decay lifts a few weights a little.
ONE_SIDED = 0.95
# A bias alone may fall by chance, but hardly at every site for so many turns.
TURNS_BY_BIAS = 6

_FALLS = ClientMemory("falls", decay=1)


def sole_teachers(updates: Updates, state: State) -> tuple[Mask, State]:
    """Who holds a class alone or with one other site, and the entries of the state that change."""
    head = next(reversed(Layer.all_in(updates.layout)), None)
    if head is None or not 2 <= head.outputs <= MAX_CLASSES:
        return np.zeros(len(updates), bool), {}
    classes = np.arange(head.outputs)
    rows = head.weights(updates, classes, fixed_positions(head.inputs, INPUTS))
    row_fell = ratio(rows.sum(axis=2), np.abs(rows).sum(axis=2)) < -ONE_SIDED
    row_fell &= head.inputs >= FEWEST_INPUTS
    bias_fell = head.biases(updates, classes) < 0
    shares, entries = _FALLS.add(state, updates.ids, np.hstack([row_fell, bias_fell]))
    by_row, by_bias = np.hsplit(shares, 2)
    seasoned = _FALLS.turns(entries, updates.ids) >= TURNS_BY_BIAS

    def among_few(lacks: Mask) -> Mask:
        holders = (~lacks).sum(axis=0)
        return np.asarray(~lacks & (holders <= MAX_HOLDERS) & (2 * holders < len(updates)))

    found = among_few(by_row == 1) | among_few((by_bias == 1) & seasoned[:, None]) & (by_bias < 0.5)
    return np.asarray(found.any(axis=1)), entries
