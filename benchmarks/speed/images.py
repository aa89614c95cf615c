"""The times and memory in docs/images.md: python -m benchmarks.speed.images CIFAR10 [CASE...]

CIFAR10 is a folder of train/CLASS/ and test/CLASS/. Each figure is of a whole command on one core,
with no image decoded beforehand.
"""

import ctypes
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.measuring import print_table

RESNET = "timm/resnet18.a1_in1k"
CLIENTS, BATCH = 4, 32
# The model, training images, image-size and rounds. A fifth as many images test.
TIMED = {
    "cnn-small": ("small-cnn", 2_000, 32, 10),
    "cnn-large": ("small-cnn", 20_000, 32, 3),
    "pretrained-small": (RESNET, 500, 32, 3),
    "pretrained-large": (RESNET, 2_500, 32, 3),
}
HELD = {"memory-small": 500, "memory, large": 20_000}
_ADOPT_ORPHANS = 36


def usage(arguments: list[object], folder: str) -> tuple[float, float]:
    """The CPU seconds of a command and all that it starts, and the most MB that one process had."""
    models = os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")
    variables = {**os.environ, "HF_HOME": str(models), "XDG_CACHE_HOME": folder}
    command = [sys.executable, *map(str, arguments)]
    first = subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL)
    seconds = megabytes = 0.0
    with suppress(ChildProcessError):
        while True:
            process, status, used = os.wait4(-1, 0)
            if process == first.pid and status:
                raise SystemExit(f"This failed: {command}")
            seconds += used.ru_utime + used.ru_stime
            megabytes = max(megabytes, used.ru_maxrss * 1024 / 1e6)
    return seconds, megabytes


def link_sample(cifar: Path, images: int, folder: str) -> None:
    for split, count in (("train", images), ("test", images // 5)):
        for class_ in (cifar / split).iterdir():
            (copy := Path(folder, "images", split, class_.name)).mkdir(parents=True)
            for file in sorted(class_.iterdir())[: count // 10]:
                (copy / file.name).symlink_to(file.resolve())


def run(folder: str, *settings: str) -> tuple[float, float]:
    usual = ["dataset=images", f"clients={CLIENTS}", f"batch-size={BATCH}", "partition=iid"]
    return usage(["-m", "fedthorn", "run", *usual, "local-epochs=1", *settings], folder)


def timed(case: str, cifar: Path) -> list[str]:
    name, images, size, rounds = TIMED[case]
    model = [] if name == "small-cnn" else [f"model=hf:{name}", "train-layers=1"]
    script = Path(__file__).with_name("plain_images.py")
    with TemporaryDirectory() as folder:
        link_sample(cifar, images, folder)
        plain, _ = usage([script, "images", name, size, CLIENTS, rounds, BATCH], folder)
        ours, _ = run(folder, *model, f"image-size={size}", f"rounds={rounds}")
    return [case, f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.2f}"]


def held(case: str, cifar: Path) -> list[str]:
    """A narrow model, so that the memory is the data's. One of the clients attacks."""
    images, model = HELD[case], "model=benchmarks.speed.images:pooled"
    root = f"plugin-dir={Path(__file__).parents[2]}"
    with TemporaryDirectory() as folder:
        link_sample(cifar, images, folder)
        _, megabytes = run(folder, model, "image-size=224", "rounds=1", "attack=cba", root)
    return [f"{images * 6 // 5:,}", f"{images * 1.2 * 3 * 224**2 / 1e6:,.0f}", f"{megabytes:,.0f}"]


def pooled(num_classes: int) -> object:
    from torch import nn

    return nn.Sequential(nn.AvgPool2d(28), nn.Flatten(), nn.Linear(192, num_classes))


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1)  # or their time would not count
    data, cases = Path(sys.argv[1]), sys.argv[2:] or [*TIMED, *HELD]
    if rows := [timed(case, data) for case in cases if case in TIMED]:
        print_table(["CPU seconds", "Plain loop", "fedthorn run", "Ratio"], rows)
    if rows := [held(case, data) for case in cases if case in HELD]:
        print_table(["Images", "Their pixels, MB", "Largest process, MB"], rows)
