"""The K x D matrix of client updates, without ever building it."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fedthorn.errors import InputError
from fedthorn.strategies.core import direct
from fedthorn.strategies.core.layout import Layout, Model, matches
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import ranked
from fedthorn.strategies.numerics.linear import Choice, Linear, Scaling
from fedthorn.strategies.numerics.threads import in_order

T = TypeVar("T")
Indices = NDArray[np.intp]

# Small enough for the last-level cache, and large enough that threads rarely wait for each other.
BLOCK_VALUES = 1 << 19
MIN_BLOCK_COLUMNS = 1056  # with a power of two, a column's values would evict each other


@dataclass(frozen=True, eq=False)
class Updates:
    """A lazy, read-only view with one row for each client: its parameters minus the base's.

    Everything is computed in float64, a block of columns at a time. Sums over blocks are added
    from left to right, so the number of cores never changes a result.
    """

    ids: tuple[str, ...]
    counts: Vector
    layout: Layout
    base: Model
    models: tuple[Model, ...]
    block_columns: int | None = None
    transforms: tuple[Callable[[Matrix], Matrix], ...] = ()
    positions: Mapping[str, Indices] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def size(self) -> int:
        return self.layout.size

    def blocks(self) -> Iterator[tuple[slice, Matrix]]:
        """Yield each range of columns with its values, in a fresh array that fits in cache."""
        for columns in self._ranges():
            yield columns, self._block(columns)

    def each(self, work: Callable[[slice, Matrix], T]) -> list[T]:
        """What `work(columns, block)` returns for every block. It runs on all cores at once."""
        return list(self._results(lambda at: work(at, self._block(at))))

    def total(self, work: Callable[[slice, Matrix], Any]) -> NDArray[np.float64]:
        """The sum of what `work(columns, block)` returns. It runs on all cores at once."""
        return _summed(self._results(lambda at: work(at, self._block(at))))

    def _results(self, work: Callable[[slice], T]) -> Iterator[T]:
        ranges = self._ranges()
        scratch = 8 * len(self.models) * (2 * ranges[0].stop + len(self.models)) if ranges else 1
        return in_order(work, ranges, scratch)

    def _ranges(self) -> list[slice]:
        width = self.block_columns or max(BLOCK_VALUES // len(self.models), MIN_BLOCK_COLUMNS)
        size = self.size
        return [slice(start, min(start + width, size)) for start in range(0, size, width)]

    @cached_property
    def _tensors(self) -> list[tuple[slice, Indices | None, list[NDArray[Any]]]]:
        """Each parameter's columns, its sampled positions if any, and everyone's flat values."""
        everyone = (*self.models, self.base)
        return [
            (span, self.positions.get(name), [model[name].reshape(1, -1) for model in everyone])
            for name, span in self.layout.spans.items()
        ]

    def _block(self, columns: slice) -> Matrix:
        return self._transformed(self._read(columns)[:-1])

    def _read(self, columns: slice) -> Matrix:
        """The updates in these columns, and the base as the last row."""
        rows = self._gather(columns, np.float64)
        rows[:-1] -= rows[-1]
        return rows

    def _gather(self, columns: slice, dtype: DTypeLike) -> NDArray[Any]:
        """The models' own values in these columns, and the base as the last row."""
        rows = np.empty((len(self.models) + 1, columns.stop - columns.start), dtype)
        at = columns.start
        while at < columns.stop:
            index = bisect_right(self._tensors, at, key=lambda tensor: tensor[0].stop)
            span, positions, sources = self._tensors[index]
            until = min(columns.stop, span.stop)
            part = slice(at - span.start, until - span.start)
            chosen = part if positions is None else positions[part]
            target = rows[:, at - columns.start : until - columns.start]
            np.concatenate([source[:, chosen] for source in sources], out=target)
            at = until
        return rows

    def _transformed(self, block: Matrix) -> Matrix:
        for transform in self.transforms:
            block = transform(block)
        return block

    def layers(self, *patterns: str) -> Self:
        """Only the parameters whose names match one of these glob patterns."""
        chosen = {n: shape for n, shape in self.layout.parameters.items() if matches(n, patterns)}
        if not chosen:
            raise InputError(f"No parameter of the model matches {', '.join(patterns)}.")
        return replace(self, layout=Layout(chosen))

    def moved(self) -> Self:
        """Without the parameters that nobody changed, such as frozen layers that are sent along.

        Judge clients by this view, so that such arrays make no difference.
        """
        shapes = {
            name: shape
            for name, shape in self.layout.parameters.items()
            if any(_differ(model[name], self.base[name]) for model in self.models)
        }
        whole = len(shapes) in (0, len(self.layout.parameters))
        return self if whole else replace(self, layout=Layout(shapes))

    def at(self, positions: Mapping[str, Indices]) -> Self:
        """Only these positions in the flattened values of these parameters."""
        shapes = {name: chosen.shape for name, chosen in positions.items()}
        return replace(self, layout=Layout(shapes), positions=positions)

    def sampled(self, limit: int, rng: np.random.Generator) -> Self:
        """At most `limit` columns, drawn at random."""
        if self.size <= limit:
            return self
        drawn = np.sort(rng.choice(self.size, limit, replace=False))
        return self.at(
            {
                name: drawn[slice(*np.searchsorted(drawn, [span.start, span.stop]))] - span.start
                for name, span in self.layout.spans.items()
            }
        )

    def take(self, rows: Sequence[int] | Indices) -> Self:
        """Only these clients, in this order."""
        rows = np.asarray(rows, dtype=np.intp)
        fewer = replace(self, ids=tuple(self.ids[row] for row in rows), counts=self.counts[rows])
        if self.transforms:  # they were written for all rows, so choose afterwards
            return fewer.map(Choice(rows, len(self)))
        return replace(fewer, models=tuple(self.models[row] for row in rows))

    def map(self, transform: Callable[[Matrix], Matrix]) -> Self:
        """Apply `transform` to each block. It must treat every column on its own."""
        return replace(self, transforms=(*self.transforms, transform))

    def scaled(self, factors: Vector) -> Self:
        return self.map(Scaling(factors))

    def gram(self, *, with_base: bool = False) -> Matrix:
        """All inner products between updates. `with_base` adds the base as the last row."""

        def products(columns: slice) -> Matrix:
            rows = self._read(columns)
            if self.transforms:
                rows = np.vstack([self._transformed(rows[:-1]), rows[-1]])
            rows = rows if with_base else rows[:-1]
            return rows @ rows.T

        return _summed(self._results(products)) if self.size else np.zeros((len(self),) * 2)

    @cached_property
    def norms(self) -> Vector:
        return self.distances()

    def distances(self, centre: Vector | None = None) -> Vector:
        """Each update's distance from a vector of length D, or from zero."""
        is_plain = centre is None and not (self.transforms or self.positions)
        known = direct.known_squares(self.models, self.base, self.layout) if is_plain else None
        if known is not None:
            return np.sqrt(known)
        if tensors := self._direct():
            return np.sqrt(_summed(direct.squared_distances(tensors, centre)))

        def squares(columns: slice, block: Matrix) -> Vector:
            if centre is not None:
                block -= centre[columns]
            return np.asarray(np.vecdot(block, block))

        return np.sqrt(np.zeros(len(self)) + self.total(squares))

    def _direct(self) -> direct.Tensors:
        """Nothing, unless the replies can be read as they are, and are large enough for it."""
        is_large = len(self) * self.size >= direct.WORTHWHILE_VALUES
        if self.positions or not (is_large and self._is_plain_float32):
            return []
        everyone = (*self.models, self.base)
        return [
            (span, [model[name].ravel() for model in everyone])
            for name, span in self.layout.spans.items()
        ]

    @property
    def _is_plain_float32(self) -> bool:
        names, everyone = self.layout.parameters, (*self.models, self.base)
        dtypes = (model[name].dtype for model in everyone for name in names)
        return not self.transforms and set(dtypes) == {np.dtype(np.float32)}

    def dot(self, vector: Vector) -> Vector:
        """Each update's inner product with a vector of length D."""
        return np.zeros(len(self)) + self.total(lambda columns, block: block @ vector[columns])

    def reduce(self, rule: Callable[[Matrix], Vector], *, parallel: bool = False) -> Vector:
        """The vector that `rule` gives, when it turns each column into one value.

        A rule that draws no random numbers and keeps no tally can run in `parallel`.
        """
        result = np.empty(self.size)

        def store(columns: slice, block: Matrix) -> None:
            result[columns] = rule(block)

        if parallel:
            self.each(store)
        else:
            for columns, block in self.blocks():
                store(columns, block)
        return result

    def trimmed_mean(self, cut: int) -> Vector:
        """Each column's mean, without its `cut` lowest and highest values."""
        middle = range(cut, len(self) - cut)
        if not self._is_plain_float32:
            return self.reduce(lambda block: ranked(block, middle).mean(axis=0), parallel=True)
        result = np.empty(self.size)

        # float32 sorts twice as fast, and the base can be subtracted later: it changes no order.
        def store(columns: slice) -> None:
            rows = self._gather(columns, np.float32)
            result[columns] = np.subtract(ranked(rows[:-1], middle), rows[-1], dtype=float).mean(0)

        list(self._results(store))
        return result

    def median(self) -> Vector:
        return self.trimmed_mean((len(self) - 1) // 2)

    def combine(self, coefficients: ArrayLike) -> Vector:
        """The sum of the updates, each times its coefficient."""
        weights = np.asarray(coefficients, dtype=float)
        source, linear = self, [step for step in self.transforms if isinstance(step, Linear)]
        if linear and len(linear) == len(self.transforms):
            for step in reversed(linear):
                weights = step.pulled(weights)
            rows = len(weights)
            source = replace(self, ids=("",) * rows, counts=np.ones(rows), transforms=())
        used = np.flatnonzero(weights)
        if not used.size:
            return np.zeros(self.size)
        if len(used) < len(source):
            source, weights = source.take(used), weights[used]
        if tensors := source._direct():
            return direct.weighted_sum(tensors, weights)
        return source.reduce(lambda block: weights @ block, parallel=True)

    def shares(self, rows: Sequence[int] | Indices | None = None) -> Vector:
        """Coefficients that average `rows`, or all clients, by example count."""
        chosen = slice(None) if rows is None else np.asarray(rows, dtype=np.intp)
        shares = np.zeros(len(self))
        shares[chosen] = self.counts[chosen] / self.counts[chosen].max()
        shares /= shares.sum()
        return shares

    def dense(self) -> Matrix:
        """The whole matrix. Only for a view of few columns."""
        return self._block(slice(0, self.size))


def fixed_positions(size: int, limit: int) -> Indices:
    """At most `limit` positions among `size`, the same ones every time."""
    if size <= limit:
        return np.arange(size)
    return np.sort(np.random.default_rng(size).choice(size, limit, replace=False))


def _differ(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """The first few values nearly always tell."""
    return bool((one.flat[:64] != other.flat[:64]).any() or (one != other).any())


def _summed(parts: Iterator[Any]) -> NDArray[np.float64]:
    total = np.array(next(parts, 0.0), dtype=float)
    for part in parts:
        total += part
    return total
