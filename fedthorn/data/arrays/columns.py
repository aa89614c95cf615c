"""The arrays beside the inputs, read as a table's columns are. This module imports Arrow."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.examples import GroupIds, Sites
from fedthorn.data.readers import group_column
from fedthorn.data.readers.arrays.files import array_names, read_array
from fedthorn.data.readers.labels.columns import LabelColumns
from fedthorn.data.readers.tables.cells import Cells
from fedthorn.data.readers.tables.files import Table, table_of
from fedthorn.data.tables import label_column
from fedthorn.data.targets.labels import MAX_CLASSES
from fedthorn.data.targets.target import Labelled, Target
from fedthorn.errors import InputError, printable


def labels_in(path: Path, target: Target[Any], count: int) -> Labelled:
    """From the arrays that `label-column` names. `label_names` may name the columns of one."""
    if len(target.columns) > 1:
        return target.read(LabelColumns(_table(path, target.columns, count)))
    held, (name,) = array_names(path), target.columns
    name = "labels" if name == "label" and ("labels" in held or name not in held) else name
    if (labels := _column(path, name, count)).ndim > 2 or not 0 < labels[:1].size <= MAX_CLASSES:
        raise InputError(
            f"{path} has labels of shape {labels.shape}. Each example may have one, or a row of "
            f"up to {MAX_CLASSES:,}. For others, see Reference(loss=) in your own Flower app."
        )
    names = list[str]()
    if "label_names" in held and (width := labels[:1].size) > 1:
        names = list(map(str, _column(path, "label_names", width, "labels to a row")))
        if len(set(names)) < width:
            raise InputError(f"{path} has a name twice in its array 'label_names'.")
    return target.read(LabelColumns.of_array(str(path), labels, names))


def sites_in(path: Path, name: str, found: Labelled, *, as_written: bool) -> Sites:
    table = _table(path, [name], len(found.is_known)).without(np.flatnonzero(~found.is_known))
    return label_column.sites_in(Cells(table, 0), found.values, found.names, as_written=as_written)


def group_ids_in(
    path: Path, setting: str, is_known: NDArray[np.bool_], others: Collection[str]
) -> GroupIds | None:
    """`auto` takes an array `groups`, as scikit-learn calls it, or one that is named as ids are."""
    held = array_names(path)
    setting = "groups" if setting.lower() == "auto" and "groups" in held else setting
    if not (names := group_column.id_columns(str(path), held, setting, others)):
        return None
    table = _table(path, names, len(is_known)).without(np.flatnonzero(~is_known))
    return group_column.group_ids_in(table, setting)


def _table(path: Path, names: Collection[str], count: int) -> Table:
    columns = {name: _column(path, name, count) for name in names}
    for name, column in columns.items():
        if column.size != count:
            raise InputError(f"{path} needs one value for each example in '{printable(name)}'.")
    return table_of(str(path), {name: column.ravel() for name, column in columns.items()})


def _column(path: Path, name: str, count: int, of_what: str = "inputs") -> NDArray[Any]:
    where, column = f"{path}, array '{printable(name)}',", read_array(path, name)
    if column.shape[:1] != (count,):
        raise InputError(
            f"{where} has the shape {column.shape}, and there are {count:,} {of_what}."
        )
    if column.dtype.kind not in "biufSU":
        raise InputError(f"{where} must hold numbers or words, and holds {column.dtype.name}.")
    if column.dtype.kind == "S":
        return np.char.decode(column, errors="backslashreplace")
    # Arrow takes neither the other byte order nor every size of float.
    is_rare = column.dtype.kind == "f" and column.itemsize not in (4, 8)
    return column.astype(np.float64 if is_rare else column.dtype.newbyteorder("="), copy=False)
