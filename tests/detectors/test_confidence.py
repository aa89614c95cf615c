"""The gate with labelled reference examples, on real training."""

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from scipy.special import logit

from fedthorn import AnomalyGate, Reference
from tests.strategies.test_unlike_sites import TEST_X, TEST_Y, federate, first_model, sites_of


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, array in first_model().items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))

    def forward(self, x):
        return torch.relu(x @ self.w1 + self.b1) @ self.w2 + self.b2


def watched(sites, labels):
    reference = Reference(Network(), TEST_X, labels)
    gate = AnomalyGate(FedAvg(), on_alarm="log", reference=reference)
    federate(gate, sites, rounds=15)
    return [report.gate for report in gate.reports]


def test_labels_raise_the_score_of_a_node_that_hedges():
    sites = sites_of("iid", 8)
    x, y = sites[0]
    sites[0] = (x, np.where(np.arange(len(y)) % 20, y, (y + 1 + np.arange(len(y)) % 9) % 10))
    with_labels, without = (watched(sites, labels)[-1].node_scores for labels in (TEST_Y, None))
    added = {node: logit(with_labels[node]) - logit(without[node]) for node in without}
    assert added.pop("100") > max(1, *added.values())
    assert np.median(list(added.values())) == 0


@pytest.mark.parametrize("case", ["sole", "shifted"])
def test_they_raise_no_alarm_among_honest_sites(case):
    assert not any(finding.alarm for finding in watched(sites_of(case, 8), TEST_Y))
