"""The gate with labelled reference examples, on real training."""

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg

from fedthorn import AnomalyGate, Reference, load_detector
from fedthorn.detectors.gate.predictors import Linear
from fedthorn.detectors.gate.training.evaluation import gate_scores
from fedthorn.detectors.gate.training.tables import Table
from fedthorn.workflows.collect import write_tables
from tests.strategies.test_unlike_sites import TEST_X, TEST_Y, federate, first_model, sites_of
from tests.support import run_here


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, array in first_model().items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))

    def forward(self, x):
        return torch.relu(x @ self.w1 + self.b1) @ self.w2 + self.b2


def always(log_odds):
    """The shipped detector with a classifier that ignores the updates."""
    shipped = load_detector()
    blind = Linear(weights=[0] * len(shipped.names), bias=log_odds)
    return shipped.model_copy(update={"predictor": blind})


def suspects(sites, labels=TEST_Y, detector="default", rounds=15, **options):
    reference = Reference(Network(), TEST_X, labels)
    gate = AnomalyGate(FedAvg(), detector, on_alarm="log", reference=reference)
    federate(gate, sites, rounds, **options)
    return [report.gate.suspects for report in gate.reports]


def with_wrong_labels(every):
    sites = sites_of("iid", 8)
    x, y = sites[0]
    sites[0] = (x, np.where(np.arange(len(y)) % every, y, (y + 1 + np.arange(len(y)) % 9) % 10))
    return sites


def test_they_alone_can_name_a_node_with_wrong_labels():
    assert suspects(with_wrong_labels(1), TEST_Y, always(0))[-1] == ("100",)
    assert not any(suspects(with_wrong_labels(1), None, always(0)))


@pytest.mark.parametrize("case", ["iid", "sole", "shifted"])
def test_they_raise_no_alarm_among_honest_sites(case):
    assert not any(suspects(sites_of(case, 8)))


def test_they_clear_a_shifted_site_that_the_classifier_suspects():
    assert "100" in suspects(sites_of("shifted", 8), None, always(9))[-1]
    assert suspects(sites_of("shifted", 8), TEST_Y, always(9))[-1] == ()


@pytest.mark.parametrize("factor", [-1, 8, 1e30], ids=["backwards", "long", "overflowing"])
def test_they_do_not_clear_a_node_that_turns_crude(factor):
    def forge(number, base, model, count):
        times = factor if number == 10 else 1
        return {name: base[name] + times * (model[name] - base[name]) for name in base}, count

    found = suspects(sites_of("iid", 8), TEST_Y, always(9), rounds=10, forge=forge)
    assert found[-2:] == [(), ("100",)]


@pytest.mark.parametrize("claim", [175, 1])
def test_they_do_not_clear_wrong_labels_that_few_steps_leave_faint(claim):
    def forge(number, base, model, count):
        return model, claim

    assert suspects(with_wrong_labels(10), TEST_Y, always(9), forge=forge)[-1] == ("100",)


def test_a_collection_gives_the_scores_that_the_gate_gave(tmp_path):
    settings = {"clients": 6, "partition": "iid", "rounds": 4, "defense": "fedavg"}
    settings |= {"attack": "label-flip", "poison_rate": 0.1, "reference": 100}
    run = run_here(tmp_path / "run", gate="default", save_sketches=True, **settings)
    write_tables(tmp_path)
    table, detector = Table.read([tmp_path], "peer"), load_detector()
    live = [score for record in run.records() for score in record["gate"]["node_scores"].values()]
    np.testing.assert_allclose(gate_scores(detector, table), live, atol=2e-3)
    assert np.abs(gate_scores(detector, table.without_reference()) - live).max() > 0.1
