"""What a Python command costs on one core of a Linux machine, with all that it starts."""

import ctypes
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from benchmarks.speed.memory import family_megabytes
from benchmarks.speed.whole_runs import ROOT

_ADOPT_ORPHANS = 36
_NOT_CLEAN = 3  # the exit status of a strict audit that has done its work


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float
    seconds: float = 0.0


def use_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def cost(*arguments: object) -> Cost:
    """Downloaded models are at hand, but nothing that fedthorn itself caches."""
    use_one_core()
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)  # or their time would not count
    command, peak = [sys.executable, *map(str, arguments)], 0.0
    models = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    with TemporaryDirectory() as cache:
        variables = {"HF_HOME": models, "XDG_CACHE_HOME": cache, "PYTHONPATH": str(ROOT)}
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | variables)
        pause = 0.02
        while process.poll() is None:
            with suppress(psutil.Error):  # pages that other programs share too count only in RSS
                peak = max(
                    peak, family_megabytes(process, files=True), process.memory_info().rss / 1e6
                )
            time.sleep(pause := min(0.25, pause * 1.05))
        with suppress(ChildProcessError):
            while os.wait():
                pass
    if process.returncode and not (process.returncode == _NOT_CLEAN and "--strict" in command):
        raise SystemExit(f"This failed: {' '.join(command)}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(sum(after[:2]) - sum(before[:2]), peak, time.perf_counter() - started)
