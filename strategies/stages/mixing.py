"""Rows that blend several clients' updates."""

from collections.abc import Sequence
from dataclasses import replace

from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.numerics.arrays import Mask
from fedthorn.strategies.numerics.linear import Blend


def mixed(updates: Updates, members: Mask, ids: Sequence[str]) -> Updates:
    """A row for each row of `members`, with the plain mean of their updates and of their counts."""
    weights = members / members.sum(axis=1, keepdims=True)
    rows = replace(updates, ids=tuple(ids), counts=weights @ updates.counts)
    return rows.map(Blend(weights))
