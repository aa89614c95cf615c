"""What a researcher waits for: start-up, and whole commands on each engine."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.speed.measuring import print_table, seconds

FEDTHORN = [sys.executable, "-m", "fedthorn"]
ROOT = Path(__file__).parents[2]


def start_up() -> None:
    def wall(*arguments: str) -> float:
        command = [*FEDTHORN, *arguments]
        return median(
            seconds(lambda: subprocess.run(command, capture_output=True)) for _ in range(5)
        )

    with TemporaryDirectory() as out:
        started, grid = time.time(), ["defense=median", "rounds=1", "seed=3,4,5"]
        subprocess.run([*FEDTHORN, "compare", *grid, "--out", out], check=True, capture_output=True)
        ends = sorted(log.stat().st_mtime for log in Path(out).glob("*/rounds.jsonl"))
    rows = {
        "`fedthorn --help`": wall("--help"),
        "A config error": wall("run", "defense=thorny"),
        "`compare`, to the end of a first one-round run on digits": ends[0] - started,
        "Each further run": (ends[-1] - ends[0]) / (len(ends) - 1),
    }
    print_table(["Start-up", "Seconds"], ([name, f"{t:.2f}"] for name, t in rows.items()))


def engines(other_checkout: Path | None) -> None:
    """Whole commands, from start to exit. The ways take turns, so that noise hits them alike."""
    ways = {"engine=local": (ROOT, ["engine=local"]), "engine=ray": (ROOT, ["engine=ray"])}
    if other_checkout:
        ways[f"{other_checkout.resolve().name}, by default"] = (other_checkout.resolve(), [])
    seeds = ",".join(map(str, range(20)))
    jobs = {
        "`fedthorn run rounds=1`": (["run", "rounds=1"], 5),
        "`make demo`": (["compare", str(ROOT / "examples/demo.toml")], 3),
        "20 runs of 3 rounds": (["compare", "rounds=3", f"seed={seeds}"], 1),
    }

    def wall(code: Path, arguments: list[str]) -> float:
        command, variables = [*FEDTHORN, *arguments], os.environ | {"PYTHONPATH": str(code)}
        with TemporaryDirectory() as work:
            return seconds(
                lambda: subprocess.run(
                    command, cwd=work, env=variables, check=True, capture_output=True
                )
            )

    rows = []
    for name, (arguments, repeats) in jobs.items():
        times = [
            [wall(code, arguments + engine) for code, engine in ways.values()]
            for _ in range(repeats)
        ]
        rows.append([name, *(f"{median(column):.1f}" for column in zip(*times, strict=True))])
    print_table(["Seconds", *ways], rows)
