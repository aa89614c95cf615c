"""How each update departs from its peers', coordinate by coordinate."""

import math
from typing import NamedTuple

import numpy as np

from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.numerics.arrays import Mask, Matrix, Vector
from fedthorn.strategies.numerics.geometry import quantiles, quantiles_with, ratio

QUARTILES = (0.25, 0.5, 0.75)
CLAMP = 3


class Measures(NamedTuple):
    """For each client. `distance` is the mean square of its clamped residuals."""

    peak: Vector
    kurtosis: Vector
    cosine: Vector
    distance: Vector


def measures(updates: Updates, peers: Mask) -> Measures:
    """The logs of the largest residual and of their kurtosis, and the cosine to the median.

    Updates are scaled to norm 1. Residuals are taken from the median of `peers`, in their IQRs.
    """
    from fedthorn.strategies.numerics.compiled import residual_sums

    # A tenth of a unit update's typical value, for coordinates that nearly nobody moves.
    floor = 0.1 / math.sqrt(updates.size)

    def sums_of(rows: Matrix, q1: Matrix, median: Matrix, q3: Matrix) -> Matrix:
        centres, scales = np.atleast_2d(median, 1 / (q3 - q1 + floor))
        found = residual_sums(rows, centres, scales, CLAMP**2)
        return np.vstack([rows.max(axis=1), found])

    def sums(_: slice, block: Matrix) -> Matrix:
        inside, outside = np.split(block, [peers.sum()])
        if not len(outside):
            return sums_of(inside, *quantiles(inside, *QUARTILES))
        # Residuals from quartiles that one had no part in are larger, so an honest client that was
        # once left out would never return. Each such client therefore takes the place of one peer.
        found = quantiles_with(inside[1:], np.vstack([inside[:1], outside]), *QUARTILES)
        shared, own = (rows[0] for rows in found), (rows[1:] for rows in found)
        return np.hstack([sums_of(inside, *shared), sums_of(outside, *own)])

    order = sorted(range(len(updates)), key=lambda row: (not peers[row], updates.ids[row]))
    unit = updates.take(order).rounded().scaled(ratio(1, updates.norms[order]))
    by_block = np.array(unit.each(sums))[:, :, np.argsort(order)]
    peak, (_, second, fourth, along, length) = by_block[:, 0].max(axis=0), by_block.sum(axis=0)
    # Residuals that are mere rounding count as none.
    kurtosis = ratio(unit.size * fourth, np.where(second > 1e-12, second**2, 0), otherwise=1)
    return Measures(
        np.log(np.maximum(peak, 1)) / 2,
        np.log(kurtosis),
        ratio(along, length**0.5),
        second / unit.size,
    )
