"""Following a run by its folder, which is the one true account of how it ended."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fedthorn.errors import printable
from fedthorn.runs.folder import RunFolder

# How long a failed run's traceback may take to reach the log.
LOG_DELAY_SECONDS = 10

Watch = Callable[[RunFolder], None]
# Takes each folder to "completed" or "failed", in order, with Flower's output going to the path.
Runner = Callable[[Sequence[RunFolder], Path, Watch], None]


def follow(folder: RunFolder, flower_ended: Callable[[], bool], log: Path, watch: Watch) -> bool:
    """Wait until the run has ended, and return whether it completed."""
    while True:
        if flower_ended() and folder.summary()["status"] == "interrupted":
            folder.fail(f"Flower ended before the run did: {_last_error(log)}")
        status = folder.summary()["status"]
        watch(folder)
        if status == "completed":
            return True
        if status == "failed":
            deadline = time.monotonic() + LOG_DELAY_SECONDS
            while not flower_ended() and time.monotonic() < deadline:
                time.sleep(0.25)
            return False
        time.sleep(0.25)


def _last_error(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()[-30:]
    errors = [line for line in lines if "error" in line.lower()]
    cause = printable(errors[-1]) if errors else "its process was killed"
    return f"{cause}. See {log}, and continue with --resume."
