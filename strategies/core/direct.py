"""Sums that compiled loops take straight from large float32 replies, with no block between."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.threads import in_order

# In a smaller round they save less than the compiler's start costs over a whole run.
WORTHWHILE_VALUES = 1 << 23
# A piece of the base and of the result then stay in the second-level cache.
PIECE = 1 << 15
FEW_FOR_BLAS = 48
_FLOAT32 = np.dtype(np.float32)

# Each parameter's columns, and everyone's flat values. The base comes last.
Tensors = Sequence[tuple[slice, Sequence[NDArray[Any]]]]
Piece = tuple[slice, slice, Sequence[NDArray[Any]]]


class Measured(dict[str, NDArray[Any]]):
    """A valid reply, with the squared norms that its validation found along the way.

    `squares` has one for each parameter, counted from `base`.
    """

    base: Model
    squares: dict[str, float]


def squared_updates(arrays: Mapping[str, object], base: Model, layout: Layout) -> dict[str, float]:
    """For the parameters that are float32 arrays of the right shape, and turn out finite."""
    from fedthorn.strategies.numerics.compiled import squared_distance

    squares = {}
    for name, shape in layout.parameters.items():
        new, old = arrays.get(name), base[name]
        if type(new) is np.ndarray and new.shape == shape and new.dtype == old.dtype == _FLOAT32:
            squares[name] = squared_distance(new.ravel(), old.ravel())
    return {name: square for name, square in squares.items() if math.isfinite(square)}


def known_squares(models: Sequence[Model], base: Model, layout: Layout) -> Vector | None:
    """Each update's squared norm, if validation found them all."""
    names, totals = layout.parameters.keys(), []
    for model in models:
        if not (
            isinstance(model, Measured) and model.base is base and names <= model.squares.keys()
        ):
            return None
        totals.append(math.fsum(map(model.squares.__getitem__, names)))
    return np.array(totals)


def squared_distances(tensors: Tensors, centre: Vector | None) -> Iterator[Vector]:
    """Each update's, in one piece of the columns after another."""
    from fedthorn.strategies.numerics.compiled import squared_distance

    def measure(piece: Piece) -> Vector:
        columns, part, (*models, base) = piece
        origin = np.add(base[part], 0 if centre is None else centre[columns], dtype=float)
        return np.array([squared_distance(model[part], origin) for model in models])

    return in_order(measure, _pieces(tensors))


def weighted_sum(tensors: Tensors, weights: Vector) -> Vector:
    from fedthorn.strategies.numerics.compiled import add_update

    result = np.zeros(tensors[-1][0].stop)

    def add(piece: Piece) -> None:
        columns, part, (*models, base) = piece
        total, origin = result[columns], base[part]
        for weight, model in zip(weights.tolist(), models, strict=True):
            add_update(total, weight, model[part], origin)

    list(in_order(add, _pieces(tensors)))
    return result


def gram(block: Matrix) -> Matrix:
    from fedthorn.strategies.numerics.compiled import inner_products

    return inner_products(block) if len(block) <= FEW_FOR_BLAS else block @ block.T


def _pieces(tensors: Tensors) -> list[Piece]:
    return [
        (
            slice(span.start + at, min(span.start + at + PIECE, span.stop)),
            slice(at, at + PIECE),
            own,
        )
        for span, own in tensors
        for at in range(0, span.stop - span.start, PIECE)
    ]
