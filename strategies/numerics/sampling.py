"""Who trains in which round."""

from collections.abc import Sequence
from typing import TypeVar

from fedthorn.strategies.numerics.seeds import stream

T = TypeVar("T")


def sampled(pool: Sequence[T], count: int, seed: int, round_: int) -> list[T]:
    """A uniform sample that depends only on the seed and the round, in the pool's order."""
    chosen = stream(seed, "sampling", round_).choice(
        len(pool), min(count, len(pool)), replace=False
    )
    return [pool[at] for at in sorted(chosen)]
