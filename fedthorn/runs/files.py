"""Writing files so that a crash or a full disk never leaves half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedthorn.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is safely on disk."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        with suppress(FileNotFoundError, NotADirectoryError):
            scratch.unlink()


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files all go into a new or empty `folder`, or none does."""
    check_fillable(folder)
    is_new, scratch = not folder.exists(), folder / f".{os.getpid()}.unfinished"
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        yield scratch
    except BaseException:
        shutil.rmtree(folder if is_new else scratch)
        raise
    for path in scratch.iterdir():
        path.rename(folder / path.name)
    scratch.rmdir()


def check_fillable(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and is not empty. Choose another --out.")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove_scratch_files(folder: Path) -> None:
    """A killed writer leaves its scratch file, which can be as large as the model."""
    for scratch in folder.rglob(".*.partial"):
        scratch.unlink(missing_ok=True)
