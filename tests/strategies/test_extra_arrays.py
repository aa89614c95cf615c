"""A strategy that sends control variates beside the model. The oracle is the bare strategy."""

import numpy as np
import pytest
from flwr.app import MetricRecord, RecordDict
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private
from flwr.serverapp.strategy import FedAdam, FedAvg

from fedthorn import AnomalyGate, Defended, InputError
from fedthorn.strategies.flower.wire import decode, encode
from tests.strategies.federations import START, Sites
from tests.support import Grid, content

COUNTS = (50, 60, 70, 80, 90, 60, 70)
GOALS = [goal[0] for goal in Sites(COUNTS).goals]
WRAPPERS = [
    lambda strategy: Defended(strategy, "thorn(momentum=0)"),
    lambda strategy: Defended(strategy, "median"),
    lambda strategy: Defended(strategy, "clip+fedavg"),
    AnomalyGate,
]


def train(site, weights, control, forge=None):
    new = weights + 0.2 * (GOALS[site] - weights) - 0.1 * control
    return new, forge(weights - new) if forge and site == 0 else weights - new


def packing(kind):
    class Packing(kind):
        control = np.zeros_like(START["w"])

        def configure_train(self, server_round, arrays, config, grid):
            packed = encode({"control": self.control, **decode(arrays)})
            return super().configure_train(server_round, packed, config, grid)

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            model = dict(decode(arrays))
            self.control = model.pop("control")
            return encode(model), metrics

    return Packing(fraction_evaluate=0)


class Apart(FedAvg):
    """The clients return their controls in a record of their own."""

    control = np.zeros_like(START["w"])

    def aggregate_train(self, server_round, replies):
        controls = [reply.content.pop("controls")["control"].numpy() for reply in replies]
        self.control = np.mean(controls, axis=0)
        return super().aggregate_train(server_round, replies)


def run(strategy, forge=None):
    def answer(node, message):
        sent = decode(message.content["arrays"])
        new, control = train(node - 100, sent["w"], sent.get("control", 0), forge)
        if "control" in sent:
            return content({"control": control, "w": new}, COUNTS[node - 100])
        metrics = MetricRecord({"num-examples": COUNTS[node - 100]})
        records = {"arrays": encode({"w": new}), "controls": encode({"control": control})}
        return RecordDict({**records, "metrics": metrics})

    result = strategy.start(Grid(range(100, 107), answer), encode({"w": START["w"]}), 2)
    return decode(result.arrays)["w"], strategy.control


class Listed(legacy.FedAvg):
    def __init__(self, at):
        super().__init__(fraction_evaluate=0)
        self.at, self.control = at, np.zeros_like(START["w"])

    def configure_fit(self, server_round, parameters, client_manager):
        arrays = parameters_to_ndarrays(parameters)
        arrays.insert(self.at, self.control)
        return super().configure_fit(server_round, ndarrays_to_parameters(arrays), client_manager)

    def aggregate_fit(self, server_round, results, failures):
        parameters, metrics = super().aggregate_fit(server_round, results, failures)
        arrays = parameters_to_ndarrays(parameters)
        self.control = arrays.pop(self.at)
        return ndarrays_to_parameters(arrays), metrics


def run_legacy(strategy, forge=None):
    class Controlled(Sites):
        def fit(self, site, arrays):
            control = arrays.pop(strategy.at)
            arrays[0], control = train(site, arrays[0], control, forge)
            arrays.insert(strategy.at, control)
            return arrays, COUNTS[site], {}

    return Controlled(COUNTS).run_legacy(strategy, 2)[0], strategy.control


STRATEGIES = {
    "packed": (lambda: packing(FedAvg), run),
    "apart": (lambda: Apart(fraction_evaluate=0), run),
    "after-the-list": (lambda: Listed(2), run_legacy),
    "before-the-list": (lambda: Listed(0), run_legacy),
}
each_strategy = pytest.mark.parametrize(("make", "go"), STRATEGIES.values(), ids=list(STRATEGIES))


@pytest.mark.parametrize(("make", "go"), [*STRATEGIES.values(), (lambda: packing(FedAdam), run)])
def test_screened_honest_replies_give_the_bare_result(make, go):
    for wrapped in (Defended(make(), "fedavg"), Defended(make(), "cap+fedavg")):
        for ours, bare in zip(go(wrapped), go(make()), strict=True):
            np.testing.assert_allclose(ours, bare, atol=1e-9)


@each_strategy
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_it_learns_and_one_huge_control_steers_nothing(make, go, wrap):
    (model, control), (bare_model, bare_control) = go(wrap(make()), lambda c: c + 1e6), go(make())
    assert np.linalg.norm(model - bare_model) < 0.15 * np.linalg.norm(bare_model)
    assert np.linalg.norm(control - bare_control) < 0.4 * np.linalg.norm(bare_control)


@each_strategy
@pytest.mark.parametrize("forge", [lambda c: c * np.nan, lambda c: c[:1]], ids=["nan", "shape"])
def test_a_bad_control_costs_its_sender_the_turn(make, go, forge):
    strategy = Defended(make(), "fedavg")
    assert np.isfinite(go(strategy, forge)[1]).all()
    for report in strategy.reports:
        assert [(v.client, v.status) for v in report.excluded] == [("100", "invalid")]


@pytest.mark.parametrize("name", ["packed", "apart"])
def test_they_are_refused_inside_a_privacy_wrapper(name):
    inner = STRATEGIES[name][0]()
    with pytest.raises(InputError, match="'control' beside the model"):
        run(AnomalyGate(Private(inner, 1, 1, 7)))
    assert not inner.control.any()
