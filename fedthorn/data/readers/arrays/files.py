"""The arrays of an .npz or .npy file. Each is judged by its header before it is unpacked."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from .errors import InputError, cause, printable

MAX_BYTES, MAX_VALUES = 8 << 30, 1 << 30
# Measurements shrink to a tenth at best. An array that is both so large and so empty is a bomb.
_ANY_RATIO_BYTES, _MOST_RATIO = 256 << 20, 200


def array_names(path: Path) -> list[str]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_array(path: Path, name: str) -> NDArray[Any]:
    """One array of an .npz file."""
    if name not in (names := array_names(path)):
        raise InputError(
            f"{path} has no array '{printable(name)}', only: {printable(', '.join(names))}. "
            f"Name it when you save the file: numpy.savez(file, {printable(name)}=...)."
        )
    where = f"{path}, array '{printable(name)}',"
    with _reading(path), zipfile.ZipFile(path) as archive:
        size = archive.getinfo(f"{name}.npy").file_size
        if size > max(_ANY_RATIO_BYTES, _MOST_RATIO * path.stat().st_size):
            raise InputError(
                f"{where} unpacks to {size >> 20:,} MiB, over {_MOST_RATIO} times the file's size. "
                "If that is right, save it uncompressed, with numpy.savez."
            )
        with archive.open(f"{name}.npy") as file:
            return _read(where, file, size)


def read_inputs(path: Path) -> NDArray[Any]:
    """An .npy file's array, or of an .npz file the `inputs` or the only one."""
    if path.suffix.lower() == ".npz":
        names = array_names(path)
        return read_array(path, names[0] if len(names) == 1 else "inputs")
    if path.suffix.lower() != ".npy":
        raise InputError(f"This model takes an .npz or .npy file, and {path} is neither.")
    with _reading(path), path.open("rb") as file:
        return _read(str(path), file, path.stat().st_size)


def _read(where: str, file: IO[bytes], size: int) -> NDArray[Any]:
    is_first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(
            f"{where} holds Python objects, which only pickle could read, and that can run code. "
            "Save words with .astype(str), and pad or cut signals to one length."
        )
    if size > MAX_BYTES or math.prod(shape) > MAX_VALUES:
        raise InputError(
            f"{where} has the shape {shape}, which is over the limit of {MAX_VALUES:,} values "
            f"or {MAX_BYTES >> 30} GiB. Use a sample of it."
        )
    if math.prod(shape) * max(1, dtype.itemsize) > size - file.tell():
        raise InputError(f"{where} is cut short: it cannot hold its shape of {shape}.")
    file.seek(0)
    return np.asarray(npy.read_array(file, allow_pickle=False))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zipfile, its codecs and NumPy's parser each raise their own
        raise InputError(f"Cannot read {path} as a file that NumPy saved: {cause(error)}") from None
