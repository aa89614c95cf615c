"""Which sites `thorn` and the gate do not leave out for unusual updates, and why.

Sole holders of a class show in the output layer.
A site with no example of a class can only lower that class's score. Its update to the class's bias
is negative in every turn, and behind a ReLU so is the whole row of weights. This is evidence from
a site's peers, and holds from their first turn, so the site itself cannot make it up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.core.knowledge import Knowledge
from fedthorn.strategies.core.layers import SMALLEST_VOCABULARY, Layer
from fedthorn.strategies.core.updates import Updates, fixed_positions
from fedthorn.strategies.numerics.arrays import Mask, Vector
from fedthorn.strategies.numerics.geometry import typical
from fedthorn.strategies.numerics.running_means import Sums, add_turn, means, total_weights

# Times the median count.
LARGE = 3.0
# At most so many of a layer's inputs, and of its outputs, are read.
SIDE = 64
# A shorter row may fall as a whole by chance.
FEWEST_INPUTS = 12
# Once a site has unlearned a class, only weight decay moves its row: up, by at most this share.
DECAY = 0.05
# A bias alone may fall by chance, but hardly at every site for so many turns.
TURNS_BY_BIAS = 6

# Each kind of site: its reason, and the signs of `thorn` that it still answers for. A large one
# needs no more, since `thorn` allows for size in every sign.
_KINDS = {
    "vouched": ("the operator vouches for it", ()),
    "sole_holders": ("it holds all or most of a class", ("contrary",)),
    "other_rank": ("the sites train adapters of unlike ranks", ("contrary",)),
    "large": ("it has far more data than its peers", None),
}


@dataclass(frozen=True)
class Exemptions:
    vouched: Mask
    sole_holders: Mask
    other_rank: Mask
    large: Mask

    @classmethod
    def among(cls, ids: tuple[str, ...], counts: Vector, holders: Mask, known: Knowledge) -> Self:
        vouched = np.isin(ids, list(known.vouched))
        ranks = np.array([known.ranks.get(client, 0) for client in ids])
        # Only a majority can put the median below the full rank.
        other_rank = (ranks != np.median(ranks)) & (np.median(ranks) < max(ranks))
        return cls(vouched, holders, other_rank, times_larger(counts) > LARGE)

    @property
    def reasons(self) -> NDArray[np.str_]:
        """Each site's reason, or an empty text."""
        return np.select([getattr(self, k) for k in _KINDS], [r for r, _ in _KINDS.values()], "")

    def answer_for(self, signs: Sequence[str]) -> Mask:
        """Sites x signs."""
        counts = np.ones((len(self.large), len(signs)), bool)
        for kind, (_, own) in _KINDS.items():
            counts[getattr(self, kind)] &= own is None or np.isin(signs, own)
        return counts


def times_larger(counts: Vector) -> Vector:
    """Each count in median counts, and at least 1."""
    return np.maximum(counts / typical(counts), 1)


@dataclass(frozen=True)
class ClassHistory:
    """For each site and class, how often its update lowered and raised the output layer's row."""

    falls: Sums = field(default_factory=dict)
    rises: Sums = field(default_factory=dict)


def find_sole_holders(updates: Updates, past: ClassHistory) -> tuple[Mask, ClassHistory]:
    """Who holds a class alone or with one other site, and the history with this round."""
    head = next(reversed(Layer.all_in(updates.layout)), None)
    if head is None or not 1 < head.outputs <= SMALLEST_VOCABULARY:
        return np.zeros(len(updates), bool), past
    classes, inputs = np.arange(head.outputs), fixed_positions(head.inputs, SIDE)
    rows = head.weights(updates, classes, inputs)
    before = np.take(updates.base[head.weight], head.positions(classes, inputs))
    slack = DECAY / 2 * np.abs(rows).sum(axis=2)
    row_fell = (np.maximum(rows, 0).sum(axis=2) < slack) & (head.inputs >= FEWEST_INPUTS)
    row_rose = np.maximum(rows + DECAY * np.minimum(before, 0), 0).sum(axis=2) > slack
    bias_fell = head.biases(updates, classes) < 0
    falls = add_turn(past.falls, updates.ids, np.hstack([row_fell, bias_fell]), decay=1)
    rises = add_turn(past.rises, updates.ids, row_rose, decay=1)
    fell, by_bias = np.hsplit(means(falls, updates.ids, 2 * head.outputs), 2)
    rose = means(rises, updates.ids, head.outputs)
    has_enough_turns = total_weights(falls, updates.ids) >= TURNS_BY_BIAS

    def among_few(lacks: Mask) -> Mask:
        holders = (~lacks).sum(axis=0)
        return np.asarray(~lacks & (holders <= 2) & (2 * holders < len(updates)))

    found = among_few((fell > 0) & (rose == 0))
    found |= among_few((by_bias == 1) & has_enough_turns[:, None]) & (2 * by_bias < 1)
    return np.asarray(found.any(axis=1)), ClassHistory(falls, rises)
