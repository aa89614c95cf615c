"""Which arrays of a model are parameters, and where each lies in the flat vector."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.errors import InputError
from fedthorn.strategies.numerics.arrays import Vector

Model = Mapping[str, NDArray[Any]]

_VARIANCES = ("*running_var*", "*moving_variance*")
_STATISTICS = (*_VARIANCES, "*running_mean*", "*moving_mean*", "*num_batches_tracked*")
# The extremes that PyTorch's observers have seen, which start at infinity.
_OBSERVED = ("*.min_val", "*.max_val")
# Squares of larger values, summed over a model and squared again, would overflow float64.
LARGEST_VALUE = float(np.finfo(np.float32).max)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Layout:
    """Parameters are what defenses see. Buffers (counters, BatchNorm statistics) are not.

    `unbounded` names the buffers that hold infinities, as an attention mask does.
    """

    parameters: Mapping[str, tuple[int, ...]]
    buffers: tuple[str, ...] = ()
    variances: tuple[str, ...] = ()
    unbounded: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Model, buffers: Sequence[str] | None = None) -> Self:
        """Recognise buffers by dtype and name, or by the glob patterns in `buffers`."""
        unbounded = tuple(name for name, array in model.items() if _is_unbounded(name, array))
        if isinstance(buffers, str):
            buffers = [buffers]
        for pattern in buffers or ():
            if not any(matches(name, [pattern]) for name in model):
                raise InputError(f"The buffers pattern '{pattern}' matches no array of the model.")
        means, variances = _unnamed_statistics(model)
        patterns = (*_STATISTICS, *_OBSERVED, *means, *variances) if buffers is None else buffers
        kept_out = tuple(
            name
            for name, array in model.items()
            if array.dtype.kind != "f" or name in unbounded or matches(name, patterns)
        )
        parameters = {name: array.shape for name, array in model.items() if name not in kept_out}
        if not any(model[name].size for name in parameters):
            raise InputError("The global model has no floating-point parameters to aggregate.")
        variance_names = (name for name in kept_out if matches(name, (*_VARIANCES, *variances)))
        return cls(parameters, kept_out, tuple(variance_names), unbounded)

    @property
    def spans(self) -> dict[str, slice]:
        spans, start = {}, 0
        for name, shape in self.parameters.items():
            spans[name] = slice(start, start + int(np.prod(shape)))
            start = spans[name].stop
        return spans

    @property
    def size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.parameters.values())

    @property
    def layers(self) -> list[list[str]]:
        """Names by layer: each matrix or kernel, with the vectors that follow it."""
        layers: list[list[str]] = []
        for name, shape in self.parameters.items():
            if len(shape) > 1 or not layers:
                layers.append([])
            layers[-1].append(name)
        return layers

    def flatten(self, model: Model) -> Vector:
        return np.concatenate([np.ravel(model[name]) for name in self.parameters], dtype=float)


def _is_unbounded(name: str, array: NDArray[Any]) -> bool:
    if array.dtype.kind in "biuf":
        if array.dtype.kind != "f" or not array.size:
            return False
        largest = max(-float(array.min()), float(array.max()))
        if not np.isnan(largest):
            return largest > LARGEST_VALUE
    raise InputError(f"The global model's '{name}' must hold finite real numbers, or a mask's inf.")


def _unnamed_statistics(model: Model) -> tuple[list[str], list[str]]:
    """Running means and variances in a model sent as a plain list, with keys "0", "1", ...

    Both PyTorch and Keras store four vectors of one length in a row, the variance last.
    PyTorch may leave out the first two, but always follows them with a scalar counter.
    """
    names, arrays = list(model), list(model.values())
    means, variances, run = [], [], 0
    for at, array in enumerate(arrays):
        run = run + 1 if at and array.shape == arrays[at - 1].shape else 1
        following = arrays[at + 1].shape if at + 1 < len(arrays) else None
        ends_run = array.ndim == 1 and following != array.shape
        enough = run >= (2 if following == () else 4)
        if names[at].isdigit() and ends_run and enough and (array >= 0).all() and array.any():
            means.append(names[at - 1])
            variances.append(names[at])
    return means, variances
