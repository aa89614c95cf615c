"""The labels beside texts or images, for a target to read. No row may lack its label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedthorn.data.readers.text.rows import Row, filled
from fedthorn.data.targets import labels
from fedthorn.data.targets.target import Labelled
from fedthorn.errors import InputError

if TYPE_CHECKING:
    from fedthorn.data.readers.labels.columns import LabelColumns


@dataclass(frozen=True)
class LabelRows:
    """The `separator` of their file hints at what 1.234 means."""

    where: str
    columns: Sequence[str]
    rows: Sequence[Row]
    separator: str = ""

    def classes(self) -> Labelled:
        """Any word may be one, even NA."""
        written = [filled(label, "label", f"{self.where}, {place}") for place, label in self.rows]
        labels.check_unambiguous(self.where, written)
        found = labels.number([*map(labels.tidy, written)], written)
        return Labelled(*found, np.ones(len(written), bool))

    def numbers(self) -> Labelled:
        return self._complete(self._table().numbers())

    def label_sets(self) -> Labelled:
        return self._complete(self._table().label_sets())

    def _table(self) -> "LabelColumns":
        from fedthorn.data.readers.labels.columns import LabelColumns  # Arrow is slow to import

        return LabelColumns.of_rows(self.where, self.columns, self.rows, self.separator)

    def _complete(self, found: Labelled) -> Labelled:
        for row in np.flatnonzero(~found.is_known)[:1]:
            raise InputError(
                f"{self.where}, {self.rows[row][0]} has no label. Fill it in, or remove the row."
            )
        return found
