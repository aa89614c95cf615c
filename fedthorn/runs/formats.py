"""How stored files carry a version and a checksum, and the one place where both are checked."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedthorn.errors import InputError, printable
from fedthorn.runs.files import replacing, write_text

Record = dict[str, Any]
Arrays = Mapping[str, NDArray[Any]]

# The newest version of each kind of file. From version 2 on, a file must have its checksum.
FORMATS = {
    "run": 4,
    "checkpoint": 4,
    "sketch": 2,
    "comparison": 4,
    "collection": 2,
    "model": 1,
    "opinion": 1,
    "history": 1,
    "audit": 3,
    "gauntlet": 1,
    "detector": 1,
    "federation": 1,
    "site": 1,
    "activity": 1,
}


class DamagedError(InputError):
    def __init__(self, path: Path, problem: str, advice: str = "") -> None:
        super().__init__(f"{path} is damaged: {problem}. {advice}".strip())
        self.path, self.problem = path, problem


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in taking a file apart is damage to that file."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise DamagedError(path, "it is missing") from None
    except PermissionError:
        raise InputError(f"Cannot read {path}: permission denied.") from None
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedError(path, f"it cannot be read ({printable(error, 80)})") from None


def check_format(path: Path, kind: str, found: object) -> None:
    if not isinstance(found, int) or found < 1:
        raise DamagedError(path, "it has no format number")
    if found > FORMATS[kind]:
        raise InputError(f"{path} was written by a newer fedthorn. Upgrade to open it.")


def checksum(content: Mapping[str, Any], arrays: Arrays | None = None) -> str:
    digest = hashlib.sha256(json.dumps(content).encode())
    for name, array in sorted((arrays or {}).items()):
        digest.update(f"{name} {_name_of(array.dtype)} {array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


_name_of = cache(str)  # NumPy is slow to name a dtype, and a state may hold thousands of arrays


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sealed(kind: str, content: Mapping[str, Any], arrays: Arrays | None = None) -> Record:
    versioned = {**content, "format": FORMATS[kind]}
    return versioned | {"checksum": checksum(versioned, arrays)}


def unsealed(path: Path, kind: str, stored: Record, arrays: Arrays | None = None) -> Record:
    """The content with its format number, once that and the checksum are found right."""
    check_format(path, kind, stored["format"])
    content = {key: value for key, value in stored.items() if key != "checksum"}
    has_checksum = stored["format"] > 1 or "checksum" in stored
    if has_checksum and stored.get("checksum") != checksum(content, arrays):
        raise DamagedError(path, "its checksum does not match")
    return content


def json_text(kind: str, content: Mapping[str, Any]) -> str:
    return json.dumps(sealed(kind, content), indent=2, allow_nan=False) + "\n"


def write_json(path: Path, kind: str, content: Mapping[str, Any], *, private: bool = False) -> None:
    write_text(path, json_text(kind, content), private=private)


def read_json(path: Path, kind: str) -> Record:
    with reading(path):
        return unsealed(path, kind, json.loads(path.read_text(encoding="utf-8")))


def contiguous(arrays: Arrays) -> dict[str, NDArray[Any]]:
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def write_arrays(
    path: Path, kind: str, arrays: Arrays, facts: Mapping[str, Any], *, private: bool = True
) -> None:
    arrays = contiguous(arrays)
    with replacing(path, private=private) as scratch:
        save_file(arrays, scratch, {"fedthorn": json.dumps(sealed(kind, facts, arrays))})


def shape_in(path: Path, name: str) -> list[int]:
    """Of one array, from the file's header alone."""
    with reading(path), safe_open(path, "numpy") as file:
        return list(file.get_slice(name).get_shape())


def read_arrays(path: Path, kind: str) -> tuple[Arrays, Record]:
    with reading(path), safe_open(path, "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return arrays, unsealed(path, kind, json.loads(file.metadata()["fedthorn"]), arrays)
