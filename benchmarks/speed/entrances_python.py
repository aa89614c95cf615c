"""The public functions and strategies, each timed at its first call in a new process."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import fedthorn
from benchmarks.speed.entrances_inputs import rows_of
from benchmarks.speed.measuring import megabytes, reset_peak
from benchmarks.tasks.cost import Cost

Work = Callable[[], object]


class Call(NamedTuple):
    """`prepare` takes the size and an unused path, and gives what is timed."""

    prepare: Callable[[int, Path], Work]
    usual: int = 0
    unit: str = ""


def _federation(clients: int, parameters: int) -> Any:
    from benchmarks.speed.replies import Federation, stack_of_layers

    logging.getLogger("flwr").setLevel(logging.ERROR)
    return Federation.made_up(clients, stack_of_layers(parameters))


def recorded(out: Path, rounds: int, clients: int) -> None:
    grid = _federation(clients, 400)
    fedthorn.RobustStrategy("multi-krum", out=out, fraction_evaluate=0).start(
        grid, grid.base, rounds
    )


def _three_rounds(make: Callable[[Any], Any], clients: int, out: Path) -> Work:
    from flwr.serverapp import strategy

    grid = _federation(clients, 100_000)
    return partial(make(strategy).start, grid, grid.base, 3)


def _recording(rounds: int, out: Path, *, wrapped: bool = False) -> Work:
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private

    grid, strategy = _federation(50, 400), fedthorn.Thorn(out=out, fraction_evaluate=0)
    outer = Private(strategy, 0.01, 1.0, 50) if wrapped else strategy
    return partial(outer.start, grid, grid.base, rounds)


def _aggregate(clients: int, parameters: int) -> Work:
    grid = _federation(clients, parameters)
    base, *models = ({k: v.numpy() for k, v in own.items()} for own in (grid.base, *grid.models))
    return partial(fedthorn.aggregate, "thorn", base, models)


def _network() -> tuple[Any, dict[str, Any], list[dict[str, Any]]]:
    """A module, its arrays, and ten clients' slightly different ones."""
    import torch

    torch.manual_seed(4)
    module = torch.nn.Sequential(torch.nn.Linear(12, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    base = dict(module.state_dict())
    moved = [{k: v + 0.01 * torch.randn_like(v) for k, v in base.items()} for _ in range(10)]
    return module, base, moved


def _with_reference(examples: int, out: Path) -> Work:
    (module, base, models), clean = _network(), rows_of(examples, 12, 3)
    return lambda: fedthorn.aggregate(
        "thorn", base, models, reference=fedthorn.Reference(module, *clean)
    )


def _on_a_run(name: str, examples: int, out: Path) -> Work:
    from flwr.app import ArrayRecord

    from benchmarks.speed.replies import Federation

    logging.getLogger("flwr").setLevel(logging.ERROR)
    module, base, models = _network()
    grid = Federation(ArrayRecord(base), [dict(ArrayRecord(model)) for model in models])
    fedthorn.Thorn(out=out / "run", fraction_evaluate=0).start(grid, grid.base, 3)
    clean = rows_of(examples, 12, 3)
    forced = {"force": True, "max_recall_loss": 1} if name == "repair_model" else {}
    return partial(getattr(fedthorn, name), out / "run", module, *clean, out=out / "new", **forced)


def _predict(images: int, out: Path, *, unchecked: bool = False) -> Work:
    import numpy as np

    from benchmarks.tasks.cost import cost

    cost("-m", "fedthorn", "run", "rounds=1", "local-epochs=1", "--out", out)
    pixels = np.random.default_rng(4).integers(0, 256, (images, 8, 8), np.uint8)
    load_model = fedthorn.load_model
    return lambda: load_model(out, unchecked=unchecked).predict(pixels)


def _second_opinion(examples: int, out: Path) -> Work:
    module, (inputs, labels) = _network()[0], rows_of(examples, 12, 3)
    make = fedthorn.SecondOpinion
    return lambda: make(inputs, labels).check(module).predict(inputs)


def _strategy(make: Callable[[Any], Any]) -> Call:
    return Call(partial(_three_rounds, make), 20, "clients, 3 rounds")


_OPTIONS: dict[str, Any] = {"fraction_evaluate": 0}
CALLS = {
    "from fedthorn import Thorn": Call(lambda *_: lambda: fedthorn.Thorn),
    "aggregate": Call(lambda n, _: _aggregate(n, 100_000), 25, "clients"),
    "aggregate, larger model": Call(lambda n, _: _aggregate(25, n), 400_000, "parameters"),
    "aggregate, Reference": Call(_with_reference, 200, "examples"),
    "Thorn": _strategy(lambda flower: fedthorn.Thorn(**_OPTIONS)),
    "FedDLAD": _strategy(lambda flower: fedthorn.FedDLAD(**_OPTIONS)),
    "RobustStrategy, median": _strategy(lambda _: fedthorn.RobustStrategy("median", **_OPTIONS)),
    "Defended, FedAdam": _strategy(lambda flower: fedthorn.Defended(flower.FedAdam(**_OPTIONS))),
    "AnomalyGate": _strategy(lambda flower: fedthorn.AnomalyGate(flower.FedAvg(**_OPTIONS))),
    "Thorn, out=": Call(_recording, 20, "rounds of 50 clients"),
    "Thorn, out=, in a wrapper": Call(partial(_recording, wrapped=True), 20, "such rounds"),
    "load_model, predict": Call(_predict, 10_000, "images"),
    "load_model, unchecked": Call(partial(_predict, unchecked=True), 10_000, "images"),
    "SecondOpinion, check, predict": Call(_second_opinion, 500, "examples"),
    "audit_model": Call(partial(_on_a_run, "audit_model"), 200, "examples"),
    "repair_model": Call(partial(_on_a_run, "repair_model"), 200, "examples"),
    "check_defense": Call(lambda *_: partial(fedthorn.check_defense, "thorn")),
    "load_detector": Call(lambda *_: fedthorn.load_detector),
}


def cost(name: str, times: int) -> Cost:
    return apart(_cost_here, name, times)


def apart(measure: Callable[..., Cost], *arguments: object) -> Cost:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def _cost_here(name: str, times: int) -> Cost:
    with TemporaryDirectory() as scratch:
        work = CALLS[name].prepare(CALLS[name].usual * times, Path(scratch, "out"))
        before, started = reset_peak(), time.process_time()
        work()
        return Cost(time.process_time() - started, megabytes("VmHWM") - before)
