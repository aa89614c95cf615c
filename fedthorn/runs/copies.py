"""A new run folder that begins as a copy of an old one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedthorn.errors import InputError
from fedthorn.runs.files import PRIVATE, filling, private_folder
from fedthorn.runs.folder import (
    AUDIT,
    CONFIG,
    LOG,
    MODEL,
    MODEL_FILES,
    MODEL_HALVES,
    RECORDS,
    REPORT,
    SAMPLES,
    SUMMARY,
    RunFolder,
)
from fedthorn.runs.formats import Record
from fedthorn.runs.opinions import OPINION, SECOND_OPINION

_PARTS: tuple[str, ...] = (CONFIG, SUMMARY, RECORDS, SAMPLES, "checkpoints", PRIVATE)
_PARTS += (MODEL, *MODEL_HALVES, MODEL_FILES, OPINION, AUDIT)


def is_private(summary: Record) -> bool:
    """Whether the run is a site's own copy, whose second opinion can reveal the site's examples."""
    return bool(summary.get(SECOND_OPINION, {}).get("private"))


@contextmanager
def copied_run(old: RunFolder, out: Path, *, private: bool = False) -> Iterator[RunFolder]:
    """Yield a copy to change, which appears as `out` only if that succeeds.

    It has private/ if this user can read it, but not the old run's report or log. The audit's
    public record goes along, and says which weights it was made for.
    """
    if out.resolve().is_relative_to(old.path.resolve()):
        raise InputError(f"--out must lie outside {old.path}, which is left as it is.")
    old.check_links()
    with filling(out, private=private or is_private(old.summary())) as scratch:
        private_folder(scratch)
        for name in _PARTS:
            part = old.path / name
            if os.access(part, os.R_OK):
                _copy(part, scratch / name)
        for name in (LOG, REPORT, AUDIT):
            (scratch / PRIVATE / name).unlink(missing_ok=True)
        yield RunFolder(scratch)


def _copy(part: Path, to: Path) -> None:
    """Without its mode, which is that of another umask."""
    if part.is_dir():
        to.mkdir(exist_ok=True)
        for inner in part.iterdir():
            _copy(inner, to / inner.name)
    else:
        shutil.copyfile(part, to)
