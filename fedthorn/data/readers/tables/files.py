"""Reading a CSV, TSV, JSON Lines, Parquet or Excel file, as people save them."""

import csv
import json
import mmap
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import headers
from .errors import InputError, printable
from .footers import Record, without_footer
from .headers import (
    MAX_COLUMNS,
    Header,
    column_key,
    find_columns,
    is_blank,
    is_missing,
)
from .workbooks import UNCALCULATED, shown_rows

MAX_CELLS = 250_000_000
_CELLS_AT_ONCE = 100_000
_ROWS_AT_ONCE = 2000

# From a header to the positions of the columns to read.
Choice = Callable[[Sequence[str]], list[int]]


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of Arrow, with their cells as they were saved.

    Attributes:
        places: Each row's number in its file, counted in `unit`, for messages.
        separator: What parts the cells, in a file of text.
        typed: By column of text, the places of cells that were numbers, whose point is decimal.
        notes: What the file holds that is no row, and was left out.
    """

    where: str
    names: tuple[str, ...]
    columns: tuple[Any, ...]
    places: NDArray[np.int64]
    unit: str = "row"
    separator: str = ""
    typed: Mapping[str, Sequence[int]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    is_sheet: bool = False

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Each row's place, and then its cells."""
        for position in range(len(self.columns)):
            self.check_calculated(position)
        for start in range(0, len(self), _ROWS_AT_ONCE):
            rows = range(start, min(start + _ROWS_AT_ONCE, len(self)))
            cells = (column[start : rows.stop].to_pylist() for column in self.columns)
            yield from zip(map(self.place, rows), *cells, strict=True)

    def check_calculated(self, position: int) -> None:
        if self.is_sheet and (row := pc.index(self.columns[position], UNCALCULATED).as_py()) >= 0:
            raise InputError(
                f"{self.where}, {self.place(row)}: the column '{printable(self.names[position])}' "
                "has a formula that was never calculated. Open the workbook in a spreadsheet "
                "program, and save it again."
            )

    def without(self, rows: NDArray[Any]) -> Self:
        if not len(rows):
            return self
        kept = np.ones(len(self), bool)
        kept[rows] = False
        columns = tuple(column.filter(kept) for column in self.columns)
        return replace(self, columns=columns, places=self.places[kept])


@dataclass(frozen=True)
class _Reading:
    choose: Choice
    expected: Sequence[str]
    keep_blank: bool
    any_text: bool
    notes: list[str] = field(default_factory=list)

    def rows(self, records: Iterable[Record], header: Sequence[str]) -> Iterable[Record]:
        is_text_first = self.any_text and all(map(is_blank, header[: self.choose(header)[0]]))
        return records if is_text_first else without_footer(records, header, self.notes)


def read_table(
    path: Path,
    named: Mapping[str, str],
    *,
    encoding: str = headers.ENCODING,
    only_named: bool = False,
    expected: Iterable[str] = (),
    keep_blank: bool = False,
) -> Table:
    """The `named` columns, which must be there, and then the others.

    The keys of `named` are the settings that name them. `expected` names help to find the header.
    `keep_blank` keeps rows whose cells are all empty, as pandas does: an empty line is none,
    unless the table has only one column.
    """

    def choose(header: Sequence[str]) -> list[int]:
        found = find_columns(str(path), header, named)
        others = (at for at, name in enumerate(header) if at not in found and not is_blank(name))
        chosen = found if only_named else [*found, *others]
        _check_size(str(path), 0, len(chosen))
        return chosen

    expected = [*named.values(), *expected]
    # Beside a column of texts, any line may be one of them.
    reading = _Reading(choose, expected, keep_blank, any_text=keep_blank and only_named)
    with headers.reading(path, encoding) as kind:
        if kind == "parquet":
            table = _parquet(path, choose)
        elif kind == "excel":
            table = _excel(path, reading)
        elif kind == "json":
            table = _json(path, encoding, choose, named, only_named=only_named)
        else:
            table = _separated(path, encoding, reading)
    # Joining files repeats the header.
    repeats = _rows_where(table, _is_name) if table.separator or kind == "excel" else np.arange(0)
    if len(repeats) and len(table.names) == 1:  # then it may as well be a value
        reading.notes.append(f"A repeat of the header is left out, at {table.place(repeats[0])}.")
    table = replace(table.without(repeats), notes=tuple(reading.notes), is_sheet=kind == "excel")
    return table if keep_blank else table.without(_rows_where(table, _is_empty))


