"""Copying a range of columns out of everyone's arrays, across the borders between them."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedthorn.strategies.core import direct
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.numerics.arrays import Vector

Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Reader:
    """`everyone` ends with the base, and so does each block."""

    everyone: Sequence[Model]
    layout: Layout
    positions: Mapping[str, Indices]

    @cached_property
    def tensors(self) -> direct.Tensors:
        return [
            (span, [model[name].ravel() for model in self.everyone])
            for name, span in self.layout.spans.items()
        ]

    @cached_property
    def is_float32(self) -> bool:
        dtypes = (model[name].dtype for model in self.everyone for name in self.layout.parameters)
        return set(dtypes) == {np.dtype(np.float32)}

    @cached_property
    def is_direct(self) -> bool:
        """Whether compiled loops can read the replies as they are, and are worth their start."""
        is_large = (len(self.everyone) - 1) * self.layout.size >= direct.WORTHWHILE_VALUES
        return is_large and not self.positions and self.is_float32

    def values(self, columns: slice, dtype: DTypeLike) -> NDArray[Any]:
        """The models' own values."""
        rows = self._empty(columns, dtype)
        for index, part, target in self._parts(columns):
            chosen = part if self._chosen[index] is None else self._chosen[index][part]
            sources = [source[chosen][None] for source in self.tensors[index][1]]
            np.concatenate(sources, out=rows[:, target])
        return rows

    def updates(self, columns: slice, dtype: DTypeLike, factors: Vector | None) -> NDArray[Any]:
        """Each model less the base, times its factor."""
        if not self.is_direct:
            rows = self.values(columns, dtype)
            rows[:-1] -= rows[-1]
            if factors is not None:
                rows[:-1] *= factors[:, None]
            return rows
        from fedthorn.strategies.numerics.compiled import read_updates

        rows = self._empty(columns, dtype)
        factors = np.full(len(rows) - 1, 1 if factors is None else factors, dtype)
        for index, part, target in self._parts(columns):
            read_updates(self._addresses[index], part.start, part.stop, factors, rows, target.start)
        return rows

    def _empty(self, columns: slice, dtype: DTypeLike) -> NDArray[Any]:
        return np.empty((len(self.everyone), columns.stop - columns.start), dtype)

    def _parts(self, columns: slice) -> Iterator[tuple[int, slice, slice]]:
        """Each parameter that the columns touch: its number, its part, and that part's place."""
        at = columns.start
        while at < columns.stop:
            index = bisect_right(self.tensors, at, key=lambda tensor: tensor[0].stop)
            span = self.tensors[index][0]
            until = min(columns.stop, span.stop)
            part = slice(at - span.start, until - span.start)
            yield index, part, slice(at - columns.start, until - columns.start)
            at = until

    @cached_property
    def _chosen(self) -> list[Any]:
        return [self.positions.get(name) for name in self.layout.parameters]

    @cached_property
    def _addresses(self) -> list[NDArray[np.uintp]]:
        """Of the arrays in `tensors`, which keeps them alive. Compiled loops check no bounds."""
        if any(a.size != span.stop - span.start for span, own in self.tensors for a in own):
            raise ValueError("A model's array does not have the size that the layout gives it.")
        return [np.array([a.ctypes.data for a in own], np.uintp) for _, own in self.tensors]
