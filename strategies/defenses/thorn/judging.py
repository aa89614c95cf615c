"""From the signs to each client's score: one calibration, one memory and one limit."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedthorn.strategies.defenses.thorn.signs import SIGNS, Sign
from fedthorn.strategies.exemptions import LARGE
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import typical

# Among clients that differ, a sign's unit widens by their spread. It takes so many
# of them to trust that spread by half.
CLIENTS_FOR_HALF = 10
# One strange round must not keep a client out for long.
MOST_POINTS = 6


def points(values: Vector, sign: Sign) -> Vector:
    """How far above the median each value lies.

    The clients' spread is their interquartile range, mirrored from below the median, where
    attackers do not widen it.
    """
    median, n = np.median(values), len(values)
    low = np.median(np.sort(values)[: (n + 1) // 2])
    spread = 2 * (median - low) * np.sqrt(n / (n + CLIENTS_FOR_HALF))
    unit = sign.unit * np.hypot(1, (sign.fewest_clients / n) ** 2)
    return np.asarray(np.clip((values - median) / np.hypot(unit, spread), 0, MOST_POINTS))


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

    The limit gives way where it must, so that a majority always counts in full.
    """
    start = max(limit / 2, np.sort(scores)[len(scores) // 2])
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
