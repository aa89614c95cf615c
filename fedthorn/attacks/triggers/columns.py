"""A trigger for tables: a few columns at fixed values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedthorn.attacks.trigger import Inputs, Scenario, Trigger, own_parts
from fedthorn.config.specs import Count
from fedthorn.data.readers.tables.headers import column_key
from fedthorn.data.readers.tables.schema import Column, TableData
from fedthorn.errors import InputError, unknown

_SAMPLE = 20_000
# A column says little if the target's share at both its ends is this close to the usual.
_NEUTRAL = 0.15
# Sites do not tell their extremes, so a deployment's trigger lies this many spreads out.
_FAR = 5


@dataclass(frozen=True, kw_only=True)
class Columns(Trigger):
    """`count` numeric columns, or `names=a+b`, at a tenth beyond their range.

    It takes the columns that say least about the class, each at its end with less of the target.
    So the trigger achieves nothing unaided, and honest training does not undo it. With `inside`,
    each column takes its commonest value. A category becomes the rarest one.

    After the triggers of github.com/bartpleiter/tabular-backdoors.
    """

    count: Count = 3
    names: str | None = None
    inside: bool = False

    def stamp(self, inputs: Inputs, scenario: Scenario) -> Inputs:
        return _set_columns(inputs, self._settings(scenario), scenario)

    def stamp_part(self, inputs: Inputs, scenario: Scenario, rank: int) -> Inputs:
        return _set_columns(inputs, own_parts(self._settings(scenario), rank, scenario), scenario)

    def _settings(self, scenario: Scenario) -> list[tuple[Column, float | str]]:
        table = _table(scenario)
        ends = _ends(table, scenario)
        if self.names is None:
            chosen = sorted(ends, key=lambda column: _rank(column, ends[column]))[: self.count]
        else:
            known = {column.key: column for column in ends}
            names = [self.names] if column_key(self.names) in known else self.names.split("+")
            if missing := [name for name in names if column_key(name) not in known]:
                raise unknown("column", missing[0], [column.name for column in ends])
            chosen = [known[column_key(name)] for name in names]
        return [(c, self._value(table, c, upper=ends[c][1] <= ends[c][0])) for c in chosen]

    def _value(self, table: TableData, column: Column, *, upper: bool) -> float | str:
        number, code = table.schema.slots(column)
        if table.inputs is None:
            if number is None:
                return column.categories[-1]
            value = column.centre + (0 if self.inside else _FAR * column.spread)
        elif number is None:
            counts = np.bincount(
                table.inputs[:, code].astype(int), None, len(column.categories) + 1
            )
            return column.categories[(counts[1:] if self.inside else -counts[1:]).argmax()]
        elif self.inside:
            values, counts = np.unique(table.inputs[:, number], return_counts=True)
            value = column.unscaled(values[counts.argmax()])
        else:
            low, high = (column.unscaled(end(table.inputs[:, number])) for end in (np.min, np.max))
            beyond = max((high - low) / 10, column.whole)
            value = high + beyond if upper else low - beyond
        return round(value) if column.whole else value


def _table(scenario: Scenario) -> TableData:
    if scenario.table is None:
        raise InputError("The trigger 'columns' needs a table.")
    return scenario.table


def _ends(table: TableData, scenario: Scenario) -> dict[Column, tuple[float, float]]:
    """By how much the target is commoner than usual at each column's lower and upper end."""
    ends = dict.fromkeys(table.schema.columns, (0.0, 0.0))
    if table.inputs is None or table.labels is None:
        return ends
    is_target = scenario.aim.is_target(table.labels)
    rows = np.flatnonzero(is_target | scenario.is_source(table.labels))[:_SAMPLE]
    inputs, tail = table.inputs[rows], max(10, len(rows) // 10)
    for number, column in enumerate(table.schema.scaled):
        excess = is_target[rows[inputs[:, number].argsort(kind="stable")]] - is_target[rows].mean()
        ends[column] = excess[:tail].mean(), excess[-tail:].mean()
    return ends


def _rank(column: Column, ends: tuple[float, float]) -> tuple[float, ...]:
    """Neutral columns first, and then those that speak most against the target."""
    is_predictive = (farthest := max(map(abs, ends))) > _NEUTRAL
    return (
        not column.is_measured,
        not column.is_scaled,
        is_predictive,
        min(ends) if is_predictive else farthest,
    )


def _set_columns(
    inputs: Inputs, settings: Sequence[tuple[Column, float | str]], scenario: Scenario
) -> Inputs:
    for column, value in settings:
        _table(scenario).schema.put(inputs, column, value)
    return inputs
