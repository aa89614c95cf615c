"""Turning a defense's step, and the clients' buffers, back into a model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.validation import THREADED_SIZE, value_range
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.threads import in_order

CHUNK = 1 << 15  # so that the float64 sums stay in cache


def merged_model(updates: Updates, delta: Vector) -> dict[str, NDArray[Any]]:
    """The base moved by `delta`, with its names, shapes and dtypes. Buffers take the median."""
    spans = updates.layout.spans

    def merged(name: str) -> NDArray[Any]:
        if name not in spans:
            return median_array(updates, name)
        return keep_positive(updates, name, moved_array(updates.base[name], delta[spans[name]]))

    names = list(updates.base)
    arrays = in_order(merged, names) if delta.size > THREADED_SIZE else map(merged, names)
    return dict(zip(names, arrays, strict=True))


def copied(model: Model) -> dict[str, NDArray[Any]]:
    return {name: array.copy() for name, array in model.items()}


def moved_array(old: NDArray[Any], step: Vector) -> NDArray[Any]:
    before, after, limits = old.reshape(-1), np.empty(old.size, old.dtype), value_range(old.dtype)
    for start in range(0, old.size, CHUNK):
        part = slice(start, start + CHUNK)
        np.clip(before[part] + step[part], *limits, out=after[part])
    return after.reshape(old.shape)


def median_array(updates: Updates, name: str) -> NDArray[Any]:
    dtype = updates.base[name].dtype
    stack = np.stack([model[name].astype(dtype) for model in updates.models])
    if dtype.kind == "f" and name not in updates.layout.unbounded:  # whose sums would overflow
        return np.asarray(np.median(stack.astype(float), axis=0), dtype=dtype)
    return np.array(np.sort(stack, axis=0)[(len(stack) - 1) // 2])


def keep_positive(updates: Updates, name: str, new: NDArray[Any]) -> NDArray[Any]:
    """An unnamed vector that is positive for the server and most clients may be a variance."""
    if name.isdigit() and new.ndim == 1 and (new <= 0).any() and (updates.base[name] > 0).all():
        median = median_array(updates, name)
        if (median > 0).all():
            return np.where(new > 0, new, median)
    return new
