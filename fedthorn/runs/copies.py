"""A new run folder that begins as a copy of an old one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedthorn.errors import InputError
from fedthorn.runs.files import filling
from fedthorn.runs.folder import (
    CONFIG,
    MODEL,
    MODEL_FILES,
    MODEL_HALVES,
    RECORDS,
    SAMPLES,
    SUMMARY,
    RunFolder,
)

_PARTS: tuple[str, ...] = (CONFIG, SUMMARY, RECORDS, SAMPLES, "checkpoints", "private")
_PARTS += (MODEL, *MODEL_HALVES, MODEL_FILES)


@contextmanager
def copied_run(old: RunFolder, out: Path) -> Iterator[RunFolder]:
    """Yield a copy to change, which appears as `out` only if that succeeds.

    It has private/ if this user can read it, but not the old run's report, log or audit.
    """
    if out.resolve().is_relative_to(old.path.resolve()):
        raise InputError(f"--out must lie outside {old.path}, which is left as it is.")
    with filling(out) as scratch:
        for name in _PARTS:
            part = old.path / name
            if os.access(part, os.R_OK):
                (shutil.copytree if part.is_dir() else shutil.copy)(part, scratch / name)
        new = RunFolder(scratch)
        new.private.mkdir(mode=0o700, exist_ok=True)
        yield new
