"""Labelled reference examples tell a site with most of a class from an attacker."""

import numpy as np

from fedthorn import Reference, Thorn
from tests.detectors.test_confidence import Network
from tests.strategies.test_unlike_sites import (
    TEST_X,
    TEST_Y,
    X,
    Y,
    federate,
    figures,
    sites_of,
    turns_out,
)


def strict(labels):
    """So strict that every lesson that stands out at all would be named."""
    reference = Reference(Network(), TEST_X, labels)
    return Thorn(reference=reference, lone=8, forget=None)


def test_a_site_with_nearly_all_of_a_class_is_kept_and_named_in_a_note():
    parts = np.array_split(np.flatnonzero(Y != 3), 3)
    threes = np.split(np.flatnonzero(Y == 3), [-12, -6])
    sites = [(X[rows], Y[rows]) for rows in map(np.concatenate, zip(parts, threes, strict=True))]
    with_labels, without = strict(TEST_Y), strict(None)
    recalls = [figures(federate(strategy, sites, 12))[1][3] for strategy in (with_labels, without)]
    assert recalls[0] > recalls[1] + 0.1
    assert turns_out(with_labels, "100") < 3 < turns_out(without, "100")
    assert any("most of a class" in note for r in with_labels.reports for note in r.notes)


def test_an_attacker_with_ordinary_data_is_not_needed():
    strategy = strict(TEST_Y)
    federate(strategy, sites_of("backdoor", 3))
    assert turns_out(strategy, "100") > 20
