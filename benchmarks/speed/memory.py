"""Memory and time over 100 rounds of 500 clients, all of which train in every round."""

import logging
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import linear_regression, median
from tempfile import TemporaryDirectory

import psutil

from benchmarks.speed.measuring import print_table
from fedthorn.runs.folder import RunFolder

CLIENTS, ROUNDS, BANDS = 500, 100, 5
_RUN = [sys.executable, "-m", "fedthorn", "run", f"clients={CLIENTS}", "fraction-train=1"]
_RUN += ["partition=iid", "local-epochs=1", "seed=4"]
WAYS = {"local": [*_RUN, "engine=local"], "ray": [*_RUN, "engine=ray"]}
WAYS |= {way: [sys.executable, "-m", __name__, way] for way in ("app", "app-trimmed")}


def measure(ways: Sequence[str], rounds: int = ROUNDS) -> None:
    """The first tenth of the rounds is left out of the growth, as the processes warm up in it."""
    width, rows = rounds // BANDS, []
    for way in ways:
        peaks, seconds = _watched(WAYS[way], rounds)
        bands = [slice(first, first + width) for first in range(0, width * BANDS, width)]
        settled = peaks[rounds // 10 : rounds]
        growth = linear_regression(range(len(settled)), settled).slope / median(settled)
        in_use = [f"{median(peaks[band]):,.1f}" for band in bands]
        rows.append([f"{way}, MB", *in_use, f"{growth:.3%}", f"{max(peaks):,.0f}"])
        rows.append([f"{way}, CPU seconds", *(f"{median(seconds[b]):.2f}" for b in bands), "", ""])
    names = [f"{first + 1}-{first + width}" for first in range(0, width * BANDS, width)]
    print_table([f"{CLIENTS} clients in rounds", *names, "Growth a round", "Peak"], rows)


def _watched(command: Sequence[str], rounds: int) -> tuple[list[float], list[float]]:
    """Each round's peak memory, then the report's; and the CPU time from one round to the next."""
    peaks, ends = [0.0], []
    with TemporaryDirectory() as out:
        run = psutil.Popen([*command, f"rounds={rounds}", "--out", out], stdout=subprocess.DEVNULL)
        checkpoints = RunFolder(Path(out)).checkpoints
        while run.poll() is None:
            peaks[-1] = max(peaks[-1], family_megabytes(run))
            while max(checkpoints.rounds(), default=0) >= len(peaks):
                peaks.append(family_megabytes(run))
                ends.append(_family_seconds(run))
            time.sleep(0.25)
    if run.returncode:
        raise SystemExit(f"The run of {CLIENTS} clients failed.")
    seconds = [later - earlier for earlier, later in pairwise(ends)]
    return peaks, seconds[:1] + seconds


def family_megabytes(parent: psutil.Process, *, files: bool = False) -> float:
    """Shared pages count once. The share of mapped `files` moves with what else is running."""
    field = "Pss" if files else "Pss_(?:Anon|Shmem)"
    kilobytes = 0
    for process in _family(parent):
        with suppress(OSError):
            usage = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kilobytes += sum(map(int, re.findall(rf"\b{field}:\s+(\d+)", usage)))
    return kilobytes * 1024 / 1e6


def _family_seconds(parent: psutil.Process) -> float:
    seconds = 0.0
    for process in _family(parent):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])  # with the children that it has waited for
    return seconds


def _family(parent: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [parent, *parent.children(recursive=True)]
    return []


def _own_app(way: str, rounds: str, _: str, out: str) -> None:
    """A user's server with our strategy. Its grid answers at once, with models of 20k numbers."""
    from benchmarks.speed.release import Arriving
    from benchmarks.speed.replies import stack_of_layers
    from fedthorn import Thorn

    logging.getLogger("flwr").setLevel(logging.ERROR)
    grid = Arriving.made_up(CLIENTS, stack_of_layers(20_000))

    def trim(report: object) -> None:
        del strategy.reports[:-1]

    strategy = Thorn(out=out, fraction_evaluate=0, on_round=None if way == "app" else trim)
    strategy.start(grid, grid.base, int(rounds.partition("=")[2]))


if __name__ == "__main__":
    _own_app(*sys.argv[1:])
