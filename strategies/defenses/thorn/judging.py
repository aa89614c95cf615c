"""From the signs to each client's score: one calibration, one memory and one limit."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedthorn.strategies.defenses.thorn.signs import SIGNS
from fedthorn.strategies.exemptions import LARGE
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import typical

# One strange round must not keep a client out for long.
MOST_POINTS = 6


def points(values: Matrix) -> Matrix:
    """How far above the median each client lies, in each of the `SIGNS`.

    A unit widens by the clients' interquartile range. That is mirrored from below the median, where
    attackers do not widen it.
    """
    median, n = np.median(values, axis=0), len(values)
    spread = 2 * (median - np.median(np.sort(values, axis=0)[: (n + 1) // 2], axis=0))
    units = [sign.unit * np.hypot(1, (sign.few / n) ** 2) for sign in SIGNS.values()]
    return np.asarray(np.clip((values - median) / np.hypot(units, spread), 0, MOST_POINTS))


def discounts(counts: Vector, lengths: Vector) -> Vector:
    """Up to 1. An unusual size makes a site differ, and a short update can do little."""
    sizes = counts / typical(counts)
    return np.asarray(np.sqrt(np.minimum(sizes, LARGE / sizes).clip(max=1)) * lengths.clip(max=1))


def remembered(
    now: Matrix, ids: Sequence[str], past: Mapping[str, Vector], memory: float
) -> Matrix:
    """A planted backdoor needs no more pushing, so a client's points must outlast the sign."""
    return np.maximum(now, [memory * past.get(client, 0 * now[0]) for client in ids])


def trust(scores: Vector, limit: float) -> Vector:
    """The share of its weight that each client keeps: all up to half the limit, none from there.

    The limit gives way where it must, so that over a third always count in full. If that were half,
    a large group of attackers would count as soon as one honest client looked odd too.
    """
    start = max(limit / 2, np.sort(scores)[len(scores) // 3])
    return np.asarray(np.clip(2 - scores / start, 0, 1))


def reason(counting: Vector, kept: float, limit: float) -> str:
    """`counting` has the client's points for each of the `SIGNS`, as they count against it."""
    score, finding = np.linalg.norm(counting), list(SIGNS.values())[counting.argmax()].finding
    if not kept:
        return f"its updates {finding}: the score of {score:.2f} is over the limit of {limit:g}"
    told = f"its score of {score:.2f} is within the limit of {limit:g}"
    if score > limit:
        told = f"its score of {score:.2f} is over the limit of {limit:g}, but many others' are high"
    return (
        told
        if kept == 1
        else f"{told}; it keeps {kept:.0%} of its weight, as its updates {finding}"
    )
