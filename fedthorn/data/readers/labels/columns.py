"""A table's columns of labels, for a target to read. This module imports Arrow."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.readers.labels import label_sets
from fedthorn.data.readers.labels.cells import is_unknown, number_values, with_label
from fedthorn.data.readers.tables.cells import UNKNOWN, Cells
from fedthorn.data.readers.tables.files import Table, table_of
from fedthorn.data.targets import checks, labels
from fedthorn.data.targets.target import Labelled


class _Gathered(Table):
    """Its rows may come from several files, so each place is given in full."""

    def place(self, row: int) -> str:
        return str(self.places[row])


@dataclass(frozen=True)
class LabelColumns:
    """A row whose label is blank, or one such as NA, is left out."""

    table: Table

    @classmethod
    def first(cls, count: int, table: Table) -> Self:
        return cls(replace(table, names=table.names[:count], columns=table.columns[:count]))

    @classmethod
    def of_array(cls, where: str, array: NDArray[Any], names: Sequence[str] = ()) -> Self:
        """It has a value, or a row of values, for each example."""
        columns = array.reshape(len(array), -1).T
        names = names or (["labels"] if len(columns) == 1 else [*map(str, range(len(columns)))])
        return cls(table_of(where, dict(zip(names, columns, strict=True))))

    @classmethod
    def of_rows(
        cls, where: str, names: Sequence[str], rows: Sequence[Sequence[Any]], separator: str
    ) -> Self:
        places, *columns = zip(*rows, strict=True)
        cells = ([_as_cell(value) for value in column] for column in columns)
        table = table_of(where, dict(zip(names, cells, strict=True)))
        full = np.array(places, object)
        return cls(_Gathered(where, table.names, table.columns, full, separator=separator))

    def classes(self) -> Labelled:
        if len(self.table.names) > 1 and (named := self._one_hot()):
            return named.classes()
        table, cells = self.table, self._one_column()
        notes = with_label(table, is_known := ~is_unknown(cells, UNKNOWN)[cells.of_row])
        cells = Cells(table.without(np.flatnonzero(~is_known)), 0) if notes else cells
        found = number_values(cells, "labels", labels.MAX_CLASSES, checks.OTHER_TARGETS)
        return Labelled(*found, is_known, notes)

    def numbers(self) -> Labelled:
        cells = self._one_column()
        if (words := cells.is_word(cells.numbers)).any():
            raise cells.refusal(words, "which is no number. Correct it, or leave the cell blank")
        is_known = ~np.isnan(values := cells.numbers[cells.of_row])
        return Labelled(values[is_known], (), (), is_known, with_label(self.table, is_known))

    def label_sets(self) -> Labelled:
        return label_sets.read(self.table)

    def _one_hot(self) -> "LabelColumns | None":
        """The name of each row's column with a 1, if all its others hold 0."""
        values = np.column_stack([column.to_numpy() for column in self.table.columns])
        is_one = values == 1
        if not ((is_one | (values == 0)).all() and (is_one.sum(axis=1) == 1).all()):
            return None
        return self.of_array(self.table.where, np.array(self.table.names)[is_one.argmax(axis=1)])

    def _one_column(self) -> Cells:
        if len(self.table.names) > 1:
            raise checks.not_classes(self.table.where, "several labels to a row", "labels")
        return Cells(self.table, 0)


def _as_cell(value: object) -> object:
    return json.dumps(value, default=str) if isinstance(value, list) else value
