"""`fedthorn run` on a small and a large table, beside a plain loop that takes the same steps."""

import ctypes
import os
import resource
import runpy
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.speed.measuring import print_table
from benchmarks.speed.whole_runs import FEDTHORN, ROOT, family_megabytes

# For each number of rows: rounds, local epochs and batch size. The last two are the defaults.
CASES = {4000: (30, 2, 16), 1_000_000: (5, 1, 256)}
_ADOPT_ORPHANS = 36  # so that every process's time is counted


def _cost(command: Sequence[str], cache: Path) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of a command and all that it starts."""
    before, peak = resource.getrusage(resource.RUSAGE_CHILDREN), 0.0
    cold = os.environ | {"XDG_CACHE_HOME": str(cache)}
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=cold)
    while process.poll() is None:
        peak = max(peak, family_megabytes(process))
        time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed.")
    with suppress(ChildProcessError):
        while os.wait():
            pass
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(after[:2]) - sum(before[:2]), peak


def measure(sizes: Sequence[int] = tuple(CASES)) -> None:
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    patients, rows = runpy.run_path(str(ROOT / "examples/hospitals.py"))["patients"], []
    for size in sizes:
        with TemporaryDirectory() as scratch:
            folder, table = Path(scratch), f"{scratch}/patients.csv"
            patients(size).to_csv(table, index=False)
            loop = [sys.executable, str(Path(__file__).with_name("table_loop.py")), table]
            plain, memory = _cost([*loop, *map(str, CASES[size])], folder)
            rows.append([f"{size:,}", "plain loop", f"{plain:.1f}", "", f"{memory:,.0f}"])
            for defense in ("fedavg", "thorn"):
                run = [*FEDTHORN, "run", f"dataset={table}", "label-column=outcome"]
                run += [
                    f"rounds={CASES[size][0]}",
                    f"defense={defense}",
                    f"--out={scratch}/{defense}",
                ]
                ours, memory = _cost(run, folder / f"{defense}-cache")
                rows.append(
                    [f"{size:,}", defense, f"{ours:.1f}", f"{ours / plain:.2f}", f"{memory:,.0f}"]
                )
    print_table(["Rows", "Run", "CPU seconds", "Ratio", "Peak MB, all processes"], rows)
