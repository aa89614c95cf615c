"""What the cells of one column mean: a number, a date, a word, or nothing."""

from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.errors import InputError, printable
from fedthorn.tasks.tables.files import Table, is_text

Floats = NDArray[np.float64]

UNKNOWN = ("", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "\\n", "?", "#n/a")
# These may be real classes, so they stand for a gap only outside the label.
_NOTHING = ("none", "-", "--", ".", "inf", "+inf", "-inf", "infinity")
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "-infinity")
_MISSING = (*UNKNOWN, *_NOTHING, *_SPREADSHEET_ERRORS)
_TYPOGRAPHY = {
    r"[\x{2018}\x{2019}]": "'",
    r"[\x{201c}\x{201d}]": '"',
    r"[\x{2010}-\x{2015}\x{2212}]": "-",
    r"[\p{Cf}\x00]": "",
}
_SAMPLE = 2000
_marks = WeakKeyDictionary[Table, tuple[bool, bool]]()
_TIME = r"([t ] ?\d\d?:\d\d.*)?$"
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
    r"|(\d\d?[-. ]+[a-z]{3,9}|[a-z]{3,9}[-. ]+\d\d?)[-., ]+\d\d(\d\d)?)" + _TIME
)


class Cells:
    """A value that is repeated is read only once.

    Attributes:
        values: Text, as it was saved. The other properties have an entry for each of these.
        of_row: Which of the values each row holds.
    """

    def __init__(self, table: Table, position: int) -> None:
        self.table, self.name, column = table, table.names[position], table.columns[position]
        try:
            if pa.types.is_dictionary(column.type) or pa.types.is_null(column.type):
                column = column.cast(pa.string())
            self._is_written = is_text(column) and self.name not in table.typed
            if 2 * len(pc.unique(column[:_SAMPLE])) > _SAMPLE:
                values, self.of_row = column, np.arange(len(column), dtype=np.int32)
            else:
                coded = pc.dictionary_encode(column, null_encoding="encode").combine_chunks()
                values, self.of_row = pa.chunked_array([coded.dictionary]), coded.indices.to_numpy()
            self.values = values.cast(pa.string()).fill_null("")
        except pa.ArrowException:
            raise InputError(
                f"{table.where}: the column '{printable(self.name)}' holds {column.type}, not "
                "single values. Leave it out with drop-columns."
            ) from None

    @cached_property
    def words(self) -> Any:
        """In one letter case and spacing, and empty where a value is missing."""
        return _words(self.values)

    @cached_property
    def numbers(self) -> Floats:
        """NaN where a value is none."""
        mark = "," if pc.any(pc.match_substring(self.values, ",")).as_py() else "."
        plain = _plain(self.values, mark)
        if plain is None and (plain := _plain(self.words, mark)) is None:
            return self._by_decimal_mark()
        marked = self.values.filter(pc.match_substring(self.values, mark))[:_SAMPLE]
        if not len(marked) or not _matching(marked, r"[1-9]\d*[.,]\d{3}\s*$").all():
            return plain
        is_sure = mark == "." and (not self._is_written or self._tables_marks() == (True, False))
        return plain if is_sure else self._by_decimal_mark()

    @cached_property
    def looks_like_date(self) -> NDArray[np.bool_]:
        return _matching(self.words, _DATE)

    @cached_property
    def days(self) -> Floats:
        """Since 1970, whatever the time of day. NaN where a value is no date."""
        if (iso := _cast(self.values, pa.date32())) is not None:
            return np.asarray(iso.cast(pa.int32()).to_numpy(), np.float64)
        dates = pc.if_else(self.looks_like_date, self.words, "")
        dotted = _matching(dates, r"^\d\d?\.\d")
        dates = _replaced(_replaced(dates, r"[t ] ?\d\d?:.*", ""), r"[-/., ]+", "-")
        if (short := self.looks_like_date & ~_matching(dates, r"\d{4}")).any():
            raise self.refusal(short, "whose century is unknown. Write dates as 2024-01-31")
        clear = np.fmax(_days(dates, "%d-%b-%Y"), _days(dates, "%b-%d-%Y"))
        clear = np.where(_matching(dates, r"^\d{4}"), _days(dates, "%Y-%m-%d"), clear)
        day_first, month_first = _days(dates, "%d-%m-%Y"), _days(dates, "%m-%d-%Y")
        month_first[dotted] = np.nan
        reading, doubtful = _settled(day_first, month_first, _proven(day_first, month_first))
        if doubtful.any():
            raise self.refusal(
                doubtful, "which may have the day or the month first. Write dates as 2024-01-31"
            )
        return np.fmax(clear, reading)

    def keys(self) -> Any:
        """The values as categories: 1.0 is 1, and true is yes."""
        keys, is_number = self.words, ~np.isnan(self.numbers)
        if is_number.any():
            keys = pc.if_else(is_number, pa.array(self.numbers + 0.0).cast(pa.string()), keys)
        for word, meaning in (("true", "yes"), ("false", "no")):
            keys = pc.if_else(pc.equal(keys, word), meaning, keys)
        return keys

    def is_word(self, measured: Floats) -> NDArray[np.bool_]:
        """Which values are neither missing nor among these numbers or days."""
        unread = np.isnan(measured)
        if unread.any():
            unread[unread] = pc.not_equal(_words(self.values.filter(unread)), "").to_numpy()
        return unread

    def refusal(self, wrong: NDArray[np.bool_], why: str) -> InputError:
        """Names the first row that holds one of the `wrong` values."""
        row = int(wrong[self.of_row].argmax())
        value = printable(self.values[int(self.of_row[row])].as_py().strip(), 60)
        return InputError(
            f"{self.table.where}, {self.table.place(row)}: the column '{printable(self.name)}' "
            f"has '{value}', {why}."
        )

    def _tables_marks(self, *, point_is_usual: bool = True) -> tuple[bool, bool]:
        """Semicolons are the separator of countries that write 1.234 for 1234."""
        if self.table not in _marks:
            _marks[self.table] = _marks_in(self.table)
        point, comma = _marks[self.table]
        return (
            (point, comma)
            if point != comma
            else (point_is_usual and self.table.separator != ";", False)
        )

    def _by_decimal_mark(self) -> Floats:
        """1,234 is read as the column's other values suggest, or else as the other columns do."""
        point, comma = _readings(self.words)
        own = _proven(point, comma)
        numbers, doubtful = _settled(point, comma, own)
        if not self._is_written:
            doubtful &= _matching(self.words, ",")
            numbers = np.where(_matching(self.words, ","), numbers, point)
        if doubtful.any() and not any(own):
            has_comma = _matching(self.words, ",")[doubtful].any()
            numbers, doubtful = _settled(
                point, comma, self._tables_marks(point_is_usual=not has_comma)
            )
        if doubtful.any():
            raise self.refusal(
                doubtful,
                "which may have decimals or thousands. Write numbers with one decimal mark, and "
                "no separator for thousands",
            )
        return numbers


