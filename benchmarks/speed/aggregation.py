"""One call of `aggregate_train`, ours beside Flower's, on the same replies."""

import logging
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message
from flwr.serverapp.strategy import FedAvg, FedMedian, FedTrimmedAvg, MultiKrum

from benchmarks.speed.measuring import megabytes, print_table, reset_peak, seconds
from benchmarks.speed.replies import Federation, distilbert, stack_of_layers
from fedthorn import AnomalyGate, RobustStrategy
from fedthorn.strategies.defenses.feddlad import outlier_factors
from fedthorn.strategies.flower.wire import decode

CASES = {
    "25x106k": (25, stack_of_layers(106_000)),
    "25x0.8M": (25, stack_of_layers(800_000)),
    "25x2M": (25, stack_of_layers(2_000_000)),
    "25x8M": (25, stack_of_layers(8_000_000)),
    "10x67M": (10, distilbert()),
    "250x100k": (250, stack_of_layers(100_000)),
    "1000x100k": (1000, stack_of_layers(100_000)),
}
REPEATS = 7
SECONDS_EACH = 3.0


class Floor(FedAvg):
    """Reads every update once, on one core."""

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        return [a.max() for reply in replies for a in decode(reply.content["arrays"]).values()]


class Dense(FedAvg):
    """Works on one matrix of all models, in float32 and with no validation."""

    def configure_train(self, server_round: int, arrays: Any, config: Any, grid: Any) -> Any:
        self.base = np.concatenate([array.numpy().ravel() for array in arrays.values()])
        return super().configure_train(server_round, arrays, config, grid)


class DenseFedDLAD(Dense):
    """FedDLAD as one would first write it, but with our COF."""

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        records = [reply.content["arrays"].values() for reply in replies]
        models = np.stack([np.concatenate([a.numpy().ravel() for a in own]) for own in records])
        n, lengths = len(models), np.linalg.norm(models, axis=1)
        order = np.argsort(outlier_factors(1 - models @ models.T / np.outer(lengths, lengths)))
        trusted, others = np.split(order, [round(0.48 * n)])
        updates = np.subtract(models, self.base, out=models)
        norms = np.linalg.norm(updates, axis=1, keepdims=True)
        updates *= np.minimum(1, np.median(norms[trusted]) / norms)
        q1, q3 = np.percentile(updates, [25, 75], axis=0)
        updates[(updates < q1 - 0.6 * (q3 - q1)) | (updates > q3 + 0.6 * (q3 - q1))] *= -1
        reference = updates[trusted].mean(axis=0)
        cosines = updates @ reference / np.linalg.norm(updates, axis=1)
        best = others[np.argsort(-cosines[others])[: 12 * n // 100]]
        pardoned = np.average(updates[best], axis=0, weights=cosines[best])
        return self.base + np.average([reference, pardoned], 0, [len(trusted), len(best)])


def contenders(clients: int) -> dict[str, Callable[[], Any]]:
    attackers = (clients + 2) // 5
    krum = {"num_malicious_nodes": attackers, "num_nodes_to_select": clients - attackers}
    return {
        "Floor: one read": Floor,
        "Flower FedAvg": FedAvg,
        "Flower FedMedian": FedMedian,
        "Flower FedTrimmedAvg": FedTrimmedAvg,
        "Flower MultiKrum": lambda: MultiKrum(**krum),
        "Dense NumPy FedDLAD": DenseFedDLAD,
        **{
            f"`{name}`": lambda name=name: RobustStrategy(name)
            for name in ("fedavg", "median", "trimmed-mean", "multi-krum", "feddlad", "thorn")
        },
        "Gate, then `fedavg`": lambda: AnomalyGate(RobustStrategy("fedavg")),
    }


def prepared_call(strategy: Any, federation: Federation) -> Callable[[], object]:
    messages = strategy.configure_train(1, federation.base, ConfigRecord(), federation)
    replies = federation.send_and_receive(messages)
    return lambda: strategy.aggregate_train(1, replies)


def time_and_memory(make: Callable[[], Any], federation: Federation) -> tuple[float, float]:
    """The median time of later rounds, and the larger peak of the first two. Slow ones run once."""
    strategy, times, peak = make(), [], 0.0
    before = reset_peak()
    while len(times) < REPEATS and sum(times) < SECONDS_EACH:
        times.append(seconds(prepared_call(strategy, federation)))
        if len(times) <= 2:
            peak = megabytes("VmHWM") - before
    return median(times[1:] or times), peak


def measure(cases: Sequence[str]) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    warm_up = Federation.made_up(25, stack_of_layers(400_000))
    for make in contenders(25).values():  # imports and compilation; `sorting` measures those
        prepared_call(make(), warm_up)()
    results, sizes = {}, []
    for case in cases:
        clients, shapes = CASES[case]
        federation = Federation.made_up(clients, shapes)
        sizes.append(f"{4 * sum(map(np.prod, shapes)) / 1e6:.1f}")
        for name, make in contenders(clients).items():
            results.setdefault(name, []).append(time_and_memory(make, federation))
        del federation
    times = ([name, *(f"{1e3 * t:,.0f}" for t, _ in row)] for name, row in results.items())
    print_table(["Milliseconds", *cases], times)
    peaks = ([name, *(f"{peak:,.0f}" for _, peak in row)] for name, row in results.items())
    print_table(["Peak extra MB", *cases], [["One model", *sizes], *peaks])
