"""Reading two named columns from a CSV, TSV, JSON Lines or Parquet file, as users save them."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from fedthorn.errors import InputError, printable

MAX_FILE_BYTES = 2 << 30
HEADER_SEARCH_LINES = 50
SEPARATORS = ",;\t|"


class Row(NamedTuple):
    place: str
    text: object
    label: object


def read_rows(path: Path, text_column: str, label_column: str) -> list[Row]:
    """The rows that are not empty, each with its place in the file for error messages."""
    suffix, wanted = path.suffix.lower(), (text_column, label_column)
    if _key(text_column) == _key(label_column):
        raise InputError("text-column and label-column must name two different columns.")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of 2 GB. Use a sample of it.")
        if suffix == ".parquet":
            rows = _parquet_rows(path, wanted)
        elif suffix in (".jsonl", ".ndjson"):
            with path.open(encoding="utf-8-sig") as file:
                rows = list(_json_rows(path, file, wanted))
        elif suffix in (".csv", ".tsv", ".tab", ".txt"):
            with path.open(encoding="utf-8-sig", newline="") as file:
                rows = _separated_rows(path, file, wanted)
        else:
            raise InputError(f"{path} must be a .csv, .tsv, .jsonl or .parquet file.")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    return [row for row in rows if not (is_blank(row.text) and is_blank(row.label))]


def is_blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _key(name: object) -> str:
    return " ".join(str(name).replace("_", " ").replace("-", " ").casefold().split())


def find_columns(where: str, header: Sequence[object], wanted: Iterable[str]) -> list[int]:
    keys, found = [_key(name) for name in header], []
    for option, name in zip(("text-column", "label-column"), wanted, strict=True):
        if keys.count(_key(name)) > 1:
            raise InputError(f"{where} has two columns named '{name}'. Rename one.")
        if _key(name) not in keys:
            listed = printable(", ".join(map(str, header)))
            raise InputError(
                f"{where} has no column '{name}', only: {listed}. Name one with {option}=NAME."
            )
        found.append(keys.index(_key(name)))
    return found


def _parquet_rows(path: Path, wanted: Sequence[str]) -> list[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        names = parquet.read_schema(path).names
        chosen = [names[at] for at in find_columns(str(path), names, wanted)]
        texts, labels = parquet.read_table(path, columns=chosen).to_pydict().values()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None
    return [Row(f"row {n}", *pair) for n, pair in enumerate(zip(texts, labels, strict=True), 1)]


def _json_rows(path: Path, file: TextIO, wanted: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "it is too large")
            raise InputError(f"{path}, line {number} is not JSON: {problem}.") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number} must be one JSON object.")
        if record:
            values = list(record.values())
            text, label = find_columns(f"{path}, line {number}", list(record), wanted)
            yield Row(f"line {number}", values[text], values[label])


def _separated_rows(path: Path, file: TextIO, wanted: Sequence[str]) -> list[Row]:
    skipped, separator, header = _find_header(path, file, wanted)
    text, label = find_columns(str(path), header, wanted)
    while is_blank(header[-1]):
        header.pop()
    file.seek(0)
    lines = list(islice(file, skipped, None))
    raw = separator == "\t" and _quotes_are_text(lines, len(header), text)
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL,
    )
    rows, start = [], skipped + 1
    try:
        for cells in reader:
            place, start = f"line {start}", skipped + reader.line_num + 1
            if all(map(is_blank, cells)):
                continue
            if len(cells) <= max(text, label) or not all(map(is_blank, cells[len(header) :])):
                raise InputError(
                    f"{path}, {place} has {len(cells)} field(s), but the header has {len(header)}. "
                    f"Put quotes around text that holds {separator!r} or a line break."
                )
            # Joining files repeats the header.
            if (_key(cells[label]), _key(cells[text][:200])) != (_key(wanted[1]), _key(wanted[0])):
                rows.append(Row(place, cells[text], cells[label]))
    except csv.Error as error:
        raise InputError(
            f'{path}, line {start} has a stray quote ({error}). Write a quote inside quotes as "".'
        ) from None
    return rows


def _quotes_are_text(lines: Sequence[str], columns: int, text: int) -> bool:
    """Tab-separated files often have no quoting: a row is a line, whatever it holds."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    if any(len(cells) != columns for cells in rows):
        return False
    quoted = [cells[text].strip() for cells in rows if cells[text].lstrip().startswith('"')]
    return any(cell[1:].replace('""', "").count('"') != 1 or cell[-1] != '"' for cell in quoted)


def _find_header(path: Path, file: TextIO, wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line that names the most wanted columns: its number, its separator and its cells."""
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    keys = set(map(_key, wanted))
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(islice(file, HEADER_SEARCH_LINES), 1)
        if line.strip()
        for separator in SEPARATORS
    ]
    if not candidates:
        raise InputError(f"{path} is empty.")
    return max(candidates, key=lambda c: (len(keys & set(map(_key, c[2]))), len(c[2]) > 1))