def plainly(texts: Any) -> Any:
    """With typewriter quotes and dashes, and without characters that cannot be seen."""
    if pc.all(pc.ascii_is_printable(texts), min_count=0).as_py():
        return texts
    texts = pc.utf8_normalize(texts, "NFKC")
    for pattern, plain in _TYPOGRAPHY.items():
        texts = _replaced(texts, pattern, plain)
    return texts


def _words(values: Any) -> Any:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(plainly(values)))
    if pc.any(pc.match_substring_regex(words, r"\s\s|[\t\r\n]")).as_py():
        words = _replaced(words, r"\s+", " ")
    return pc.if_else(pc.is_in(words, pa.array(_MISSING)), "", words)


def _matching(texts: Any, pattern: str) -> NDArray[np.bool_]:
    return np.array(pc.match_substring_regex(texts, pattern).to_numpy(), bool)


def _replaced(texts: Any, pattern: str, replacement: str) -> Any:
    return pc.replace_substring_regex(texts, pattern, replacement)


def _plain(texts: Any, mark: str) -> Floats | None:
    """None unless all are empty, or numbers with this decimal mark and nothing else."""
    if mark == ",":
        if pc.any(pc.match_substring(texts, ".")).as_py():
            return None
        texts = pc.replace_substring(texts, ",", ".")
    if (cast := _cast(texts, pa.float64())) is None:
        return None
    numbers = cast.to_numpy()
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _cast(texts: Any, kind: Any) -> Any:
    """None unless all that are not empty are of this type."""
    with suppress(pa.ArrowInvalid):
        present = pc.if_else(pc.equal(texts, ""), None, texts)
        present[:20].cast(kind)  # Arrow words an error for each value before it gives up
        return present.cast(kind)
    return None


def _readings(words: Any) -> tuple[Floats, Floats]:
    """The numbers if the decimal mark is a point, and if it is a comma."""
    readings = np.full(len(words), np.nan), np.full(len(words), np.nan)
    if not (maybe := _matching(words, r"^[^a-z]*\d[^a-z]*(e[+-]?\d+)?$")).any():
        return readings
    texts = _replaced(words.filter(maybe), r"\s*\p{Sc}\s*|^'", "")
    texts = _replaced(_replaced(texts, r"^\((.*)\)$", r"-\1"), r"^(.*\d)-$", r"-\1")
    scale = np.where(_matching(texts, "%$"), 100, 1)
    texts = _replaced(texts, r"^\+|\s*%$", "")
    for reading, (mark, group) in zip(readings, ((".", ","), (",", ".")), strict=True):
        gap = rf"[{group} ']"
        whole = rf"(\d+|[1-9]\d{{0,2}}({gap}\d{{3}})+|[1-9]\d?({gap}\d\d)+{gap}\d{{3}})"
        fits = _matching(texts, rf"^-?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$")
        bare = _replaced(pc.if_else(fits, texts, ""), gap, "")
        reading[maybe] = np.asarray(_plain(bare, mark)) / scale
    return readings


def _marks_in(table: Table) -> tuple[bool, bool]:
    """Whether the text in the first rows holds a sure decimal point, and a sure decimal comma."""
    rows, named = (
        max(10, 20 * _SAMPLE // len(table.columns)),
        zip(table.names, table.columns, strict=True),
    )
    written = (column for name, column in named if is_text(column) and name not in table.typed)
    chunks = [chunk for column in written for chunk in column[:rows].cast(pa.string()).chunks]
    return _proven(*_readings(_words(pa.chunked_array(chunks, pa.string()))))


def _proven(first: Floats, second: Floats) -> tuple[bool, bool]:
    """Whether some value can be read only in the first way, and some only in the second."""
    unread = np.isnan(first), np.isnan(second)
    return bool((unread[1] & ~unread[0]).any()), bool((unread[0] & ~unread[1]).any())


def _settled(
    first: Floats, second: Floats, proven: tuple[bool, bool]
) -> tuple[Floats, NDArray[np.bool_]]:
    """Each value in the way that works, or else in the one proven way; and those left in doubt."""
    likely, other = (second, first) if proven[1] else (first, second)
    doubtful = (np.abs(first - second) > 0) & (proven[0] == proven[1])
    return np.where(np.isnan(likely), other, likely), doubtful


def _days(dates: Any, form: str) -> Floats:
    seconds = pc.strptime(dates, form, "s", error_is_null=True).cast(pa.int64())
    return np.asarray(seconds.to_numpy(), np.float64) / 86400
