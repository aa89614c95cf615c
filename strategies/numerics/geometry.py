"""Small pieces of maths that several defenses share."""

from collections.abc import Iterable
from math import ceil, floor

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.sorting_network import exchanges

NETWORK_ROWS = 2048  # for longer columns, a sorting network's plan grows too large
FEW_ROWS = 5  # so few exchanges are quick in NumPy, which saves a second of starting the compiler
COMPILED_VALUES = 1 << 17  # a smaller block is not worth a compiler's start


def ratio(top: ArrayLike, bottom: ArrayLike, otherwise: float = 0.0) -> Vector:
    """top / bottom, and `otherwise` where bottom is zero."""
    top, bottom = np.broadcast_arrays(np.asarray(top, float), np.asarray(bottom, float))
    result = np.full(top.shape, otherwise, dtype=float)
    np.divide(top, bottom, out=result, where=bottom != 0)
    return result


def typical(values: Vector) -> float:
    """The median; but of two the smaller, since their median is halfway to the lie."""
    return float(np.median(values) if len(values) > 2 else min(values, default=0))


def clip_factors(norms: Vector, bound: float) -> Vector:
    """Factors that scale each norm down to at most `bound`."""
    return ratio(np.minimum(norms, bound), norms, otherwise=1.0)


def cosines(gram: Matrix) -> Matrix:
    """Cosines from inner products. A zero vector has cosine 0 with everything."""
    norms = np.sqrt(np.maximum(np.diag(gram), 0))
    return np.clip(ratio(gram, np.outer(norms, norms)), -1, 1)


def squared_distances(gram: Matrix) -> Matrix:
    squares = np.diag(gram)
    return np.maximum(squares[:, None] + squares[None, :] - 2 * gram, 0)


def deviations(values: Vector) -> Vector:
    """(value - median) / standard deviation, and 0 where there is no spread."""
    # Two values are each exactly one deviation from their median, and neither is an outlier.
    spread = values.std() if len(values) > 2 and np.ptp(values) > 1e-12 else 0.0
    return ratio(values - np.median(values), spread)


def weight_distances(gram_with_base: Matrix) -> Matrix:
    """1 - cosine between the clients' full weights; the base is the last row and column."""
    gram = gram_with_base.copy()
    gram[-1, :] = gram[:, -1] = 0
    along_base = np.append(gram_with_base[-1, :-1], 0)
    gram += along_base[:, None] + along_base[None, :] + gram_with_base[-1, -1]
    distances = 1 - cosines(gram)
    np.fill_diagonal(distances, 0)
    return distances


def ranked(block: Matrix, ranks: Iterable[int]) -> Matrix:
    """These rows of the block, once each of its columns is sorted."""
    if len(block) <= FEW_ROWS:
        rows, ranks = list(block), tuple(ranks)
        for low, high in exchanges(len(rows), ranks).tolist():
            rows[low], rows[high] = (
                np.minimum(rows[low], rows[high]),
                np.maximum(rows[low], rows[high]),
            )
        return np.array([rows[rank] for rank in ranks])
    if len(block) <= NETWORK_ROWS and block.size >= COMPILED_VALUES:
        from fedthorn.strategies.numerics.compiled import ranked_by_network

        return ranked_by_network(block, tuple(ranks))
    columns = block.T.copy()  # NumPy's vectorised sort works only along the contiguous axis
    columns.sort()
    return columns.T[list(ranks)]


def quantiles(block: Matrix, *levels: float) -> list[Vector]:
    """Each column's quantiles, with linear interpolation, from one sort."""
    places = [level * (len(block) - 1) for level in levels]
    ranks = sorted({nearest(place) for place in places for nearest in (floor, ceil)})
    by_rank, found = dict(zip(ranks, ranked(block, ranks), strict=True)), []
    for place in places:
        below, fraction = by_rank[floor(place)], place % 1
        found.append(below + fraction * (by_rank[ceil(place)] - below) if fraction else below)
    return found


def fence(block: Matrix, mu: float) -> tuple[Vector, Vector]:
    """Each column's quartiles, moved outwards by mu x their distance."""
    q1, q3 = quantiles(block, 0.25, 0.75)
    margin = mu * (q3 - q1)
    return q1 - margin, q3 + margin


def outside(block: Matrix, low: Vector, high: Vector) -> NDArray[np.bool_]:
    return (block < low) | (block > high)


def flipped(block: Matrix, low: Vector, high: Vector) -> Matrix:
    """Negate the values outside a fence, in place."""
    if block.size < COMPILED_VALUES:
        # A product is several times faster than a choice, whose branches cannot be predicted.
        return np.multiply(block, 1 - 2 * outside(block, low, high).view(np.int8), out=block)
    from fedthorn.strategies.numerics.compiled import scale_by_side

    scale_by_side(block, low, high, np.array([1, -1], block.dtype))
    return block
