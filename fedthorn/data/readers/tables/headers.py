"""Finding a table's header, and the columns that settings name in it."""

import codecs
import csv
import gzip
import json
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from .errors import InputError, cause, printable, unknown

ENCODING = "utf-8-sig"
MAX_FILE_BYTES = 2 << 30
MAX_COLUMNS = 10_000
HEADER_SEARCH_LINES = 50
SEPARATORS = ",;\t|"
SUFFIXES = {
    "separated": (".csv", ".tsv", ".tab", ".txt"),
    "json": (".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
    "excel": (".xlsx", ".xlsm"),
}


class Header(NamedTuple):
    """`part` is a text file's separator, or the name of a workbook's sheet."""

    line: int
    part: str
    names: list[str]


@lru_cache(maxsize=1 << 16)
def column_key(name: str) -> str:
    """Letter case, spacing, "_" and "-" make no difference."""
    text = unicodedata.normalize("NFC", name)
    return " ".join(text.replace("_", " ").replace("-", " ").casefold().split())


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else is_missing(value)


def is_missing(value: object) -> bool:
    """None, or any library's NaN. pandas's NA cannot even be compared with itself."""
    try:
        return value is None or bool(value != value)
    except TypeError:
        return True
    except ValueError:  # an array
        return False


class ListColumn(str):
    """The name of a column whose cells may be lists, which are read as their JSON."""


def find_columns(where: str, header: Sequence[object], named: Mapping[str, str]) -> list[int]:
    """The position of each column in `named`, whose keys are the settings that name them."""
    if named and not len(header):
        raise InputError(f"{where} is empty.")
    keys, found = [column_key(str(name)) for name in header], []
    if len(set(map(column_key, named.values()))) < len(named):
        options = " and ".join(dict.fromkeys(map(str.strip, named)))
        raise InputError(f"{options} must name two different columns.")
    for option, name in named.items():
        if keys.count(column_key(name)) > 1:
            raise InputError(f"{where} has two columns named '{name}'. Rename one.")
        if column_key(name) not in keys:
            listed = printable(", ".join(map(str, header)), 600)
            raise InputError(
                f"{where} has no column '{name}', only: {listed}. Name one with "
                f"{option.strip()}=NAME."
            )
        found.append(keys.index(column_key(name)))
    return found


def listed_columns(where: str, header: Iterable[str], names: Sequence[str]) -> set[str]:
    """The keys of the columns that a setting lists. A "+" parts names, unless it is in one."""
    keys = {column_key(name): name for name in header}
    wanted = [part for n in names for part in ([n] if column_key(n) in keys else n.split("+"))]
    for name in wanted:
        if column_key(name) not in keys:
            raise InputError(f"{where}: {unknown('column', name, list(keys.values())[:100])}")
    return set(map(column_key, wanted))


def possible_keys(names: Iterable[str]) -> set[str]:
    """Every key that `listed_columns` could give, where there is no header to look at."""
    return {column_key(part) for name in names for part in (name, *name.split("+"))}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def open_text(path: Path, encoding: str, newline: str | None = None) -> TextIO:
    encoding = ENCODING if codecs.lookup(encoding).name == "utf-8" else encoding
    if is_compressed(path):
        return gzip.open(path, "rt", encoding=encoding, newline=newline)
    return path.open(encoding=encoding, newline=newline)


def _unpacked_size(path: Path, kind: str) -> int:
    if kind in ("parquet", "excel") or not is_compressed(path):
        return path.stat().st_size
    with gzip.open(path) as file:
        return file.seek(MAX_FILE_BYTES + 1)


@contextmanager
def reading(path: Path, encoding: str) -> Iterator[str]:
    """Yields the file's format, and words whatever goes wrong while it is read."""
    kind = next((kind for kind, own in SUFFIXES.items() if suffix_of(path) in own), None)
    if not kind:
        raise InputError(f"{path} must be a .csv, .tsv, .jsonl, .parquet or .xlsx file.")
    try:
        if _unpacked_size(path, kind) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of 2 GB. Use a sample of it.")
        yield kind
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the libraries have no common base for their errors
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        if isinstance(error, gzip.BadGzipFile | EOFError | zlib.error) and is_compressed(path):
            raise InputError(f"{path} is not a gzip file, or is damaged. {cause(error)}") from None
        if kind in ("parquet", "excel"):
            what = "a Parquet file" if kind == "parquet" else "an Excel workbook"
            raise InputError(f"{path} is not {what}, or is damaged. {cause(error)}") from None
        if isinstance(error, UnicodeError):
            raise InputError(
                f"{path} is not {encoding.upper().removesuffix('-SIG')} text. Name its encoding, "
                "such as encoding=cp1252 for Excel's plain CSV, or encoding=utf-16."
            ) from None
        if type(error) is LookupError:
            raise InputError(f"encoding={printable(encoding)} is no text encoding.") from None
        raise


def column_names(path: Path, expected: Iterable[str], encoding: str) -> list[str]:
    """The header, found by the names that it is `expected` to hold. No more of the file is read."""
    with reading(path, encoding) as kind:
        if kind == "parquet":
            from pyarrow import parquet

            return list(parquet.read_schema(path).names)
        if kind == "excel":
            with workbook(path) as book:
                return sheet_header(path, book, expected).names
        with open_text(path, encoding, "") as file:
            if kind == "json":
                return next((list(record) for _, record in json_records(path, file)), [])
            return separated_header(path, file, expected).names


def json_records(path: Path, file: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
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
            yield number, record


def separated_header(path: Path, file: TextIO, expected: Iterable[str]) -> Header:
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    lines = list(islice(file, 2 * HEADER_SEARCH_LINES))
    candidates = [
        _as_header(lines, start, mark)
        for start, line in enumerate(lines[:HEADER_SEARCH_LINES])
        if line.strip()
        for mark in SEPARATORS
    ]
    return _likeliest(path, candidates, expected)[0]


def _as_header(lines: Sequence[str], start: int, mark: str) -> Header:
    """A name in quotes may hold line breaks. Then the header's `line` is its last."""
    reader = csv.reader(lines[start:], delimiter=mark, skipinitialspace=True, strict=True)
    with suppress(csv.Error):
        if len(names := next(reader)) > 1 or start == 0:
            return Header(start + reader.line_num, mark, names)
    names = next(csv.reader([lines[start]], delimiter=mark, skipinitialspace=True))
    return Header(start + 1, mark, names)


@contextmanager
def workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(f"{path} unpacks to over the limit of 2 GB. Save it as CSV.")
    with warnings.catch_warnings(action="ignore"):  # they are about styles
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs write a wrong size
            yield book


def sheet_header(path: Path, book: Any, expected: Iterable[str]) -> Header:
    candidates = [
        Header(number, sheet.title, ["" if cell is None else str(cell) for cell in cells])
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
        for number, cells in enumerate(islice(sheet.values, HEADER_SEARCH_LINES), 1)
        if not all(map(is_blank, cells))
    ]
    best, *equals = _likeliest(path, candidates, expected)
    for other in equals:
        if other.part != best.part and _matches(other, set(map(column_key, expected))):
            raise InputError(
                f"{path} has a table on the sheets '{printable(best.part)}' and "
                f"'{printable(other.part)}'. Put all rows on one sheet, or hide the others."
            )
    own = {column_key(name) for name in best.names if not is_blank(name)}
    for other in candidates:
        shared, width = _matches(other, own), sum(not is_blank(name) for name in other.names)
        is_alike = 2 * shared >= max(width, len(own)) and abs(width - len(own)) <= 1
        if other.part != best.part and is_alike and (shared > 1 or other.line == best.line):
            raise InputError(
                f"{path} has a table on the sheet '{printable(best.part)}', and one with much the "
                f"same header on '{printable(other.part)}'. Put all rows on one sheet under one "
                "header, or hide the other sheets."
            )
    return best


def _likeliest(path: Path, candidates: Sequence[Header], expected: Iterable[str]) -> list[Header]:
    """The lines that name the most expected columns. A title is much narrower than a header."""
    if not candidates:
        raise InputError(f"{path} is empty.")
    widths = [sum(not is_blank(name) for name in line.names) for line in candidates]
    keys, widest = set(map(column_key, expected)), max(widths)
    ranks = [
        (_matches(line, keys), 2 * width > widest, width > 1)
        for line, width in zip(candidates, widths, strict=True)
    ]
    best = max(ranks)
    return [line for line, rank in zip(candidates, ranks, strict=True) if rank == best]


def _matches(line: Header, keys: set[str]) -> int:
    return len(keys & {column_key(name[:1000]) for name in line.names})
