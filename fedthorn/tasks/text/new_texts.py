"""The texts that a trained model is to answer, from a file or from memory."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from fedthorn.errors import InputError
from fedthorn.tasks.tables.headers import column_key, column_names, find_columns, is_blank, reading
from fedthorn.tasks.text.pretrained import TOKENISED_AT_ONCE
from fedthorn.tasks.text.rows import file_rows, filled


def new_texts(given: object, option: str, column: str) -> Iterator[list[str]]:
    """In parts, and with the blank ones. `option` is the key that names their `column`."""
    named = {option: column}
    texts = (_text(value, f"Input {n}", named) for n, value in enumerate(_values(given, named), 1))
    while part := list(islice(texts, TOKENISED_AT_ONCE)):
        yield part


def _values(given: object, named: Mapping[str, str]) -> Iterable[object]:
    if isinstance(given, Path):
        if given.is_dir():
            raise InputError(f"{given} is a folder, and this model reads a table of texts.")
        if given.suffix.lower() == ".txt" and not _is_table(given, *named.values()):
            return _lines(given)
        return (cell for _, cell in file_rows(given, named, keep_blank=True))
    if isinstance(given, Mapping) or hasattr(given, "columns"):
        given = _column(given, "The input", named)
    return given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def _is_table(path: Path, column: str) -> bool:
    header = column_names(path, [column])
    return column_key(column) in map(column_key, header) or "\t" in next(_lines(path), "")


def _lines(path: Path) -> Iterator[str]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        yield from file


def _column(columns: Any, where: str, named: Mapping[str, str]) -> object:
    names = list(getattr(columns, "columns", columns))
    return columns[names[find_columns(where, names, named)[0]]]


def _text(value: object, where: str, named: Mapping[str, str]) -> str:
    if isinstance(value, Mapping):
        value = _column(value, where, named)
    return "" if is_blank(value) else filled(value, "text", where)
