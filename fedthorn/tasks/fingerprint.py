"""Knowing a run by the content of the user's files, wherever they lie."""

import hashlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.plugins import plugin_files
from fedthorn.config.schema import Config
from fedthorn.tasks.cache import cached, versions
from fedthorn.tasks.catalog import task_of


def fingerprint(config: Config) -> str:
    """A digest of the run's own data, model folder, plugins and detector; "" if it has none.

    Files are read again only when they have changed.
    """
    files = {f"task/{name}": path for name, path in task_of(config).own_files(config).items()}
    files |= {f"plugin/{name}": path for name, path in plugin_files(config).items()}
    if Path(config.gate).is_absolute():
        files["gate"] = Path(config.gate)
    if not files:
        return ""
    state = [*files, *versions(files.values())]
    return cached(state, partial(_digest, files), shelf="digests").tobytes().hex()[:16]


def _digest(files: Mapping[str, Path]) -> NDArray[np.uint8]:
    whole = hashlib.sha256()
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            whole.update(ascii(name).encode() + hashlib.file_digest(file, "sha256").digest())
    return np.frombuffer(whole.digest(), np.uint8)
