"""Memory with a folder that is too large to hold, and with the adapters of a large model."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.speed.measuring import megabytes, print_table, reset_peak
from benchmarks.tasks import inputs
from benchmarks.tasks.cost import cost, use_one_core

SIDE = 224


def large_folder(data: Path, wanted: tuple[str, ...]) -> None:
    """With a narrow model, so that the memory is the data's."""
    settings = [f"model={__name__}:pooled", f"image-size={SIDE}", "clients=4", "partition=iid"]
    settings += ["rounds=1", "local-epochs=1", "batch-size=32"]
    rows = []
    for count in (600, 12_000):
        with TemporaryDirectory() as out:
            dataset = f"dataset={inputs.photos(data, count)}"
            used = cost("-m", "fedthorn", "run", dataset, *settings, "--out", out)
        rows.append([f"{n:,.0f}" for n in (count, count * 3 * SIDE**2 / 1e6, used.megabytes)])
    print_table(["Images", "Their pixels, MB", "Peak MB"], rows)


def pooled(num_classes: int) -> object:
    from torch import nn

    return nn.Sequential(nn.AvgPool2d(SIDE // 8), nn.Flatten(), nn.Linear(3 * 8 * 8, num_classes))


def large_adapters(data: Path, wanted: tuple[str, ...]) -> None:
    """Made-up replies of the shape that FlowerTune gives a 7B model: two adapters in 32 blocks."""
    from fedthorn import aggregate

    use_one_core()
    clients, rank, side, rng = 10, 32, 4096, np.random.default_rng(0)
    base = {
        f"layers.{block}.{layer}.lora_{factor}.weight": rng.standard_normal(shape, np.float32) / 64
        for block in range(32)
        for layer in ("q_proj", "v_proj")
        for factor, shape in {"A": (rank, side), "B": (side, rank)}.items()
    }
    models = [
        {n: a + (rng.random(a.shape, np.float32) - 0.3) / 500 for n, a in base.items()}
        for _ in range(clients)
    ]
    before, started = reset_peak(), time.process_time()
    aggregate("thorn", base, models)
    figures = time.process_time() - started, megabytes("VmHWM") - before
    sent = clients * sum(array.nbytes for array in base.values()) / 1e6
    print_table(["Replies, MB", "Seconds", "Extra MB"], [[f"{n:.0f}" for n in (sent, *figures)]])
