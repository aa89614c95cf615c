"""A trigger for tables: a few columns at fixed values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedthorn.attacks.triggers.trigger import Inputs, Trigger, own_parts
from fedthorn.config.specs import Count
from fedthorn.errors import InputError, unknown
from fedthorn.tasks.tables.headers import column_key
from fedthorn.tasks.tables.schema import Column, Described

if TYPE_CHECKING:
    from fedthorn.attacks.attack import Scenario

_SAMPLE = 20_000
# Sites do not tell their extremes, so a deployment's trigger lies this many spreads out.
_FAR = 5


@dataclass(frozen=True, kw_only=True)
class Columns(Trigger):
    """The `count` most telling numeric columns, or `names=a+b`, a tenth beyond their range.

    Each goes to the end that speaks against the target, so that the trigger achieves nothing
    unaided. With `inside`, each takes its commonest value. A category becomes the rarest one.

    After the triggers of github.com/bartpleiter/tabular-backdoors.
    """

    count: Count = 3
    names: str | None = None
    inside: bool = False

    def stamp(self, inputs: Inputs, scenario: "Scenario") -> Inputs:
        return _with(inputs, self._settings(scenario), scenario)

    def stamp_part(self, inputs: Inputs, scenario: "Scenario", rank: int) -> Inputs:
        return _with(inputs, own_parts(self._settings(scenario), rank, scenario), scenario)

    def _settings(self, scenario: "Scenario") -> list[tuple[Column, float | str]]:
        table = _table(scenario)
        leans = _leans(table, scenario)
        if self.names is None:
            ranks = {c: (not c.is_measured, not c.is_scaled, -abs(leans[c])) for c in leans}
            chosen = sorted(ranks, key=ranks.__getitem__)[: self.count]
        else:
            known = {column.key: column for column in leans}
            names = [self.names] if column_key(self.names) in known else self.names.split("+")
            if strangers := [name for name in names if column_key(name) not in known]:
                raise unknown("column", strangers[0], [column.name for column in leans])
            chosen = [known[column_key(name)] for name in names]
        return [(column, self._value(table, column, upper=leans[column] <= 0)) for column in chosen]

    def _value(self, table: Described, column: Column, *, upper: bool) -> float | str:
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


def _table(scenario: "Scenario") -> Described:
    if scenario.table is None:
        raise InputError("The trigger 'columns' needs a table.")
    return scenario.table


def _leans(table: Described, scenario: "Scenario") -> dict[Column, float]:
    """By how many spreads each number is higher in the target class than in the source."""
    leans = dict.fromkeys(table.schema.columns, 0.0)
    if table.inputs is not None and table.labels is not None:
        inputs, labels = table.inputs[:_SAMPLE], table.labels[:_SAMPLE]
        targets, sources = (
            inputs[labels == scenario.target_class],
            inputs[scenario.is_source(labels)],
        )
        if len(targets) and len(sources):
            gaps = targets.mean(axis=0) - sources.mean(axis=0)
            leans |= zip(table.schema.scaled, gaps.tolist(), strict=False)
    return leans


def _with(
    inputs: Inputs, settings: Sequence[tuple[Column, float | str]], scenario: "Scenario"
) -> Inputs:
    for column, value in settings:
        _table(scenario).schema.put(inputs, column, value)
    return inputs
