"""A model-sized vector in few numbers, from which inner products can still be estimated."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

WIDEST = 1 << 17


def count_sketch(arrays: Iterable[NDArray[Any]], size: int, key: int) -> NDArray[np.float32]:
    """Wind `size` values round a ring whose length is a power of two, and add them up.

    Each gets a random sign, so that values which meet cancel on average. Without the `key`, nobody
    can craft a vector that hides from its sketch (Charikar et al., 2002).
    """
    width = _width(size)
    signs, shifts = _signs(key, size // width + 1)
    sketch, at = np.zeros(width, np.float32), 0
    for array in arrays:
        rest = array.reshape(-1)
        while rest.size:
            lap, start = divmod(at, width)
            part, rest = rest[: width - start], rest[width - start :]
            sketch[start : start + part.size] += part * signs[shifts[lap] + start :][: part.size]
            at += part.size
    return sketch


def unsketched(sketch: NDArray[np.float32], size: int, key: int) -> NDArray[np.float32]:
    """An estimate of the values, which is exact if the ring held them all. It may be narrowed."""
    width = _width(size)
    signs, shifts = _signs(key, size // width + 1)
    ring = np.resize(sketch, width)
    return np.concatenate([ring * signs[shift : shift + width] for shift in shifts])[:size]


def _width(size: int) -> int:
    return min(WIDEST, 1 << (size - 1).bit_length())


@lru_cache(maxsize=1)
def _signs(key: int, laps: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    rng = np.random.default_rng(key)
    return rng.choice(np.array([-1, 1], np.float32), 2 * WIDEST), rng.integers(WIDEST, size=laps)
