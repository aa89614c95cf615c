"""Why the quartiles come from Numba: each way of finding them, in a new process on one core."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.speed.measuring import print_table, seconds

CLIENTS, WIDTH, BLOCKS, QUARTILES = 25, 10_000, 200, (6, 18)

Rank = Callable[[Any], object]


def numpy_sort() -> Rank:
    return lambda block: block.T.copy().sort()


def torch_sort() -> Rank:
    import torch

    torch.set_num_threads(1)
    return lambda block: torch.from_numpy(block).sort(dim=0)


def numba_network() -> Rank:
    from fedthorn.strategies.numerics.compiled import ranked_by_network

    return lambda block: ranked_by_network(block, QUARTILES)


def numpy_network() -> Rank:
    return _network_in(np, lambda block: block)


def torch_network() -> Rank:
    import torch

    torch.set_num_threads(1)
    return _network_in(torch, torch.from_numpy)


def _network_in(library: Any, convert: Callable[[Any], Any]) -> Rank:
    from fedthorn.strategies.numerics.sorting_network import exchanges

    pairs = exchanges(CLIENTS, QUARTILES).tolist()

    def rank(block: Any) -> None:
        spare, *rows = convert(np.vstack([block[:1], block]))
        for low, high in pairs:
            library.minimum(rows[low], rows[high], out=spare)
            library.maximum(rows[low], rows[high], out=rows[high])
            rows[low], spare = spare, rows[low]

    return rank


WAYS = {
    "NumPy, sort": numpy_sort,
    "NumPy, network": numpy_network,
    "torch, sort": torch_sort,
    "torch, network": torch_network,
    "Numba, network": numba_network,
}


def measure() -> None:
    command = [sys.executable, "-m", "benchmarks.speed.sorting"]
    with TemporaryDirectory() as cache:
        variables = os.environ | {"NUMBA_CACHE_DIR": cache}
        rows = [
            [way, *subprocess.check_output([*command, way], text=True, env=variables).split()]
            for way in [*WAYS, "Numba, network"]
        ]
    rows[-1][0] += ", compiled before"
    print_table(["Quartiles of 25 x 2M", "Import and compile, ms", "One pass, ms"], rows)


if __name__ == "__main__":
    values, started = np.random.default_rng(0).normal(size=(CLIENTS, WIDTH)), time.perf_counter()
    way = WAYS[sys.argv[1]]()
    way(values)
    ready = time.perf_counter() - started
    passes = (seconds(lambda: [way(values) is None for _ in range(BLOCKS)]) for _ in range(3))
    print(round(1e3 * ready), round(1e3 * min(passes)))
