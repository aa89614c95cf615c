"""The plan of a sorting network: which rows to compare, and in what order."""

from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray


@lru_cache(maxsize=32)
def exchanges(rows: int, ranks: tuple[int, ...]) -> NDArray[np.uintp]:
    """Batcher's odd-even merge sort, less the exchanges that cannot affect these ranks."""
    needed, kept = set(ranks), []
    for pair in reversed(_sorting(1 << (rows - 1).bit_length())):
        if pair[1] < rows and not needed.isdisjoint(pair):
            needed.update(pair)
            kept.append(pair)
    return np.array(kept[::-1], dtype=np.uintp).reshape(-1, 2)


@cache
def _sorting(rows: int) -> list[tuple[int, int]]:
    """For a power of two. One half is sorted before the other is touched, so it stays in cache."""
    if rows < 2:
        return []
    half = rows // 2
    pairs = [(low + start, high + start) for start in (0, half) for low, high in _sorting(half)]
    for gap in (half >> shift for shift in range(half.bit_length())):
        for start in range(gap % half, rows - gap, 2 * gap):
            pairs += [(low, low + gap) for low in range(start, start + gap)]
    return pairs
