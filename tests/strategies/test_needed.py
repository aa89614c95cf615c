"""Labelled reference examples tell a site with most of a class from an attacker."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from fedthorn import Reference
from fedthorn.strategies.core.validation import Submission, receive
from fedthorn.strategies.defenses.thorn.needed import worth
from tests.detectors.test_confidence import Network
from tests.strategies.test_unlike_sites import TEST_X, TEST_Y, federate, local_training, sites_of

FIRST = np.array([True, False, False])


@pytest.mark.parametrize(("case", "expected"), [("sole", True), ("backdoor", False)])
def test_a_site_is_needed_if_a_class_suffers_without_it(case, expected):
    sites, rng = sites_of(case, 3), np.random.default_rng(0)
    base = federate(FedAvg(), sites[1:], rounds=5)
    sent = [
        Submission(str(number), local_training(base, x, y, rng), len(y))
        for number, (x, y) in enumerate(sites)
    ]
    updates = receive(base, None, sent).updates
    is_needed, is_useful = worth(updates, FIRST, Reference(Network(), TEST_X, TEST_Y))
    assert is_needed.tolist() == is_useful.tolist() == [expected, False, False]
    assert not np.any(worth(updates, FIRST, Reference(Network(), TEST_X)))
