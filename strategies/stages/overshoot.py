"""Which clients used a large weight to push the model far past a minimum.

Many honest steps end near a minimum. A few steps that were scaled up to look like many land far
beyond it, and in the next round the peers, who cannot be forged, push back hard.
"""

from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from fedthorn.strategies.core import State, Updates
from fedthorn.strategies.exemptions import SIDE
from fedthorn.strategies.numerics.arrays import Mask
from fedthorn.strategies.numerics.geometry import cosines, typical

# A cosine. Peers with other data push back too, but not twice as hard as before, and the site
# itself does not turn round.
OPPOSED = -0.25


@dataclass(frozen=True)
class Overshoots:
    """
    Attributes:
        clients: Those that have ever overshot.
        last_updates: For each client that could have: the round's number, its peers' median norm,
            and a sample of its update.
    """

    clients: frozenset[str] = frozenset()
    last_updates: State = field(default_factory=dict)


def find_overshoots(updates: Updates, heavy: Mask, number: int, past: Overshoots) -> Overshoots:
    """`heavy` marks those who weigh enough to overshoot in this round, which is round `number`."""
    found = np.array([client in past.clients for client in updates.ids])
    watched = np.array([client in past.last_updates for client in updates.ids])
    if not (rows := np.flatnonzero((heavy | watched) & ~found)).size or len(updates) < 2:
        return past
    sample = updates.sampled(SIDE**2, np.random.default_rng(0)).dense()
    last_updates = dict(past.last_updates)
    for row in rows:
        client = updates.ids[row]
        usual = typical(np.delete(updates.norms, row))
        last = last_updates.get(client, np.zeros(1))
        if last[0] == number - 1 and last[2:].shape == sample[row].shape:
            peers = np.median(np.delete(sample, row, axis=0), axis=0)
            three = np.array([last[2:], peers, sample[row]])
            _, by_peers, by_itself = cosines(three @ three.T)[0]
            if by_peers < OPPOSED and (usual > 2 * last[1] or by_itself < OPPOSED):
                found[row] = True
        pushes = heavy[row] and not found[row]
        last_updates[client] = np.r_[number, usual, sample[row] if pushes else ()]
    return Overshoots(past.clients.union(compress(updates.ids, found)), last_updates)
