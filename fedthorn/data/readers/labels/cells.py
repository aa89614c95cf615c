"""What all columns of labels, and those of sites, are read with. This module imports Arrow."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.data.readers.tables.cells import Cells, plainly
from fedthorn.data.readers.tables.files import Table
from fedthorn.data.targets import labels
from fedthorn.errors import InputError, printable


def is_unknown(cells: Cells, spellings: Sequence[str]) -> NDArray[np.bool_]:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(cells.values))
    return np.asarray(pc.is_in(words, pa.array(spellings)).to_numpy())


def with_label(table: Table, is_known: NDArray[np.bool_]) -> list[str]:
    """Refuses a table in which no row has a label, and else gives a note of those without."""
    unlabelled = np.flatnonzero(~is_known)
    if len(unlabelled) == len(table):
        raise InputError(f"{table.where} has no rows with a label.")
    return [
        f"{len(unlabelled):,} row(s) with a blank label, or one such as NA, are left out. The "
        f"first is {table.place(row)}."
        for row in unlabelled[:1]
    ]


def number_values(cells: Cells, what: str, most: int, advice: str = "") -> labels.Numbered:
    where, (spellings, of_row) = cells.table.where, cells.factorize(cells.values)
    tidied = [labels.tidy(text) for text in spellings[: 10 * most].to_pylist()]
    if len(names := labels.in_order(tidied)) > most or len(spellings) > len(tidied):
        raise InputError(
            f"{where} has {len(spellings):,} different {what} in the column "
            f"'{printable(cells.name)}', and the limit is {most:,}. Is it the right column?{advice}"
        )
    labels.check_unambiguous(where, spellings.to_pylist())
    check_lookalikes(cells, names)
    uses = dict(zip(spellings.to_pylist(), np.bincount(of_row).tolist(), strict=True))
    found = labels.number(tidied, uses)
    return found._replace(numbers=found.numbers[of_row])


def check_lookalikes(cells: Cells, names: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name, plain in zip(names, plainly(pa.array(names, pa.string())).to_pylist(), strict=True):
        if (twin := first.setdefault(plain, name)) != name:
            raise InputError(
                f"{cells.table.where}: the column '{printable(cells.name)}' has {twin!a} and "
                f"{name!a}, which look alike. Write both in one way."
            )
