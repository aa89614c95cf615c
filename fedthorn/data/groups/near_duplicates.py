"""Finding rows that are more alike than independent rows would be. The time is near linear.

Each finder gives links: for every row, the number of a row that it goes with, or its own.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.examples import Embeddings, Rows
from fedthorn.strategies.numerics.threads import in_order

# Whether each row and its partner, in a cluster with so many others, are too alike for chance.
Judge = Callable[[Rows, Rows, Rows], NDArray[np.bool_]]

# How often independent data may get any link at all.
FALSE_LINKS = 0.01
# Near copies are at most this share as far apart as they are from the next row.
GAP, PLAIN_GAP = 0.85, 0.5
_NEAREST, _MOST_DIMENSIONS = 128, 16
_DISTANCES, _SMALLEST_LEAF, _TRIAL_LEAVES, _MOST_TREES = 1 << 23, 256, 64, 8
_SAMPLE, _CACHED_VALUES = 50_000, 1 << 15


def joined(*links: Rows) -> Rows:
    """For each row, the first of all that any chain of links reaches."""
    rows = np.arange(len(links[0]))
    ends = np.hstack([np.stack([rows, to])[:, to != rows] for to in links])
    if not ends.size:
        return rows
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(rows),) * 2)
    return firsts(csgraph.connected_components(graph, directed=False)[1])


def firsts(values: NDArray[Any]) -> Rows:
    """For each value, where it first comes."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])


def row_digests(points: Embeddings) -> NDArray[np.uint64]:
    digests = np.zeros(len(points), np.uint64)
    for column in points.view(np.uint32).T:
        digests = (digests ^ column) * np.uint64(0x9E3779B97F4A7C15)
        digests ^= digests >> np.uint64(29)
    return digests