def warned(table: Table) -> Table:
    for note in table.notes:
        warnings.warn(f"{table.where}: {note}", stacklevel=2)
    return table


def table_of(where: str, columns: Mapping[Any, Any]) -> Table:
    """From columns in memory, such as a DataFrame's."""
    names, arrays, typed = [], [], {}
    for name, values in columns.items():
        try:
            if isinstance(values, list) and len({*map(type, values)} - {float, type(None)}) > 1:
                raise TypeError  # Arrow would take them all for the kind of the first
            array = pa.array(values, from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError):  # its values are of several types
            array = pa.array([_text(value) for value in values], pa.string())
            if fractions := _with_fractions(range(1, len(array) + 1), values):
                typed[str(name)] = fractions
        names.append(str(name))
        arrays.append(array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array]))
    if len(lengths := set(map(len, arrays))) > 1:
        raise InputError(f"{where} has columns of different lengths.")
    places = np.arange(max(lengths, default=0)) + 1
    return Table(where, tuple(names), tuple(arrays), places, typed=typed)


def _check_size(where: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{where} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")
    if rows * columns > MAX_CELLS:
        raise InputError(f"{where} is over the limit of {MAX_CELLS:,} cells. Use a sample of it.")


def _rows_where(table: Table, test: Callable[[Any, str], Any]) -> NDArray[Any]:
    """The rows whose every cell passes the test. Few are left after the first column."""
    rows = np.arange(len(table))
    for name, column in zip(table.names, table.columns, strict=True):
        if len(rows):
            cells = column if len(rows) == len(table) else column.take(rows)
            rows = rows[test(cells, name).fill_null(False).to_numpy()]
    return rows


def is_text(column: Any) -> bool:
    return bool(column.type in (pa.string(), pa.large_string()))


def _is_empty(column: Any, name: str) -> Any:
    if is_text(column):
        return pc.equal(pc.utf8_trim_whitespace(column.fill_null("")), "")
    return pc.is_null(column, nan_is_null=True)


def _is_name(column: Any, name: str) -> Any:
    if not is_text(column):
        return pa.chunked_array([np.zeros(len(column), bool)])
    starts = pc.utf8_slice_codeunits(column, 0, len(name) + 20)
    first = pc.starts_with(pc.utf8_ltrim(starts, " \ufeff"), name.strip()[:1], ignore_case=True)
    spellings = pc.unique(starts.filter(first)).to_pylist()
    same = [text for text in spellings if column_key(text.lstrip("\ufeff")) == column_key(name)]
    return pc.is_in(starts, pa.array(same, column.type))


def _text(value: object) -> str | None:
    return None if is_missing(value) else str(value)


def _up_to_last_filled(records: Iterable[Record], chosen: Sequence[int]) -> Iterator[Record]:
    """The chosen cells of each row. A row with no cells at all counts only if others follow."""
    after = None
    for number, cells in records:
        if not cells:
            after = after or number
            continue
        yield from ((empty, [""] * len(chosen)) for empty in range(after or number, number))
        yield number, [cells[at] if at < len(cells) else "" for at in chosen]
        after = None


def _with_fractions(places: Iterable[int], values: Iterable[object]) -> list[int]:
    cells = zip(places, values, strict=True)
    return [place for place, value in cells if isinstance(value, float) and value % 1 > 0]


def _gathered(
    where: str, names: Sequence[str], records: Iterator[Record], unit: str, separator: str = ""
) -> Table:
    """Arrow takes a few rows at a time, since Python's strings need many times the memory."""
    chunks: list[list[Any]] = [[] for _ in names]
    places, count, typed = [np.arange(0)], 0, dict[str, list[int]]()
    while block := list(islice(records, max(200, _CELLS_AT_ONCE // max(1, len(names))))):
        numbers, rows = zip(*block, strict=True)
        _check_size(where, count := count + len(rows), len(names))
        places.append(np.array(numbers))
        for name, chunk, cells in zip(names, chunks, zip(*rows, strict=True), strict=True):
            if not separator and (fractions := _with_fractions(numbers, cells)):
                typed.setdefault(name, []).extend(fractions)
            chunk.append(pa.array(cells if separator else list(map(_text, cells)), pa.string()))
    columns = tuple(pa.chunked_array(chunk, pa.string()) for chunk in chunks)
    rows_at = np.concatenate(places)
    return Table(where, tuple(names), columns, rows_at, unit, separator, typed)


def _parquet(path: Path, choose: Choice) -> Table:
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    header, rows = file.schema_arrow.names, file.metadata.num_rows
    names = [header[at] for at in choose(header)]
    _check_size(str(path), rows, len(names))
    read = file.read(names, use_threads=False)
    return Table(str(path), tuple(read.column_names), tuple(read.columns), np.arange(rows) + 1)


def _excel(path: Path, reading: _Reading) -> Table:
    with headers.workbook(path) as book:
        line, sheet, header = headers.sheet_header(path, book, reading.expected)
        chosen = reading.choose(header)
        rows = shown_rows(path, book[sheet], line)
        padded = ((at, cells and cells + [None] * (len(header) - len(cells))) for at, cells in rows)
        records = _up_to_last_filled(reading.rows(padded, header), chosen)
        return _gathered(str(path), [header[at] for at in chosen], records, "row")


def _json(
    path: Path, encoding: str, choose: Choice, named: Mapping[str, str], *, only_named: bool
) -> Table:
    """A record may leave out a column, unless only the `named` are read."""
    required = named if only_named else {}
    of_lists = {column_key(n) for n in named.values() if isinstance(n, headers.ListColumn)}

    def cell(number: int, name: str, value: object) -> object:
        if isinstance(value, list) and name in of_lists:
            return json.dumps(value)
        if not isinstance(value, str | int | float | None):
            if required:
                kind = type(value).__name__
                raise InputError(f"{path}, line {number}: the {name} is a {kind}, not one value.")
            return None
        try:
            str(value).encode()
        except UnicodeEncodeError:
            raise InputError(f"{path}, line {number} holds half of a Unicode character.") from None
        return value

    def records(file: TextIO, names: Sequence[str]) -> Iterator[Record]:
        keys = [column_key(name) for name in names]
        for number, record in headers.json_records(path, file):
            if required:
                find_columns(f"{path}, line {number}", list(record), required)
            values = {column_key(name): value for name, value in record.items()}
            yield number, [cell(number, key, values.get(key)) for key in keys]

    with headers.open_text(path, encoding) as file:
        names = list(required.values())
        if not required:
            found: dict[str, None] = {}
            for _, record in headers.json_records(path, file):
                found |= dict.fromkeys(record)
                _check_size(str(path), 0, len(found))
            header = list({column_key(name): name for name in found}.values())
            names = [header[at] for at in choose(header)]
            file.seek(0)
        return _gathered(str(path), names, records(file, names), unit="line")


def _separated(path: Path, encoding: str, reading: _Reading) -> Table:
    with headers.open_text(path, encoding, "") as file:
        header = headers.separated_header(path, file, reading.expected)
        if not (chosen := reading.choose(header.names)):
            raise InputError(f"{path} has no header.")
        names = tuple(header.names[at] for at in chosen)
        is_plain = encoding == headers.ENCODING and not headers.is_compressed(path)
        if is_plain and (columns := _unquoted_columns(path, header, chosen)):
            _check_size(str(path), len(columns[0]), len(columns))
            lines = np.arange(len(columns[0])) + header.line + 1
            table = Table(str(path), names, columns, lines, "line", header.part)
            # Arrow cannot tell an empty line from a row of empty cells.
            if not (reading.keep_blank and len(_rows_where(table, _is_empty))):
                return table
        records = _separated_records(path, file, header, chosen, alone=reading.keep_blank)
        rows = _checked(path, reading.rows(records, header.names), header, chosen)
        records = _up_to_last_filled(rows, chosen)
        return _gathered(str(path), names, records, unit="line", separator=header.part)


def _unquoted_columns(path: Path, header: Header, chosen: Sequence[int]) -> tuple[Any, ...]:
    """Arrow is five times as fast, but it passes over stray quotes and cannot name a bad line."""
    from pyarrow import csv as arrow_csv

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        mark = header.part.encode()
        last_line = content[-4096:].rstrip(b" \r\n" + mark).rpartition(b"\n")[2]
        may_have_footer = len(header.names) > 1 and mark not in last_line
        if content.find(b'"') >= 0 or is_blank(header.names[-1]) or may_have_footer:
            return ()
    names = [str(at) for at in range(len(header.names))]
    wanted = {names[at]: pa.string() for at in chosen}
    with suppress(pa.ArrowInvalid):
        read = arrow_csv.read_csv(
            path,
            arrow_csv.ReadOptions(
                use_threads=False, block_size=8 << 20, skip_rows=header.line, column_names=names
            ),
            arrow_csv.ParseOptions(
                delimiter=header.part, quote_char=False, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(column_types=wanted, include_columns=list(wanted)),
        )
        return tuple(read.columns)
    return ()


def _width(header: Header) -> int:
    return max(at for at, name in enumerate(header.names, 1) if not is_blank(name))


def _separated_records(
    path: Path, file: TextIO, header: Header, chosen: Sequence[int], *, alone: bool
) -> Iterator[Record]:
    """With `alone`, a cell in proper quotes loses them even if other lines have stray ones."""

    def lines() -> Iterator[str]:
        file.seek(0)
        return islice(file, header.line, None)

    separator, width = header.part, _width(header)
    raw = separator == "\t" and _quotes_are_text(lines(), width, chosen)
    reader = csv.reader(
        lines(),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL,
    )
    start = header.line + 1
    try:
        for cells in reader:
            if len(cells) > 1 or width == 1 or not all(map(is_blank, cells)):
                yield start, list(map(_unquoted, cells)) if raw and alone else cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {start} has a stray quote ({error}). Write a quote inside quotes as "".'
        ) from None


def _unquoted(cell: str) -> str:
    is_quoted = re.fullmatch(r'"([^"]|"")*"', cell.strip())
    return cell.strip()[1:-1].replace('""', '"') if is_quoted else cell


def _checked(
    path: Path, records: Iterable[Record], header: Header, chosen: Sequence[int]
) -> Iterator[Record]:
    separator, least, width = header.part, max(chosen) + 1, _width(header)
    for start, cells in records:
        is_odd = len(cells) < least or not all(map(is_blank, cells[width:]))
        if is_odd and not all(map(is_blank, cells)):
            raise InputError(
                f"{path}, line {start} has {len(cells)} field(s), but the header has {width}: "
                f"'{printable(separator.join(cells), 60)}'. Remove it if it is no row, and "
                f"put quotes around a value that holds {separator!r} or a line break."
            )
        yield start, cells


def _quotes_are_text(lines: Iterable[str], width: int, chosen: Sequence[int]) -> bool:
    """Tab-separated files often have no quoting: a row is a line, whatever it holds."""
    found = False
    for cells in (line.rstrip("\r\n").split("\t") for line in lines if line.strip()):
        if len(cells) != width:
            return False
        quoted = [cells[at].strip() for at in chosen if cells[at].lstrip().startswith('"')]
        found |= any(c[1:].replace('""', "").count('"') != 1 or c[-1] != '"' for c in quoted)
    return found
