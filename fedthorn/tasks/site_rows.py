"""The rows on which one client's own figures are measured, and those on which it trains alone."""

import numpy as np

from fedthorn.data.examples import Examples, Rows
from fedthorn.data.partitions import ODD_SITE
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.federated_data import Data

# Of a made-up client, so that measuring hundreds of them takes no time.
_MOST_ROWS = 1000


def seen_test_set(data: Data, client: int) -> Examples:
    """The whole test set, as this client's equipment would record it."""
    return data.odd_test if data.odd_test and client == ODD_SITE else data.test


def own_test_rows(data: Data, client: int) -> Rows:
    """Positions in the test set: the site's own rows, if the data says whose each row is."""
    share, test = data.shares[client], data.rows.test
    if data.sites:
        return np.flatnonzero(np.isin(data.sites.numbers[test], data.sites.numbers[share[:1]]))
    if len(share) == len(data.rows.train):
        return np.arange(len(test))
    return _in_the_same_mix(data, client)


def all_own_rows(data: Data, client: int) -> Rows:
    """By itself, a real site would also have the rows that it lent to the server."""
    share, lent = data.shares[client], data.rows.root
    if not data.sites or data.config.samples_per_client:
        return share
    is_own = np.isin(data.sites.numbers[lent], data.sites.numbers[share[:1]])
    return np.concatenate([share, lent[is_own]])


def _in_the_same_mix(data: Data, client: int) -> Rows:
    """A made-up client differs from the others only in its mix of labels.

    So its rows are as many test rows as can be had in that mix. Other clients' rows overlap them.
    """
    share, test = data.shares[client], data.rows.test
    strata = task_of(data.config).target.strata(data.everything.labels[np.r_[share, test]])
    own, tested = np.split(strata, [len(share)])
    wanted, there = (np.bincount(part, minlength=strata.max() + 1) for part in (own, tested))
    common = np.flatnonzero((wanted > 0) & (there > 0))
    if not len(common):
        return common
    scale = min((there[common] / wanted[common]).min(), _MOST_ROWS / wanted[common].sum())
    order = stream(data.config.seed, "own test rows", client).permutation(len(test))
    parts = [order[tested[order] == label][: round(scale * wanted[label])] for label in common]
    return np.sort(np.concatenate(parts))