class Chance:
    """A `Judge` for a table, whose rows may well agree by chance in columns of few values."""

    def __init__(self, inputs: Embeddings) -> None:
        self.inputs = inputs

    def __call__(self, rows: Rows, partners: Rows, others: Rows) -> NDArray[np.bool_]:
        expected = np.full(len(rows), float(len(self.inputs)))
        if len(rows):
            pairs = np.sort(np.stack([self.inputs[rows].T, self.inputs[partners].T]), axis=0)
            for column, low, high in zip(self._sorted, *pairs, strict=True):
                between = column.searchsorted(high, "right") - column.searchsorted(low)
                expected *= (between + 1) / (len(column) + 1)
        return expected < FALSE_LINKS * others

    @cached_property
    def _sorted(self) -> Embeddings:
        return np.sort(self.inputs[:: 1 + len(self.inputs) // _SAMPLE].T.copy())


def copies(points: Embeddings, judge: Judge | None) -> Rows:
    links, rows = firsts(row_digests(points)), np.arange(len(points))
    if judge:
        later = rows[links != rows]
        by_chance = later[~judge(later, links[later], np.bincount(links)[links[later]] - 1)]
        links[by_chance] = by_chance
    return links


def near_copies(points: Embeddings, largest: Rows, judge: Judge | None, confirm: bool) -> Rows:
    """Small clusters with a wide gap around them, of at most `largest` rows for each row.

    Rows are compared within the leaves of random projection trees, until a tree adds little.
    A leaf may cut a few rows off a crowd, such as a category, and those look like a cluster in it.
    So `confirm` checks each cluster against the rest of the data.
    """
    count, rng = len(points), np.random.default_rng(0)
    found, size = np.arange(count), max(_SMALLEST_LEAF, _DISTANCES // max(1, count))

    def linked(leaves: list[Rows]) -> Rows:
        links, leaf_of = np.tile(np.arange(count), (3, 1)), np.full(count, -1)
        for number, leaf in enumerate(leaves):
            leaf_of[leaf] = number
        of_leaves = in_order(partial(_clusters, points, largest), leaves, 8 * len(leaves[0]) ** 2)
        rows, *clusters = map(np.hstack, zip(*of_leaves, strict=True))
        for own, partners, others, reach in zip(links, *clusters, strict=True):
            kept = judge(rows, partners, others) if judge else np.ones(len(rows), bool)
            if confirm and count > size:
                kept[kept] = _isolated(
                    points, leaf_of, rows[kept], reach[kept], rng.permutation(count)
                )
            own[rows[kept]] = partners[kept]
        return joined(*links)

    for tree in range(_MOST_TREES if count > 8 else 0):
        leaves = list(_leaves(points, np.arange(count), size, rng))
        trial = leaves[:: len(leaves) // _TRIAL_LEAVES or 1]
        if not tree and len(trial) < len(leaves) and (linked(trial) == found).all():
            break
        before, found = found, joined(found, linked(leaves))
        if len(leaves) == 1 or np.count_nonzero(found != before) <= count // 2000:
            break
    return found


def _isolated(
    points: Embeddings, leaf_of: Rows, rows: Rows, reach: NDArray[np.float64], order: Rows
) -> NDArray[np.bool_]:
    """Whether no row of another leaf lies within each one's squared `reach`.

    Rows are tried in this `order`, for about as many distances as a tree takes. A crowd shows soon.
    """
    left, budget = np.arange(len(rows)), max(_DISTANCES, _SMALLEST_LEAF * len(points))
    while len(left) and len(order) and budget > 0:
        tried, order = np.split(order, [1 + _DISTANCES // 16 // len(left)])
        centre = points[tried].mean(axis=0, dtype=np.float64)
        own, others = points[rows[left]] - centre, points[tried] - centre
        squares = own @ (-2 * others.T)
        squares += np.square(others).sum(axis=1)
        is_near = squares <= (reach[left] - np.square(own).sum(axis=1))[:, None]
        left = left[~(is_near & (leaf_of[rows[left], None] != leaf_of[tried])).any(axis=1)]
        budget -= squares.size
    return np.isin(np.arange(len(rows)), left)


def _leaves(points: Embeddings, rows: Rows, size: int, rng: np.random.Generator) -> Iterator[Rows]:
    if len(rows) <= size:
        yield np.sort(rows)
        return
    direction = rng.standard_normal(8, np.float32) @ np.subtract(*points[rng.choice(rows, (2, 8))])
    order = np.argpartition(points.take(rows, axis=0) @ direction, len(rows) // 2)
    for half in np.split(rows[order], [len(rows) // 2]):
        yield from _leaves(points, half, size, rng)


def _clusters(points: Embeddings, largest: Rows, leaf: Rows) -> tuple[NDArray[Any], ...]:
    """The rows that are in a cluster, the first other row of each one's, how many others it has,
    and the squared distance up to which no further row should lie.

    The last three are for a row's narrowest, clearest and widest cluster. Plain gaps go first.

    Among independent points in d dimensions, the m-th neighbour is r times as far as the next, or
    nearer, with the probability r^(m d). Benjamini and Hochberg's rule says which is too rare.
    """
    squares, nearest = _squared_distances(points[leaf])
    others = np.arange(1, nearest.shape[1])
    middle, last = np.log(nearest[:, [len(others) // 2, -1]]).T / 2
    doubling = max(float(np.median(last - middle)), 1e-9)
    dimensions = min(np.log(2) / doubling, points.shape[1], _MOST_DIMENSIONS)
    limits = np.log(FALSE_LINKS * np.arange(1, len(leaf) + 1) / len(points))
    # Few rows have a gap that could pass the laxest limit, and only those are worked out.
    needed = np.minimum((limits[-1] - np.log(2 * others**2)) / (others * dimensions), np.log(GAP))
    some = np.flatnonzero((nearest[:, :-1] <= 1.001 * np.exp(2 * needed) * nearest[:, 1:]).any(1))
    gaps = -np.diff(np.log(nearest[some]) / 2)
    chances = others * dimensions * gaps + np.log(2 * others**2)
    chances[(gaps > np.log(GAP)) | (others >= largest[leaf[some], None])] = 0
    limits = limits[: len(some)]
    is_rare = chances <= limits[np.sort(chances.min(axis=1)) <= limits].max(initial=-np.inf)
    rows = np.flatnonzero(is_rare.any(axis=1))
    is_plain = is_rare[rows] & (gaps[rows] < np.log(PLAIN_GAP))
    counted = np.where(is_plain.any(axis=1, keepdims=True), is_plain, is_rare[rows])
    clearest = (chances[rows] * counted).argmin(axis=1)
    widest = np.maximum(clearest, (is_plain * (others - 1)).max(axis=1))
    ends = np.stack([counted.argmax(axis=1), clearest, widest])
    rows = some[rows]
    partners = (squares[rows] <= nearest[rows, ends][..., None]).argmax(axis=-1)
    reach = np.minimum(nearest[rows, ends] / PLAIN_GAP**2, nearest[rows, ends + 1] * GAP**2)
    return leaf[rows], leaf[partners], ends + 1, reach


def _squared_distances(points: Embeddings) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Between all rows, and from each to its nearest, in order and above rounding's noise."""
    centred = points - points.mean(axis=0, dtype=np.float64)
    norms = np.square(centred).sum(axis=1)
    squares, kept = centred @ (-2 * centred.T), min(_NEAREST, len(points) - 1)
    np.fill_diagonal(squares, np.inf)
    nearest, step = np.empty((len(points), kept)), _CACHED_VALUES // len(points)
    for rows in (slice(start, start + step) for start in range(0, len(points), step)):
        squares[rows] += norms
        squares[rows] += norms[rows, None]
        nearest[rows] = np.partition(squares[rows], kept)[:, :kept]
    nearest.sort()
    return squares, nearest.clip(min=1e-10 * norms.mean() + 1e-30, out=nearest)


def steady_columns(inputs: Embeddings, labels: NDArray[np.int64]) -> Rows:
    """Visits that differ, but agree in a person's lasting traits, and mostly in their label.

    The traits are the columns in which nearly all pairs agree that agree too much for chance.
    """
    rows, sample = np.arange(len(inputs)), inputs[:: 1 + len(inputs) // _SAMPLE]
    agreement = np.array([_agreement(column) for column in sample.T])
    enough = np.log(10 * len(inputs))
    repeating = np.flatnonzero(agreement * len(inputs) > 0.5)
    surprises = -np.log(agreement.clip(min=1e-12))
    for seed in repeating[np.argsort(agreement[repeating], kind="stable")][:4]:
        ordered = sample[np.argsort(sample[:, seed], kind="stable")]
        agrees = ordered[1:] == ordered[:-1]
        agrees = agrees[agrees[:, seed] & (agrees @ surprises > enough) & ~agrees.all(axis=1)]
        traits = agrees.mean(axis=0) > 0.8 if len(agrees) >= 20 else np.zeros(len(agreement), bool)
        if surprises[traits].sum() <= enough:
            continue
        links = firsts(row_digests(np.ascontiguousarray(inputs[:, traits])))
        later = rows[links != rows]
        same_label = np.mean(labels[later] == labels[links[later]])
        if 4 * len(later) > len(rows) and 2 * same_label > 1 + _agreement(labels):
            return links
    return rows


def _agreement(values: NDArray[Any]) -> float:
    """The share of all pairs that hold the same value."""
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1)) / max(1, len(values) * (len(values) - 1))
