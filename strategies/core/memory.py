"""What a defense or the gate remembers of each client, as arrays in its state."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedthorn.strategies.core.defense import State
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import ratio


@dataclass(frozen=True)
class ClientMemory:
    """A running mean over each client's own turns, in which each older one counts `decay` as much.

    The state holds the weighted sums under "name/client", with the sum of the weights last.
    """

    name: str
    decay: float

    def recall(self, state: State, ids: Sequence[str], width: int) -> Matrix:
        """A row of `width` means for each client; zeros for a newcomer."""
        return _means(self._sums(state, ids, width))

    def add(self, state: State, ids: Sequence[str], rows: Matrix) -> tuple[Matrix, State]:
        """The means with this turn's rows, and the entries of the state that change."""
        sums = self.decay * self._sums(state, ids, rows.shape[1])
        sums += np.column_stack([rows, np.ones(len(ids))])
        entries = {f"{self.name}/{c}": row.copy() for c, row in zip(ids, sums, strict=True)}
        return _means(sums), entries

    def turns(self, state: State, ids: Sequence[str]) -> Vector:
        """The weight of each client's turns so far."""
        return np.array([state.get(f"{self.name}/{client}", [0])[-1] for client in ids])

    def _sums(self, state: State, ids: Sequence[str], width: int) -> Matrix:
        blank = np.zeros(width + 1)
        found = (state.get(f"{self.name}/{client}", blank) for client in ids)
        return np.array([sums if sums.shape == blank.shape else blank for sums in found])


def _means(sums: Matrix) -> Matrix:
    return ratio(sums[:, :-1], sums[:, -1:])


def within(prefix: str, state: State) -> State:
    """The part of a state that `prefixed` put there."""
    if not prefix:
        return state
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def prefixed(prefix: str, state: State) -> State:
    return {prefix + key: value for key, value in state.items()} if prefix else state
