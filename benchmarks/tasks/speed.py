"""`run`, `predict` and `load_model`, each beside a plain PyTorch loop that does the same work."""

import csv
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import isclose
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.speed.measuring import print_table
from benchmarks.tasks import inputs
from benchmarks.tasks.cost import Cost, cost, use_one_core

PLAIN = Path(__file__).with_name("plain")
BERT, GPT = "google/bert_uncased_L-2_H-128_A-2", "distilbert/distilgpt2"
RESNET = "timm/resnet18.a1_in1k"


class Size(NamedTuple):
    examples: int
    rounds: int
    batch: int


class Kind(NamedTuple):
    """`plain` is a script and its arguments, in which {} stands for a field of `Size`."""

    write: Callable[[Path, int], Path]
    sizes: tuple[Size, Size]
    settings: str
    plain: str


_TABLE_SIZES = Size(4000, 30, 32), Size(500_000, 3, 256)
KINDS = {
    "table": Kind(
        inputs.patients,
        (Size(4000, 30, 16), Size(1_000_000, 3, 256)),
        "label-column=outcome",
        "train_table.py {data} {rounds} {batch}",
    ),
    "number": Kind(
        inputs.stays,
        _TABLE_SIZES,
        "label-column=days target=number drop-columns=complications",
        "train_targets.py number {data} {rounds} {batch}",
    ),
    "labels": Kind(
        inputs.stays,
        _TABLE_SIZES,
        "label-column=complications target=labels drop-columns=days",
        "train_targets.py labels {data} {rounds} {batch}",
    ),
    "rare": Kind(
        inputs.payments,
        (Size(10_000, 30, 64), _TABLE_SIZES[1]),
        "label-column=outcome",
        "train_targets.py rare {data} {rounds} {batch}",
    ),
    "signals": Kind(
        inputs.strips,
        (Size(1200, 10, 16), Size(24_000, 3, 64)),
        "",
        "train_targets.py signals {data} {rounds} {batch}",
    ),
    "images": Kind(
        inputs.photos,
        (Size(2400, 5, 32), Size(24_000, 2, 32)),
        "clients=4",
        "train_images.py {data} small-cnn 32 4 {rounds} {batch}",
    ),
    "pretrained": Kind(
        inputs.photos,
        (Size(300, 3, 32), Size(3000, 3, 32)),
        f"clients=4 model=hf:{RESNET} train-layers=1 image-size=32",
        f"train_images.py {{data}} {RESNET} 32 4 {{rounds}} {{batch}}",
    ),
    "classifier": Kind(
        inputs.reviews,
        (Size(500, 2, 16), Size(6000, 2, 16)),
        f"clients=5 model=hf:{BERT} lora=8 max-tokens=32",
        f"train_adapters.py classify {BERT} {{data}} 5 {{rounds}} {{batch}} 32",
    ),
    "generation": Kind(
        inputs.questions,
        (Size(40, 2, 4), Size(400, 1, 8)),
        f"clients=3 model=hf:{GPT} lora=8 max-tokens=16 learning-rate=0.003 "
        "prompt-column=question response-column=answer",
        f"train_adapters.py answer {GPT} {{data}} 3 {{rounds}} {{batch}} 16",
    ),
}


def training(data: Path, wanted: tuple[str, ...]) -> None:
    rows = []
    for name, size, path in _cases(data, wanted):
        script, *arguments = KINDS[name].plain.split()
        given = (text.format(data=path, **size._asdict()) for text in arguments)
        plain, ours = cost(PLAIN / script, *given), _train(name, size, path)
        elapsed = _ratio(ours.seconds, plain.seconds)
        rows.append([name, f"{size.examples:,}", size.rounds, elapsed, *_compared(ours, plain)])
    print_table(["Task", "Examples", "Rounds", "Seconds", "CPU seconds", "Peak MB"], rows)


