"""Keeping the operator of a deployed run informed while it goes on."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fedthorn.deploy.activity import Activity
from fedthorn.deploy.federation import Federation
from fedthorn.errors import InputError
from fedthorn.reporting.report import write_report
from fedthorn.runs.folder import RunFolder

# The report grows with the run, so it is written only as often as this share of the time allows.
REPORT_SHARE = 0.1

log = logging.getLogger("flwr")


class Bulletin:
    def __init__(self, folder: RunFolder, flower_run: int) -> None:
        self.folder, self.flower_run = folder, flower_run
        self.federation = Federation.hosting_this_run()
        self._since: float | None = None
        self._reported_rounds, self._next_report = -1, 0.0

    def show(self, awaited: list[str]) -> None:
        """The report is brought up to date here, since the server is idle while sites train."""
        self._since = (self._since or time.time()) if awaited else None
        if self.federation:
            note = Activity(str(self.folder.path), self.flower_run, awaited, self._since or 0)
            with _never_failing():
                note.write(self.federation)
        is_due = awaited and time.monotonic() >= self._next_report
        if is_due and self.folder.summary()["rounds"] != self._reported_rounds:
            self.report()

    def report(self) -> None:
        began, work = time.monotonic(), time.thread_time()
        with _never_failing():
            self._reported_rounds = self.folder.summary()["rounds"]
            write_report(self.folder.path, verify_checkpoints=False)
        self._next_report = began + (time.thread_time() - work) / REPORT_SHARE


@contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        log.warning("Cannot bring the status or the report up to date: %s", error)
