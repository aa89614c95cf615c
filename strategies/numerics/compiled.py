"""The loops that NumPy cannot make fast. They give what NumPy would, up to the order of sums.

Compiling takes two seconds, so Numba keeps the machine code beside the bytecode, or else in the
user's cache. benchmarks/speed.md compares the choices.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.sorting_network import exchanges

Indices = NDArray[np.uintp]
Loop = TypeVar("Loop", bound=Callable[..., Any])

# Columns that are sorted together. Their values then stay in the first-level cache.
LANES = 32
PRODUCT_COLUMNS = 1024


def _compiled(**options: Any) -> Callable[[Loop], Loop]:
    def decorate(loop: Loop) -> Loop:
        dispatcher: Any = njit(loop, nogil=True, **options)
        with suppress(RuntimeError):  # a read-only container has nowhere to keep it
            dispatcher.enable_caching()
        return cast(Loop, dispatcher)

    return decorate


def ranked_by_network(block: Matrix, ranks: tuple[int, ...]) -> Matrix:
    """A fixed list of exchanges has no branches, so it sorts many short columns at once."""
    found = np.empty((len(ranks), block.shape[1]), block.dtype)
    pairs = exchanges(len(block), ranks)
    _rank(np.ascontiguousarray(block), pairs, np.array(ranks, np.uintp), found)
    return found


@intrinsic
def _exchange(typing: Any, tile: Any, low: Any, high: Any) -> Any:
    """Rows `low` and `high` become their minimum and maximum.

    As a loop this stays scalar and takes three times as long: LLVM cannot rule out that the two
    rows overlap. As a comparison and a choice, it can become masked stores, which are slower still.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row = ir.VectorType(context.get_value_type(tile.dtype), LANES)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        rows = builder.bitcast(data, row.as_pointer())
        places = [builder.gep(rows, [index]) for index in arguments[1:]]
        values = [builder.load(place, align=4, typ=row) for place in places]
        for place, operation in zip(places, ("minnum", "maxnum"), strict=True):
            name = f"llvm.{operation}.v{LANES}f{tile.dtype.bitwidth}"
            function = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(row, [row] * 2))
            builder.store(builder.call(function, values, fastmath=("nnan",)), place, align=4)

    return types.void(tile, low, high), generate


@_compiled()
def _rank(block: Matrix, pairs: Indices, ranks: Indices, found: Matrix) -> None:
    rows, columns = block.shape
    tile = np.zeros((rows, LANES), block.dtype)
    for start in range(0, columns, LANES):
        # Unsigned indices spare the check for negative ones, which would stop vectorisation.
        first, width = np.uintp(start), np.uintp(min(LANES, columns - start))
        for row in range(rows):
            for lane in range(width):
                tile[row, lane] = block[row, first + lane]
        for step in range(len(pairs)):
            _exchange(tile, pairs[step, 0], pairs[step, 1])  # type: ignore[call-arg]
        for row in range(len(ranks)):
            rank = ranks[row]
            for lane in range(width):
                found[row, first + lane] = tile[rank, lane]


@_compiled()
def scale_by_side(block: Matrix, low: Vector, high: Vector, factors: Vector) -> None:
    """Multiply the values inside a fence by the first factor, and the others by the second.

    With constants for these, LLVM would use masked stores, which take four times as long.
    """
    inside, outside = factors[0], factors[1]
    for row in range(len(block)):
        values = block[row]
        for at in range(len(values)):
            value = values[at]
            values[at] = value * (outside if (value < low[at]) | (value > high[at]) else inside)


@intrinsic
def _float32_at(typing: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float32)  # type: ignore[no-untyped-call]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate


@_compiled()
def _values_at(address: int, start: int, stop: int) -> Any:
    return carray(_float32_at(address), stop)[start:]  # type: ignore[call-arg]


@_compiled()
def read_updates(
    addresses: Indices, start: int, stop: int, factors: Vector, rows: Matrix, first: int
) -> None:
    """Fill `rows` from column `first` on. The base is the last array, and stays as it is.

    Addresses let one call read everyone's arrays. A tuple would be compiled for each length.
    """
    base, own = rows[len(factors), first:], _values_at(addresses[-1], start, stop)
    for at in range(len(own)):
        base[at] = own[at]
    for row in range(len(factors)):
        own = _values_at(addresses[row], start, stop)
        target, factor = rows[row, first:], factors[row]
        for at in range(len(own)):
            target[at] = (own[at] - base[at]) * factor


@_compiled(fastmath={"reassoc"})  # so that the sum can be taken in several lanes
def squared_distance(values: NDArray[np.float32], origin: NDArray[Any]) -> float:
    total = 0.0
    for at in range(len(values)):
        total += (np.float64(values[at]) - origin[at]) ** 2
    return total


@_compiled()
def add_update(
    total: Vector, weight: float, values: NDArray[np.float32], base: NDArray[np.float32]
) -> None:
    for at in range(len(values)):
        total[at] += weight * (np.float64(values[at]) - base[at])


@_compiled(fastmath={"reassoc", "contract"})
def inner_products(block: Matrix) -> Matrix:
    """`block @ block.T`. For few rows it is twice as fast as BLAS, which first copies them.

    Three rows meet three others at a time, so that each value that is loaded is used thrice.
    """
    rows, last = len(block), len(block) - 1
    found = np.zeros((rows + 2, rows + 2))
    for start in range(0, block.shape[1], PRODUCT_COLUMNS):
        part = slice(start, start + PRODUCT_COLUMNS)
        for i in range(0, rows, 3):
            a, b, c = block[i, part], block[min(i + 1, last), part], block[min(i + 2, last), part]
            for j in range(i, rows, 3):
                x, y = block[j, part], block[min(j + 1, last), part]
                z = block[min(j + 2, last), part]
                ax = ay = az = bx = by = bz = cx = cy = cz = block.dtype.type(0)
                for k in range(len(a)):
                    ax, ay, az = ax + a[k] * x[k], ay + a[k] * y[k], az + a[k] * z[k]
                    bx, by, bz = bx + b[k] * x[k], by + b[k] * y[k], bz + b[k] * z[k]
                    cx, cy, cz = cx + c[k] * x[k], cy + c[k] * y[k], cz + c[k] * z[k]
                for k, total in enumerate((ax, ay, az, bx, by, bz, cx, cy, cz)):
                    found[i + k // 3, j + k % 3] += total
    for i in range(rows):
        for j in range(i):
            found[i, j] = found[j, i]
    return found[:rows, :rows]
