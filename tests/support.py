"""What tests of every folder share: commands, made-up models, and stand-ins for Flower's
transport. tests/server_app and tests/deploy use the real transport."""

import csv
import random
import time
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from typer.testing import CliRunner

from fedthorn.cli.main import app
from fedthorn.client_app.app import app as client_app
from fedthorn.launch.flower_internals import give_id
from fedthorn.launch.resolve import resolve
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.resuming import check_usable
from fedthorn.server_app.engines.local.nodes import local_clients
from fedthorn.server_app.experiment import run_experiment
from fedthorn.strategies.flower.wire import decode, encode

ROOT = Path(__file__).parent.parent
SMALL_BERT = "hf:google/bert_uncased_L-2_H-128_A-2"
OLD = ROOT / "tests/samples/format-1"
TINY = {
    "model": "tiny:build",
    "plugin-dir": str(OLD),
    "clients": 5,
    "partition": "iid",
    "samples-per-client": 48,
    "test-samples": 100,
    "local-epochs": 1,
    "learning-rate": 0.2,
    "device": "cpu",
}


def typed(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def fedthorn(*arguments):
    """A command's output. Its errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return " ".join(result.output.split())


def network(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"conv.weight": (4, 3), "conv.bias": (4,), "out.weight": (3, 4), "out.bias": (3,)}
    return {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()} | {
        "norm.running_mean": np.zeros(4, "float32"),
        "norm.running_var": np.ones(4, "float32"),
        "norm.num_batches_tracked": np.array(3),
    }


def trained(base, count, seed=1, noise=0.05):
    """Models that all moved the same way, each with its own noise."""
    rng = np.random.default_rng(seed)
    drift = {name: rng.normal(0, 0.1, array.shape) for name, array in base.items()}

    def moved(name, array):
        if array.dtype.kind != "f":
            return np.array(array + 1)
        return (array + drift[name] + rng.normal(0, noise, array.shape)).astype(array.dtype)

    return [{name: moved(name, array) for name, array in base.items()} for _ in range(count)]


def server_training(base):
    return trained(base, 1)[0]


def assert_same_model(actual, expected, atol=0):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=atol, err_msg=name)


def content(model, count=10, **metrics):
    record = MetricRecord({"num-examples": count, **metrics})
    return RecordDict({"arrays": encode(model), "metrics": record})


class Grid:
    """`answer(node, message)` gives a node's content or error, or None for silence."""

    def __init__(self, nodes, answer):
        self.nodes, self.answer = list(nodes), answer

    def get_node_ids(self):
        return self.nodes

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in messages:
            give_id(message)
            answer = self.answer(message.metadata.dst_node_id, message)
            if answer is not None:
                replies.append(Message(answer, reply_to=message))
        random.shuffle(replies)
        return replies


def one_round(strategy, base, answers, number=1):
    """The model and metrics after a round in which node 100 + i gives answers[i]."""
    grid = Grid(range(100, 100 + len(answers)), lambda node, _: answers[node - 100])
    strategy_messages = strategy.configure_train(number, encode(base), ConfigRecord(), grid)
    arrays, metrics = strategy.aggregate_train(
        number, iter(grid.send_and_receive(strategy_messages))
    )
    return dict(decode(arrays)), metrics


def config(**settings):
    given = {key: str(v) if isinstance(v, Path) else v for key, v in settings.items()}
    return resolve({key.replace("_", "-"): value for key, value in given.items()})


def untouched(client, round_, content):
    return content


def run_here(path, tamper=untouched, **settings):
    folder, resolved = RunFolder(path), config(**settings)
    check_usable(folder, resolved, resume=True)
    folder.begin(resolved)
    return train_here(folder, tamper)


def train_here(folder, tamper=untouched):
    """The local engine in this process, with new node ids and a new order of turns each time."""
    nodes = random.sample(range(2, 10**9), folder.config().clients)

    def deliver(turns, timeout):
        for message, context in random.sample(turns, len(turns)):
            reply = client_app(message, context)
            answer = reply.error if reply.has_error() else reply.content
            answer = tamper(
                nodes.index(context.node_id), message.content["config"]["server-round"], answer
            )
            if answer is not None:
                yield Message(answer, reply_to=message), context

    run_experiment(partial(local_clients, nodes, deliver), folder)
    return folder


def await_round(path, number):
    """A round is written while the next one trains, so a `tamper` that looks at it must wait."""
    deadline = time.monotonic() + 60
    while RunFolder(path).summary()["rounds"] < number:
        assert time.monotonic() < deadline, f"Round {number} was never written."
        time.sleep(0.01)


def model_bytes(folder):
    return (folder.path / "model.safetensors").read_bytes()


def write_reviews(path, count=240, labels=("bad", "good")):
    """Made-up reviews whose adjectives give the label away."""
    rng = random.Random(0)
    words = [["awful", "dull", "terrible", "boring"], ["great", "lovely", "superb", "wonderful"]]
    things = ["film", "story", "cast", "music", "ending", "script"]
    rows = [
        (
            f"the {rng.choice(things)} was {' and '.join(rng.sample(words[n % 2], 2))} , take {n}",
            labels[n % 2],
        )
        for n in range(count)
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path