def predicting(data: Path, wanted: tuple[str, ...]) -> None:
    import torch

    from benchmarks.tasks.plain.predict import LOOPS
    from fedthorn import load_model

    @torch.no_grad()
    def plainly(name: str, *places: Path) -> list[object]:
        return [answer for answer, *_ in LOOPS[name](*places)]

    def ours(run: Path, path: Path) -> list[str]:
        return load_model(run, device="cpu", unchecked=True).predict(path)

    use_one_core()
    torch.set_num_threads(1)
    rows, warmed = [], set()
    for name, size, path in _cases(data, wanted):
        run, export, small = _model(name, data)
        if name not in warmed:
            warmed.add(name)
            ours(run, small), plainly(name, run, export, small)
        options = "--out", "ours.csv", "--force", "--unchecked", "--device", "cpu"
        commands = (
            cost("-m", "fedthorn", "predict", run, path, *options),
            cost(PLAIN / "predict.py", name, run, export, path, "plain.csv"),
        )
        loaded = _in_turns(partial(ours, run, path), partial(plainly, name, run, export, path))
        seconds, megabytes = _compared(*commands)
        rows.append([name, f"{size.examples:,}", seconds, _ratio(*loaded), megabytes, _alike()])
    print_table(["Task", "Inputs", "`predict`", "`load_model`", "Peak MB", "Same answers"], rows)


def _cases(data: Path, wanted: tuple[str, ...]) -> Iterator[tuple[str, Size, Path]]:
    for name, kind in KINDS.items():
        for label, size in zip(("small", "large"), kind.sizes, strict=True):
            if f"{name}-{label}".startswith(wanted):
                yield name, size, kind.write(data, size.examples)


def _train(name: str, size: Size, path: Path) -> Cost:
    shutil.rmtree(out := f"{name}-{size.examples}", ignore_errors=True)
    settings = [f"dataset={path}", f"rounds={size.rounds}", f"batch-size={size.batch}"]
    settings += ["partition=iid", "local-epochs=1", "device=cpu", "second-opinion=off"]
    settings += KINDS[name].settings.split()
    return cost("-m", "fedthorn", "run", *settings, "--out", out)


def _model(name: str, data: Path) -> tuple[Path, Path, Path]:
    """The small case's run, its export for the plain loop to load, and its data."""
    size = KINDS[name].sizes[0]
    run, path = Path(f"{name}-{size.examples}"), KINDS[name].write(data, size.examples)
    if not run.exists():
        _train(name, size, path)
    if not (export := run / "export").exists():
        cost("-m", "fedthorn", "export", run, "--unchecked", "--out", export)
    return run, export, path


def _in_turns(*ways: Callable[[], object]) -> list[float]:
    """Each way's median time. They take turns for two seconds, so that noise hits them alike."""
    times: list[list[float]] = []
    while sum(map(sum, times)) < 2:
        times.append([])
        for way in ways:
            started = time.process_time()
            way()
            times[-1].append(time.process_time() - started)
    return [median(column) for column in zip(*times, strict=True)]


def _compared(ours: Cost, plain: Cost) -> Sequence[str]:
    megabytes = f"{ours.megabytes:,.0f} / {plain.megabytes:,.0f}"
    return _ratio(ours.cpu_seconds, plain.cpu_seconds), megabytes


def _ratio(ours: float, plain: float) -> str:
    return f"{ours:.3g} / {plain:.3g} = {ours / plain:.2f}"


def _alike() -> str:
    with Path("ours.csv").open(newline="") as ours, Path("plain.csv").open(newline="") as plain:
        pairs = zip(csv.DictReader(ours), csv.reader(plain), strict=True)
        return f"{fmean(_is_same(a, b[0]) for a, b in pairs):.1%}"


def _is_same(ours: dict[str, str], plain: str) -> bool:
    if "value" in ours:
        return isclose(float(ours["value"]), float(plain), rel_tol=1e-3)
    return ours.get("label", ours.get("response")) == plain
