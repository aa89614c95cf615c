"""Following a run by its folder, which is the one true account of how it ended."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fedthorn.runs.folder import RunFolder

# How long a failed run's traceback may take to reach the log.
LOG_DELAY_SECONDS = 10
POLL_SECONDS = 0.1

Watch = Callable[[RunFolder], None]
# Takes each folder to "completed" or "failed", in order, with Flower's output going to the path.
Runner = Callable[[Sequence[RunFolder], Path, Watch], None]
# None while the engine is at work. Then, what ended it.
WhyEnded = Callable[[], str | None]


def follow(folder: RunFolder, why_ended: WhyEnded, log: Path, watch: Watch) -> bool:
    """Wait until the run has ended, and return whether it completed."""
    seen = None
    while True:
        if cause := why_ended():
            fail_unfinished(folder, cause, log)
        # Reading a summary costs the workers far more than a look at its date.
        if (version := folder.summary_version()) != seen or cause:
            seen, status = version, folder.summary()["status"]
            watch(folder)
            if status != "interrupted":
                return bool(status == "completed")
        time.sleep(POLL_SECONDS)


def is_unfinished(folder: RunFolder) -> bool:
    return bool(folder.summary()["status"] == "interrupted")


def fail_unfinished(folder: RunFolder, cause: str, log: Path) -> None:
    if is_unfinished(folder):
        folder.fail(f"{cause}. See {log}, and continue with --resume.")


def await_log(why_ended: WhyEnded) -> None:
    deadline = time.monotonic() + LOG_DELAY_SECONDS
    while not why_ended() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
