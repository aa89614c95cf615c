"""Images in the layouts of Hugging Face datasets, with a column of images and one of labels."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from fedthorn.data import hub
from fedthorn.data.cache import files_in
from fedthorn.data.examples import GroupIds
from fedthorn.data.readers.images.layout import SPLITS, role_of, spelling
from fedthorn.data.readers.images.listing import Listing
from fedthorn.data.readers.images.pixels import File, Packed
from fedthorn.data.readers.tables.headers import column_key
from fedthorn.data.readers.text.label_rows import LabelRows
from fedthorn.data.targets import labels
from fedthorn.data.targets.target import Target
from fedthorn.errors import InputError, printable

_ROWS_AT_ONCE = 64


def is_packed(place: Path) -> bool:
    """Whether the images are inside Parquet or Arrow files."""
    if not place.is_dir():
        return bool(_parquet_columns(place))
    if hub.is_saved_dataset(place):
        return True
    inner = [place, *place.glob("*/")]
    # The library's own folder for shards may hold one folder for each split.
    inner += [deeper for deeper in place.glob("data/*") if role_of(deeper.name)]
    return any(_parquet_columns(next(folder.glob("*.parquet"), None)) for folder in inner)


def holds_images(dataset: str, data_dir: str, text_column: str) -> bool:
    """For a Parquet file or `hf:...`. One with images beside the texts is read as text."""
    if dataset.startswith("hf:"):
        schema = next(iter(hub.splits(dataset, data_dir).values())).data.schema
        images, names = _image_columns(schema), schema.names
    else:
        images = _parquet_columns(Path(dataset))
        names = images and _parquet_columns(Path(dataset), images_only=False)
    return bool(images) and column_key(text_column) not in map(column_key, names)


def list_rows(dataset: str, data_dir: str, target: Target[Any]) -> Listing:
    where, splits = dataset.removeprefix("hf:"), hub.splits(dataset, data_dir)
    by_role = {role_of(name): name for name in reversed(splits)}
    if not (train := by_role.get("train") if len(splits) > 1 else next(iter(splits))):
        raise InputError(f"The dataset {where} has no train split, only: {', '.join(splits)}.")
    image = _image_column(where, splits[train].data.schema)
    features = splits[train].features
    named = [_label_column(where, features, column, image) for column in target.columns]
    parts = {train: _labelled(splits[train], named)}
    if not parts[train]:
        raise InputError(f"The {train} split of {where} has no labelled image.")
    for name in (by_role.get(role) for role in SPLITS):
        if len(parts) == 1 and name and name != train and {*named} <= splits[name].features.keys():
            parts |= {name: rows} if (rows := _labelled(splits[name], named)) else {}
    placed = [(f"{name} row {row + 1}", *own) for name in parts for row, own in parts[name]]
    found = target.read(LabelRows(where, named, placed))
    keys = [labels.sort_key(own[1:]) for own in placed]
    written = [str(own[1]) for own in placed]
    # A ClassLabel's names are distinct on purpose. Labels typed in a table may just be untidy.
    if is_listed := target.has_classes and hasattr(features[named[0]], "names"):
        spell = spelling([list({own[0] for _, own in rows}) for rows in parts.values()])
        keys = list(map({name: spell(name) for name in set(written)}.__getitem__, written))
    names, rows = list(parts), list(chain(*parts.values()))
    ends = list(accumulate(map(len, parts.values())))
    columns = [splits[name].data.column(image) for name in names]

    def file(row: int) -> File:
        part, number = bisect_right(ends, row), rows[row][0]
        return _as_file(f"{where}, {names[part]} row {number + 1}", columns[part][number].as_py())

    def group_ids(setting: str) -> GroupIds | None:
        from fedthorn.data.readers.group_column import group_ids_of, hub_ids

        ids = hub_ids(
            where, {n: splits[n] for n in names}, {name: name for name in (*named, image)}, setting
        )
        return group_ids_of(where, (ids.get(place, {}) for place, *_ in placed), setting)

    stores = [Path(store["filename"]) for name in names for store in splits[name].cache_files]
    return Listing(
        keys,
        len(rows) - ends[0],
        file,
        [*files_in(Path(where)).values()] or stores,
        written,
        (*names, image, *named),
        group_ids,
        read=None if is_listed else found,
    )


def parquet_images(path: Path) -> Iterator[File]:
    """Every row of one file in order, labelled or not."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            column = _image_column(str(path), table.schema_arrow)
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=[column])
            cells = (cell for batch in batches for cell in batch[column].to_pylist())
            for number, cell in enumerate(cells, 1):
                yield _as_file(f"{path}, row {number}", cell)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {printable(error)}") from None


def _as_file(place: str, cell: Mapping[str, Any] | None) -> File:
    if cell and cell["bytes"]:
        return Packed(place, cell["bytes"])
    if cell and cell["path"]:
        return Path(cell["path"])
    raise InputError(f"{place} has no image. Remove the row.")


def _labelled(split: Any, columns: list[str]) -> list[tuple[int, tuple[Any, ...]]]:
    """Row numbers and their cells. The Hub hides a label as -1, or all of a split's as empty."""
    values = [split.data.column(column).to_pylist() for column in columns]
    if all(value is None for value in values[0]):
        return []
    hides = hasattr(split.features[columns[0]], "names")
    named = (hub.with_names(split.features[c], own) for c, own in zip(columns, values, strict=True))
    rows = enumerate(zip(*named, strict=True))
    return [(row, cells) for row, cells in rows if not (hides and values[0][row] == -1)]


def _label_column(where: str, features: Mapping[str, Any], wanted: str, image: str) -> str:
    others = [name for name in features if name != image]
    found = [name for name in others if name == wanted] or [
        name for name in others if column_key(name) == column_key(wanted)
    ]
    if not found and wanted == "label":
        found = [name for name in others if hasattr(features[name], "names")]
    if len(found) != 1:
        listed = printable(", ".join(others), 500) or "none"
        raise InputError(
            f"{where} has no column '{wanted}'. Beside the images it has: {listed}. "
            "Name the labels with label-column."
        )
    return found[0]


def _image_column(where: str, schema: Any) -> str:
    found = _image_columns(schema)
    if len(found) > 1:
        found = [name for name in found if name.lower() in ("image", "img")] or found
    if len(found) != 1:
        raise InputError(
            f"{where} needs one column of images, or one called image, and has: "
            f"{printable(', '.join(found)) or 'none'}."
        )
    return found[0]


def _image_columns(schema: Any) -> list[str]:
    return [
        column.name
        for column in schema
        if {column.type.field(at).name for at in range(column.type.num_fields)} == {"bytes", "path"}
    ]


def _parquet_columns(path: Path | None, *, images_only: bool = True) -> list[str]:
    if not path or path.suffix.lower() != ".parquet" or not path.is_file():
        return []
    import pyarrow.parquet

    with suppress(OSError, pyarrow.ArrowException):  # whoever reads it says what is wrong
        schema = pyarrow.parquet.read_schema(path)
        return _image_columns(schema) if images_only else list(schema.names)
    return []
