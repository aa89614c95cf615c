"""The report of a run that is still going on."""

import time
from pathlib import Path

from fedthorn.reporting.report import write_report

# The report grows with the run, so it is written only as often as this share of the time allows.
REPORT_SHARE = 0.1


class LiveReport:
    def __init__(self, folder: Path) -> None:
        self.folder, self._next = folder, 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def write(self) -> Path:
        began, work = time.monotonic(), time.thread_time()
        try:
            return write_report(self.folder, verify_checkpoints=False)
        finally:
            self._next = began + (time.thread_time() - work) / REPORT_SHARE
