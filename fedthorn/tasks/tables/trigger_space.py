"""The values that an audit tries in a table's columns, under their own names."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedthorn.data.readers.tables.schema import Column, Inputs, Schema
from fedthorn.detectors.audit.columns import ColumnSpace, Setting, values_to_try

MOST_CATEGORIES = 100


@dataclass(frozen=True)
class NamedColumns(ColumnSpace):
    schema: Schema

    def settings(self, rows: Inputs) -> list[Setting]:
        found, row = [], np.zeros_like(rows[:1])
        for column in self.schema.columns:
            number, _ = self.schema.slots(column)
            numbers = [] if number is None else _numbers(column, rows[:, number])
            values: list[float | str] = [*column.categories[:MOST_CATEGORIES], *numbers]
            for value in values:
                self.schema.put(row, column, value)
                text = Schema((column,)).describe(row[0, self._slots(column)])[column.name]
                found.append(self._setting(row[0], column, text))
        return found

    def of_row(self, row: Inputs) -> list[Setting]:
        texts = self.schema.describe(row)
        return [self._setting(row, column, texts[column.name]) for column in self.schema.columns]

    def numbers(self, rows: Tensor) -> Tensor:
        return rows[:, : len(self.schema.scaled)]

    def perturb_trigger(self, clean: Tensor, stamped: Tensor, rng: np.random.Generator) -> Tensor:
        """Nothing lies between two categories."""
        loose, numbers = super().perturb_trigger(clean, stamped, rng), len(self.schema.scaled)
        loose[:, numbers:] = stamped[:, numbers:]
        return loose

    def _slots(self, column: Column) -> list[int]:
        return [slot for slot in self.schema.slots(column) if slot is not None]

    def _setting(self, row: Inputs, column: Column, text: str) -> Setting:
        slots = self._slots(column)
        return Setting(column.name, text, tuple(slots), tuple(row[slots].tolist()))


def _numbers(column: Column, scaled: Inputs) -> list[float]:
    tried = values_to_try(np.array([column.unscaled(value) for value in scaled]))
    return [round(value) if column.whole else value for value in tried]
