"""Rows that are not independent of each other form a group, which no split may part.

Groups are given as the number of the first row of each row's group.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.cache import cached
from fedthorn.data.examples import NO_ID, Embeddings, Labels, RawData, Rows
from fedthorn.data.groups import near_duplicates

# Raise it whenever the same data would get other groups.
_FINDING = 1
# A larger group would be a tenth of the server's examples by itself.
LARGE_GROUP = 50


def groups_in(raw: RawData, strata: Labels, group_column: str, confirm: bool) -> Rows:
    def found() -> Rows:
        group_ids = raw.group_ids(group_column)
        table = raw.inputs if raw.has_columns else None
        also = [] if raw.originals is None else [raw.originals]
        ids = group_ids.of_row if group_ids else None
        return find_groups(raw.embed(raw.inputs), strata, ids, table, also, confirm)

    if raw.groups is not None:
        return raw.groups
    return np.asarray(cached([_FINDING, raw.version, group_column, confirm], found, shelf="groups"))


def repeated_in(other: RawData, raw: RawData, confirm: bool) -> NDArray[np.bool_]:
    """Which of the rows of `raw` have a copy or a near copy in the `other`."""

    def found() -> NDArray[np.bool_]:
        embeddings = np.vstack([raw.embed(part.inputs) for part in (raw, other)])
        table = np.vstack([raw.inputs, other.inputs]) if raw.has_columns else None
        labels = near_duplicates.firsts(np.concatenate([*map(_class_names, (raw, other))]))
        group = find_groups(embeddings, labels, None, table, confirm=confirm)
        return np.isin(group[: len(raw.labels)], group[len(raw.labels) :])

    key = [_FINDING, raw.version, other.version, confirm]
    return np.asarray(cached(key, found, shelf="groups"))


def _class_names(raw: RawData) -> NDArray[np.str_]:
    """All alike where the labels are no positions in a list."""
    is_position = raw.labels.dtype.kind == "i"
    return np.array(raw.classes)[raw.labels] if is_position else np.full(len(raw.labels), "")


def exact_copies(raw: RawData) -> Rows:
    if raw.originals is not None:
        return raw.originals
    first_copy: dict[object, int] = {}
    keys = (
        " ".join(item.casefold().split())
        if isinstance(item, str)
        else hashlib.blake2b(item.tobytes(), digest_size=16).digest()
        for item in raw.inputs
    )
    return np.array([first_copy.setdefault(key, row) for row, key in enumerate(keys)])


def find_groups(
    embeddings: Embeddings,
    labels: Labels,
    group_ids: NDArray[np.uint64] | None,
    table: Embeddings | None = None,
    also: Sequence[Rows] = (),
    confirm: bool = True,
) -> Rows:
    """One person's rows, copies and near copies. `table` holds the rows, if they have columns.

    Rows that chain a large part of the data together are common cases, and no relatives.
    """
    rows, judge = np.arange(len(labels)), None if table is None else near_duplicates.Chance(table)
    exact = [near_duplicates.copies(embeddings if table is None else table, judge), *also]
    if group_ids is None:
        found, steps = near_duplicates.joined(*exact), []
    else:
        found, steps = np.where(group_ids == NO_ID, rows, near_duplicates.firsts(group_ids)), exact
    # A cluster that holds much of a class is that class.
    largest = np.bincount(labels)[labels] // 4
    steps.append(near_duplicates.near_copies(embeddings, largest, judge, confirm))
    if table is not None and group_ids is None:
        steps.append(near_duplicates.steady_columns(table, labels))
    for links in steps:
        wider = near_duplicates.joined(found, links)
        is_chain = np.bincount(wider) > max(len(rows) // 5, 2 * np.bincount(found).max())
        found = np.where(is_chain[wider], found, wider)
    return found


def hold_out(
    group: Rows, labels: Labels, fraction: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Which rows are for testing: that share of the groups of each class."""
    heads = np.flatnonzero(group == np.arange(len(group)))

    def some_of(members: Rows) -> Rows:
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        return rng.permutation(members)[:count]

    held = np.concatenate([some_of(heads[labels[heads] == label]) for label in np.unique(labels)])
    if not len(held) and (labels != labels[group]).any():  # a few large ones, of mixed classes
        held = some_of(heads)
    return np.isin(group, held)


def draw_groups(shuffled: Rows, group: Rows) -> Rows:
    """Whole groups, each at the place of its lowest row, so that size gives none a better chance.

    Large groups come last.
    """
    ascending = np.argsort(shuffled)
    lowest = near_duplicates.firsts(group[shuffled[ascending]])
    place = np.empty(len(shuffled), np.intp)
    place[ascending] = ascending[lowest]
    return shuffled[np.lexsort((place, np.bincount(place)[place] > LARGE_GROUP))]


def keep_together(ordered: Rows, group: Rows) -> Rows:
    """The same order, but each group follows its first row at once."""
    return ordered[np.argsort(near_duplicates.firsts(group[ordered]), kind="stable")]


def round_up_to_groups(ordered: Rows, group: Rows, count: int) -> int:
    """How many rows of an order by groups hold the whole groups of the first `count`."""
    return int(np.isin(group[ordered], group[ordered[:count]]).sum())


def second_half(group: Rows, labels: Labels) -> NDArray[np.bool_]:
    """Every other group of each class. A class that would lie in one half is parted by rows."""
    heads, sizes = np.unique(group, return_counts=True)
    is_second = np.isin(group, heads[np.lexsort((sizes, labels[heads]))][1::2])
    for label in np.unique(labels):
        if len(np.unique(is_second[rows := np.flatnonzero(labels == label)])) == 1:
            is_second[rows] = np.arange(len(rows)) % 2
    return is_second


def grouping_note(group: Rows) -> list[str]:
    sizes = np.bincount(group)
    if not (related := sizes[sizes > 1]).size:
        return []
    return [
        f"{related.sum():,} examples in {len(related):,} group(s) share an id, or are copies or "
        "near copies. Each group stays on one side of every split."
    ]
