"""Image files whose labels are in a table beside them, as in Hugging Face's image folders."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from fedthorn.data.examples import GroupIds
from fedthorn.data.readers.images.layout import SPLITS, is_plain, role_of
from fedthorn.data.readers.images.listing import Listing
from fedthorn.data.readers.tables.headers import column_key, column_names, is_blank
from fedthorn.data.readers.text.label_rows import LabelRows
from fedthorn.data.readers.text.rows import Row, file_rows, label_columns, separator_in
from fedthorn.data.targets import labels
from fedthorn.data.targets.target import Target
from fedthorn.errors import InputError, printable

_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_COLUMN = "file_name"


def list_described(root: Path, target: Target[Any], encoding: str) -> Listing | None:
    """None if no table gives labels, as one of captions does not."""
    named = {"the column of files": _FILE_COLUMN, **label_columns(target)}
    splits = [inner for inner in sorted(root.glob("*/")) if role_of(inner.name)]
    found = {"train": _table_in(root, named, encoding)}
    if not found["train"]:
        tables = [(role_of(split.name), _table_in(split, named, encoding)) for split in splits]
        found = {str(role): table for role, table in tables if table}
        if len(found) < sum(bool(table) for _, table in tables):
            raise InputError(f"{root} has two folders for one split. Merge them, or rename one.")
    if not (tables_by_role := {role: table for role, table in found.items() if table}):
        return None
    rows, cells = dict[str, list[tuple[str, Path]]](), {}
    for role, table in tables_by_role.items():
        for file, (place, *own) in _rows(table, named, encoding).items():
            cells[file] = (f"{table.relative_to(root)}, {place}", *own)
            top, *deeper = file.relative_to(root).parts
            rows.setdefault(
                (role_of(top) if deeper and is_plain(top) else None) or role, []
            ).append((labels.sort_key(own), file))
    if len(rows) > 1 and "train" not in rows:
        raise InputError(f"{root} has no train folder with a table of labels.")
    splits_found = (sorted(rows[role]) for role in SPLITS if role in rows)
    train, test = next(splits_found, []), next(splits_found, [])
    if not train:
        raise InputError(f"The table of labels in {root} has no rows.")
    paths = [file for _, file in train + test]
    origins = [*tables_by_role.values(), *paths]
    names = [label for label, _ in train + test]
    group_ids = partial(_group_ids, [*tables_by_role.values()], paths, named, encoding)
    separator = separator_in(origins[0], named, encoding)
    read = target.read(
        LabelRows(str(root), target.columns, [cells[file] for file in paths], separator)
    )
    return Listing(names, len(test), paths.__getitem__, origins, (), group_ids=group_ids, read=read)


def _group_ids(
    tables: list[Path], files: list[Path], named: Mapping[str, str], encoding: str, setting: str
) -> GroupIds | None:
    from fedthorn.data.readers.group_column import file_ids, group_ids_of

    of_file = {}
    for table in tables:
        if ids := file_ids(table, named, encoding, setting):
            for place, name, *_ in file_rows(table, named, encoding):
                of_file[table.parent / _inside(name)] = ids.get(place, {})
    return group_ids_of(str(tables[0]), (of_file.get(file, {}) for file in files), setting)


def _inside(name: object) -> PurePosixPath:
    return PurePosixPath(str(name).strip().replace("\\", "/"))


def _table_in(folder: Path, named: Mapping[str, str], encoding: str) -> Path | None:
    wanted = named.values()
    for table in filter(Path.is_file, (folder / name for name in _TABLES)):
        names = column_names(table, wanted, encoding)
        if set(map(column_key, wanted)) <= set(map(column_key, names)):
            return table
    return None


def _rows(table: Path, named: Mapping[str, str], encoding: str) -> dict[Path, Row]:
    """Each file's place in the table, and its cells of labels."""
    found = dict[Path, Row]()
    for place, name, *cells in file_rows(table, named, encoding):
        inside = _inside(name)
        file = table.parent / inside
        if is_blank(name) or inside.is_absolute() or ".." in inside.parts or not file.is_file():
            raise InputError(f"{table}, {place}: its folder has no file '{printable(name)}'.")
        if labels.sort_key(found.setdefault(file, (place, *cells))[1:]) != labels.sort_key(cells):
            raise InputError(f"{table}, {place} gives '{printable(name)}' a second label.")
    return found
