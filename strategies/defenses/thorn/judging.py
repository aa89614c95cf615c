"""From the signs to each client's score: one calibration, one memory and one limit."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedthorn.strategies.defenses.thorn.signs import SIGNS
from fedthorn.strategies.exemptions import LARGE
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import ratio, typical

# A sign's usual spread counts as much as the spread among so many of the round's clients.
PRIOR_CLIENTS = 30
# So many spreads make one point of a score.
SPREADS_PER_POINT = 5
# One strange round must not keep a client out for long.
MOST_POINTS = 6


def points(values: Vector, spread: float) -> Vector:
    """How far above the median each value lies.

    The round's own spread is taken below the median, where attackers do not widen it.
    """
    (low, median), n = np.quantile(values, [0.25, 0.5]), len(values)
    pooled = np.sqrt((n * (median - low) ** 2 + PRIOR_CLIENTS * spread**2) / (n + PRIOR_CLIENTS))
    return np.clip((values - median) / (SPREADS_PER_POINT * pooled), 0, MOST_POINTS)


def discounts(counts: Vector, lengths: Vector) -> Vector:
    """Up to 1. An unusual size makes a site differ, and a short update can do little."""
    sizes, shortness = counts / typical(counts), ratio(lengths, np.median(lengths), otherwise=1)
    return np.sqrt(np.minimum(sizes, LARGE / sizes).clip(max=1)) * shortness.clip(max=1)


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
    return np.clip(2 - scores / start, 0, 1)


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
