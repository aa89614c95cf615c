"""Turning each round's updates into the run's history, before the replies are let go."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedthorn.runs.history import Span, narrowed
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.numerics.count_sketch import WIDEST, count_sketch
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.strategies.numerics.threads import in_order

if TYPE_CHECKING:
    from fedthorn.strategies.flower.defended import Defended

# The most values of one round that are held at once, however many clients reply.
MOST_VALUES = 1 << 23


class Witness:
    """Sees a strategy's valid updates, unless it has a privacy wrapper: they have no noise yet."""

    def __init__(self, strategy: "Defended") -> None:
        self.strategy = strategy
        self._seen: Span | None = None
        self.budget = 0.0 if strategy.wrapped.is_private else strategy.history_mb * 1e6
        strategy.witness = self._see if self.budget else None

    def take(self, number: int) -> Span | None:
        """What the round that has just ended adds to the history."""
        seen, self._seen = self._seen, None
        return seen and replace(seen, first=number, last=number)

    def _see(self, updates: Updates) -> None:
        if not len(updates):
            return
        key = int(stream(self.strategy.seed, "history").integers(2**63))
        width = min(WIDEST, 1 << (MOST_VALUES // len(updates)).bit_length() - 1)
        sums = np.stack(list(in_order(partial(_direction, updates, key, width), updates.models)))
        turns = np.ones(len(updates), np.int64)
        self._seen = Span(0, 0, updates.ids, sums, turns, list(updates.layout.parameters), key)


@np.errstate(over="ignore", invalid="ignore")
def _direction(updates: Updates, key: int, width: int, model: Model) -> NDArray[np.float32]:
    steps = (np.subtract(model[n], updates.base[n], dtype="f4") for n in updates.layout.parameters)
    sketch = count_sketch(steps, updates.size, key)
    length = np.float32(np.sqrt(np.einsum("i,i", sketch, sketch, dtype=float)))
    unit = np.divide(sketch, length, out=sketch) if 0 < length < np.inf else np.zeros_like(sketch)
    return narrowed(unit, width) if width < len(unit) else unit
