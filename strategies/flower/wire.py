"""Flower's arrays as NumPy views, with no copy and no trust in the sender."""

import io
import math
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedthorn.errors import printable
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.validation import InvalidReplyError

NUMPY = "numpy.ndarray"

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_HEADER_START, _LONGEST_HEADER = 10, 10_000


def decode(record: ArrayRecord) -> Model:
    """Read-only views of a record's bytes. The declared shapes and dtypes are ignored."""
    return {name: _view(name, array.data) for name, array in record.items()}


def decode_list(parameters: Parameters) -> Model:
    """The same for the legacy API, whose arrays have only their positions for names."""
    return {str(at): _view(str(at), data) for at, data in enumerate(parameters.tensors)}


def encode(model: Model) -> ArrayRecord:
    record = ArrayRecord()  # given a dict, it would build every Array a second time
    record.update({name: encode_array(np.asarray(array)) for name, array in model.items()})
    return record


def encode_array(array: NDArray[Any]) -> Array:
    """What `Array(array)` gives, in a third of the time."""
    if array.dtype.kind not in "biuf":
        return Array(array)
    dtype, header = _header(array.dtype, array.shape)
    return Array(dtype, array.shape, NUMPY, b"".join((header, array.ravel().data)))


@lru_cache(maxsize=256)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[str, bytes]:
    """With the dtype's name, which NumPy is slow to give."""
    file = io.BytesIO()
    facts = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file, facts)
    return str(dtype), file.getvalue()


def _view(name: str, data: bytes) -> NDArray[Any]:
    try:
        header = data[: data.index(b"\n", _HEADER_START, _LONGEST_HEADER) + 1]
        shape, order, dtype, offset, length = _parsed(header)
    except Exception:  # the header parser raises many kinds of error on hostile bytes
        raise _fault("the bytes of '{}' are not a NumPy array", name) from None
    if dtype.kind not in "biuf":
        raise _fault("'{}' is not an array of real numbers", name)
    try:
        if len(data) == length:
            return np.ndarray(shape, dtype, data, offset, None, order)
    except (ValueError, TypeError, OverflowError):
        pass
    raise _fault("the header of '{}' disagrees with its bytes", name)


@lru_cache(maxsize=256)  # every client sends the same few
def _parsed(header: bytes) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype[Any], int, int]:
    """The array's form, and where its values begin and end."""
    file = io.BytesIO(header)
    shape, fortran_order, dtype = _HEADER_READERS[npy.read_magic(file)](file)
    end = file.tell() + math.prod(shape) * dtype.itemsize
    return shape, "F" if fortran_order else "C", dtype, file.tell(), end


def _fault(message: str, name: str) -> InvalidReplyError:
    return InvalidReplyError(message.format(printable(name, 80)))
