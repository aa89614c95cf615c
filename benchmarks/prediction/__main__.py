"""Time `fedthorn predict` and `load_model` beside plain PyTorch, as in docs/using-the-model.md.

python -m benchmarks.prediction WORK_DIR [KIND...]

It makes up its data, and trains a model of each kind in WORK_DIR, where a second call finds them.
The text and prompt models are downloaded. Times are CPU seconds, on one thread.
"""

import argparse
import csv
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas
import torch
from PIL import Image

from benchmarks.prediction import plain
from benchmarks.speed.measuring import print_table
from fedthorn import load_model

EXAMPLES = Path(__file__).parents[2] / "examples"
FEDTHORN = [sys.executable, "-m", "fedthorn"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# A child's peak memory starts at its parent's, so a small process stands between.
WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def write_images(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder := path / f"shade-{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 150 + 100 * (number % 2), (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:06}.jpg")


def write_table(path: Path, count: int) -> None:
    runpy.run_path(str(EXAMPLES / "hospitals.py"))["patients"](count).to_csv(path, index=False)


def write_text(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    words = ["the", "film", "story", "was", "and", "rather", "dull", "great", "cast", "ending"]
    texts = [" ".join(rng.choice(words, rng.integers(20, 200))) for _ in range(count)]
    labels = ["good" if text.count("great") > text.count("dull") else "bad" for text in texts]
    pandas.DataFrame({"text": texts, "label": labels}).to_csv(path, index=False)


def write_prompts(path: Path, count: int) -> None:
    if not (made := path.with_name("questions.csv")).exists():
        with chdir(path.parent):
            runpy.run_path(str(EXAMPLES / "make_questions.py"))
    pandas.read_csv(made).sample(count, random_state=0).to_csv(path, index=False)


# How to write each kind, how many inputs are few and many, and what to train.
KINDS: dict[str, tuple[Callable[[Path, int], None], tuple[int, int], str]] = {
    "images": (write_images, (100, 20_000), ""),
    "table": (write_table, (1000, 1_000_000), "label-column=outcome"),
    "text": (write_text, (50, 2000), "model=hf:google/bert_uncased_L-2_H-128_A-2"),
    "prompts": (
        write_prompts,
        (16, 128),
        "prompt-column=question response-column=answer model=distilgpt2 lora=8 max-tokens=16 "
        "learning-rate=0.002 batch-size=4",
    ),
}


def prepared(work: Path, kind: str) -> tuple[Path, Path, dict[int, Path]]:
    """A run, its export for the plain loop to load, and the inputs by their number."""
    (write, counts, settings), suffix = KINDS[kind], "" if kind == "images" else ".csv"
    inputs = {count: work / f"{kind}-{count}{suffix}" for count in counts}
    for count, path in inputs.items():
        if not path.exists():
            write(path, count)
    run, export = work / f"{kind}-run", work / f"{kind}-export"
    if not export.exists():
        small = f"dataset={inputs[counts[0]]}"
        quick = ["clients=1", "rounds=3", "defense=fedavg", "reference=0", *settings.split()]
        command([*FEDTHORN, "run", small, *quick, "--out", run, "--resume-or-start"])
        command([*FEDTHORN, "export", run, "--out", export])
    return run, export, inputs


def command(arguments: list[str | Path]) -> tuple[float, float]:
    """Its CPU seconds, and its peak megabytes."""
    watched = [sys.executable, "-S", "-c", WATCHER, *arguments]
    seconds, kilobytes = subprocess.check_output(watched).split()[-2:]
    return float(seconds), int(kilobytes) / 1e3


def in_process(*ways: Callable[[], object]) -> list[float]:
    """With the imports done. The ways take turns for some seconds, so noise hits them alike."""
    times: list[list[float]] = []
    while sum(map(sum, times)) < 3:
        times.append([])
        for way in ways:
            started = time.process_time()
            way()
            times[-1].append(time.process_time() - started)
    return [median(column) for column in zip(*times, strict=True)]


def through_fedthorn(run: Path, inputs: Path) -> list[str]:
    return load_model(run, device="cpu").predict(inputs)


@torch.no_grad()
def through_torch(kind: str, *places: Path) -> list[object]:
    return [answer for answer, *_ in plain.LOOPS[kind](*places)]


def measured(work: Path, kind: str) -> list[list[str]]:
    run, export, inputs = prepared(work, kind)
    ours, theirs, rows = work / f"{kind}-ours.csv", work / f"{kind}-plain.csv", []
    through_fedthorn(run, smallest := inputs[min(inputs)])
    through_torch(kind, run, export, smallest)
    for count, path in inputs.items():
        options: list[str | Path] = ["--out", ours, "--force", "--device", "cpu"]
        seconds, megabytes = zip(
            command([*FEDTHORN, "predict", run, path, *options]),
            command([sys.executable, plain.__file__, kind, run, export, path, theirs]),
            strict=True,
        )
        loaded = in_process(
            partial(through_fedthorn, run, path), partial(through_torch, kind, run, export, path)
        )
        cells = [f"{a:.3g} / {b:.3g} = {a / b:.2f}" for a, b in (seconds, loaded)]
        memory = "{:,.0f} / {:,.0f}".format(*megabytes)
        rows.append([kind, f"{count:,}", *cells, memory, f"{agreement(ours, theirs):.1%}"])
    return rows


def agreement(ours: Path, theirs: Path) -> float:
    with ours.open(newline="") as one, theirs.open(newline="") as other:
        pairs = zip(csv.DictReader(one), csv.reader(other), strict=True)
        return float(np.mean([a.get("label", a.get("response")) == b[0] for a, b in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR")
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    options = parser.parse_args()
    os.environ.update(ONE_THREAD)
    torch.set_num_threads(1)
    options.work.mkdir(parents=True, exist_ok=True)
    header = ["Kind", "Inputs", "`predict`", "`load_model`", "Peak MB", "Same answers"]
    kinds = options.kinds or KINDS
    print_table(header, [row for kind in kinds for row in measured(options.work.resolve(), kind)])


if __name__ == "__main__":
    main()
