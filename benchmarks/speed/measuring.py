"""Clocks, memory and tables."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def megabytes(field: str = "VmRSS") -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def reset_peak() -> float:
    """Hand free memory back, so that reusing it counts. Returns the memory now in use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes()


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
