"""Published rules and stages beside ByzFL's and Flower's, in CPU time, on the same replies."""

import gc
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp.strategy import Bulyan, DifferentialPrivacyServerSideFixedClipping, FedAvg

from benchmarks.speed.aggregation import CASES, Dense, prepared_call
from benchmarks.speed.measuring import print_table
from benchmarks.speed.replies import Federation, stack_of_layers
from fedthorn import RobustStrategy
from fedthorn.strategies.flower.wire import decode

SIZES = ("25x2M", "250x100k")
ALONE = ("dnc", "signguard", "lasa", "fldetector", "scope")
REPEATS, SECONDS_EACH = 3, 1.0
# ByzFL's NNM copies every client's neighbours, which would take 4 and 20 GB.
NNM_BYTES = 200e6


class ByzFL(Dense):
    """Stacks the updates into the float32 matrix that ByzFL takes, and applies its steps."""

    def __init__(self, *steps: Callable[[Any], Any]) -> None:
        super().__init__()
        self.steps = steps

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        models = [decode(reply.content["arrays"]) for reply in replies]
        values = np.empty((len(models), self.base.size), np.float32)
        for row, model in zip(values, models, strict=True):
            np.concatenate([array.ravel() for array in model.values()], out=row)
            row -= self.base
        for step in self.steps:
            values = step(values)
        return self.base + values if self.steps else values


def rivals(clients: int) -> dict[str, tuple[str, Any]]:
    import byzfl

    f, mean, median = clients // 5, byzfl.Average(), byzfl.Median()
    private = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0.1, 5.0, clients)
    return {
        "bulyan": ("Flower", Bulyan(num_malicious_nodes=f)),
        "weak-dp": ("Flower", private),
        "centered-clipping": ("ByzFL", ByzFL(byzfl.CenteredClipping())),
        "geometric-median": ("ByzFL", ByzFL(byzfl.GeometricMedian(nu=1e-6))),
        "nnm+fedavg": ("ByzFL", ByzFL(byzfl.NNM(f), mean)),
        "bucketing+fedavg": ("ByzFL", ByzFL(byzfl.Bucketing(2), mean)),
        "arc+fedavg": ("ByzFL", ByzFL(byzfl.ARC(f), mean)),
        "bucketing+median": ("ByzFL", ByzFL(byzfl.Bucketing(2), median)),
        "arc+median": ("ByzFL", ByzFL(byzfl.ARC(f), median)),
    }


def milliseconds(strategy: Any, federation: Federation) -> float:
    """The least CPU time of a few calls, summed over all threads."""
    times: list[float] = []
    while len(times) < REPEATS and sum(times) < SECONDS_EACH:
        call, started = prepared_call(strategy, federation), time.process_time()
        call()
        times.append(time.process_time() - started)
    return 1e3 * min(times)


def in_parts(strategy: Any, clients: int, parameters: int) -> float:
    """On a part of the parameters, scaled up to all."""
    shapes = stack_of_layers(int(NNM_BYTES / (4 * clients**2)))
    share = sum(map(np.prod, shapes)) / parameters
    return milliseconds(strategy, Federation.made_up(clients, shapes)) / share


def measure(only: str = "") -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    warm_up = Federation.made_up(25, stack_of_layers(400_000))
    for name in ("bulyan", "weak-dp", "signguard"):  # imports and compilation
        prepared_call(RobustStrategy(name), warm_up)()
    rivals(25)
    gc.freeze()  # or Flower, which collects garbage for each reply, would pay for our imports
    rows: dict[str, list[str]] = {}
    for size in SIZES:
        clients, shapes = CASES[size]
        federation = Federation.made_up(clients, shapes)
        for name, (maker, strategy) in rivals(clients).items():
            if only not in name:
                continue
            ours = milliseconds(RobustStrategy(name), federation)
            if name.startswith("nnm"):
                theirs = in_parts(strategy, clients, sum(map(np.prod, shapes)))
            else:
                theirs = milliseconds(strategy, federation)
            cells = [f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.1f}"]
            rows.setdefault(f"`{name}`", [maker]).extend(cells)
        for name in (name for name in ALONE if only in name):
            ours = milliseconds(RobustStrategy(name), federation)
            rows.setdefault(f"`{name}`", [""]).extend([f"{ours:,.0f}", "", ""])
        stacking = f"{milliseconds(ByzFL(), federation):,.0f}"
        rows.setdefault("Stacking alone", ["ByzFL"]).extend(["", stacking, ""])
    header = [cell for size in SIZES for cell in (f"{size}, ours", "Theirs", "Ratio")]
    print_table(["CPU milliseconds", "Beside", *header], ([name, *r] for name, r in rows.items()))
