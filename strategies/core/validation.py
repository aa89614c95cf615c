"""Validation of what clients sent. A fault costs that client its turn, and nothing else."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.errors import printable
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.verdicts import Status, Verdict, client_order
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.threads import in_order

COUNT_CAP = 3
THREADED_SIZE = 500_000  # a smaller model is checked faster than threads can take turns
# Squares of larger values, summed over a model and squared again, would overflow float64.
LARGEST_VALUE = float(np.finfo(np.float32).max)


class InvalidReplyError(Exception):
    """Why one client's reply cannot be used."""


@dataclass(frozen=True)
class Submission:
    """What one client claims, before any check."""

    client: str
    arrays: object
    count: object


@dataclass(frozen=True)
class Intake:
    """The valid replies, in a fixed order, and a verdict for each client without one."""

    updates: Updates
    refused: tuple[Verdict, ...]

    def with_capped_counts(self) -> "Intake":
        counts = capped_counts(self.updates.counts)
        return replace(self, updates=replace(self.updates, counts=counts))


def admit(base: Model, layout: Layout, arrivals: Iterable[Submission | Verdict]) -> Intake:
    """Check each submission against the model that was sent. Verdicts pass straight through."""

    def checked(arrival: Submission | Verdict) -> tuple[float, Model] | Verdict:
        if isinstance(arrival, Verdict):
            return arrival
        try:
            return valid_count(arrival.count), valid_model(arrival.arrays, base, layout)
        except InvalidReplyError as fault:
            return Verdict(Status.INVALID, str(fault), client=arrival.client)

    ordered = sorted(arrivals, key=lambda arrival: client_order(arrival.client))
    results = in_order(checked, ordered) if layout.size > THREADED_SIZE else map(checked, ordered)
    ids, counts, models, refused = [], [], [], []
    for arrival, result in zip(ordered, results, strict=True):
        if isinstance(result, Verdict):
            refused.append(result)
            continue
        ids.append(arrival.client)
        counts.append(result[0])
        models.append(result[1])
    updates = Updates(tuple(ids), np.array(counts), layout, read_only(base), tuple(models))
    return Intake(updates, tuple(refused))


def finite_number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, Real):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


def valid_count(count: object) -> float:
    if count is None:
        raise InvalidReplyError("the example count is missing")
    number = finite_number(count)
    if number is None or not 1 / LARGEST_VALUE < number < LARGEST_VALUE:
        shown = f"{count:g}" if isinstance(count, float) else number or type(count).__name__
        raise InvalidReplyError(
            f"the example count must be a positive number, not {0 if number == 0 else shown}"
        )
    return number


def capped_counts(counts: Sequence[float] | Vector) -> Vector:
    """Counts are claims, so none may pass three times the median."""
    # Of two, the median is halfway to the lie.
    typical = np.median(counts) if len(counts) > 2 else min(counts, default=0)
    return np.asarray(np.minimum(counts, COUNT_CAP * typical), dtype=float)


def valid_model(arrays: object, base: Model, layout: Layout) -> Model:
    if not isinstance(arrays, Mapping):
        raise InvalidReplyError("the model is not a mapping of names to arrays")
    if missing := [name for name in base if name not in arrays]:
        raise InvalidReplyError(f"the array '{missing[0]}' is missing")
    if extra := [name for name in arrays if name not in base]:
        raise InvalidReplyError(f"the array '{printable(extra[0], 80)}' is not in the model")
    model = {name: _valid_array(name, arrays[name], base[name]) for name in base}
    for name in layout.variances:
        if (model[name] < 0).any():
            raise InvalidReplyError(f"the variance '{name}' is negative")
    return read_only(model)


def _valid_array(name: str, value: object, expected: NDArray[Any]) -> NDArray[Any]:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        raise InvalidReplyError(f"'{name}' is not a NumPy array of real numbers")
    array = np.asarray(value)
    if array.shape != expected.shape:
        raise InvalidReplyError(f"'{name}' has shape {array.shape}, not {expected.shape}")
    if array.dtype == expected.dtype == np.float32:  # one pass will do, since all of it is in range
        if not np.isfinite(array).all():
            raise InvalidReplyError(f"'{name}' holds NaN or infinity")
    elif array.size:
        low, high = array.min().item(), array.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            raise InvalidReplyError(f"'{name}' holds NaN or infinity")
        lowest, highest = value_range(expected.dtype)
        if low < lowest or high > highest:
            raise InvalidReplyError(f"'{name}' holds values too large for the model")
    return array


@cache
def value_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        largest = min(float(np.finfo(dtype).max), LARGEST_VALUE)
        return -largest, largest
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def read_only(model: Model) -> Model:
    views = {name: np.asarray(array, order="C").view() for name, array in model.items()}
    for view in views.values():
        view.flags.writeable = False
    return views
