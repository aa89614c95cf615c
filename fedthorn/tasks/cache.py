"""Prepared inputs on disk, made once for all processes and rounds."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from fedthorn.runs.files import replacing


def cached(depends_on: Iterable[object], make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    digest = hashlib.sha256()
    for part in map(str, depends_on):
        digest.update(f"{len(part)} {part}".encode(errors="surrogatepass"))
    path = user_cache_path("fedthorn") / "prepared" / f"{digest.hexdigest()}.npy"
    if not path.is_file():
        array = make()
        # This is the user's data in another form, so only its owner may read it.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.save(file, array)
    loaded: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
    return loaded
