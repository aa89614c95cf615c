"""A user's own app on a stand-in grid. As a script, it is killed in the middle of a round."""

import os
import random
import signal
import sys
from types import SimpleNamespace

import numpy as np
from flwr.app import MessageType, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM

from fedthorn import AnomalyGate, Defended, Thorn
from fedthorn.strategies.flower.wire import decode, encode
from tests.support import Grid, content, network

STRATEGIES = {
    "thorn": lambda **given: Thorn(fraction_train=0.75, **given),
    "adam": lambda **given: Defended(FedAdam(), "thorn", **given),
    "momentum": lambda **given: Defended(FedAvgM(server_momentum=0.9), "flame", **given),
    "gate": lambda **given: AnomalyGate(Thorn(**given)),
    "fedavg": lambda **given: Defended(FedAvg(), "fedavg", **given),
}


def trained(model, site, number):
    rng = np.random.default_rng([site, number])
    step = -3.0 if site == 0 else 0.2
    return {
        name: (array + step * (1 - array) + rng.normal(0, 0.02, array.shape)).astype(array.dtype)
        if "norm" not in name
        else array
        for name, array in model.items()
    }


def loss(model):
    return float(np.mean((model["out.weight"] - 1) ** 2))


def sites(first_node=100, named=True, before=lambda number: None):
    def answer(node, message):
        site, model = node - first_node, decode(message.content["arrays"])
        number = message.content["config"]["server-round"]
        before(number)
        if message.metadata.message_type == MessageType.TRAIN:
            return content(trained(model, site, number), train_loss=loss(model))
        metrics = {"num-examples": 10, "eval_acc": 1 / (1 + loss(model))}
        return RecordDict({"metrics": MetricRecord(metrics)})

    grid = Grid(range(first_node, first_node + 8), answer)
    if named:
        grid.get_nodes = lambda: [
            SimpleNamespace(node_id=node, name=f"site-{node - first_node}") for node in grid.nodes
        ]
    return grid


def train(strategy, rounds=4, **options):
    random.seed(0)
    return strategy.start(
        sites(**options),
        encode(network()),
        rounds,
        evaluate_fn=lambda _, arrays: MetricRecord({"loss": loss(decode(arrays))}),
    )


if __name__ == "__main__":
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    train(
        STRATEGIES[sys.argv[1]](out=sys.argv[2], resume=True, seed=1),
        before=lambda number: number == 3 and os.kill(os.getpid(), signal.SIGKILL),
    )
