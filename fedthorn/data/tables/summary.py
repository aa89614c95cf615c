"""What a column is, in terms that give no single row or person away."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.data import personal
from fedthorn.data.personal import FEWEST
from fedthorn.data.readers.tables.cells import Cells, Floats
from fedthorn.data.readers.tables.headers import column_key
from fedthorn.data.readers.tables.schema import MAX_CATEGORIES, MAX_LENGTH, Column, Kind
from fedthorn.data.scales import Scale
from fedthorn.data.tables.people import FEW_VALUES, People

_ENOUGH_TO_JUDGE = 20
_WORD_FOR = {"0": "no", "1": "yes"}


def summarise(cells: Cells, people: People, *, as_categories: bool = False) -> Column:
    name = cells.name.strip()
    if as_categories:
        return _categorical(name, cells, people, judged=False)
    if personal.names_row_id(name) or column_key(name) in people.named:
        return Column(name, "unused")
    if personal.names_code(name):
        return _categorical(name, cells, people)
    rows = np.bincount(cells.of_row, minlength=len(cells.values))
    is_word, is_number = cells.is_word(cells.numbers), ~np.isnan(cells.numbers)
    worded, numbered = rows[is_word].sum(), rows[is_number].sum()
    if worded + numbered < FEWEST:
        return Column(name, "empty")
    if worded > numbered and 2 * rows[cells.looks_like_date].sum() > worded + numbered:
        if cells.is_unclear_stamp:
            return Column(name, "empty")
        return _scaled(name, cells, people, is_date=True)
    # A few words among numbers are remarks, such as "<5", or mistakes. Many are codes.
    has_codes = 20 * worded > numbered and len(pc.unique(cells.words.filter(is_word))) > 10
    if worded >= numbered or has_codes or _zeros_matter(cells):
        return _categorical(name, cells, people)
    return _scaled(name, cells, people, is_date=False)


def _zeros_matter(cells: Cells) -> bool:
    """Whether 7 and 007 are both there, so that they must be two codes."""
    padded = pc.match_substring_regex(pc.utf8_slice_codeunits(cells.values, 0, 2), r"0\d")
    if not pc.any(padded).as_py():
        return False
    digits = pc.unique(cells.words.filter(pc.ascii_is_decimal(cells.words)))
    return len(pc.unique(pc.ascii_ltrim(digits, "0"))) < len(digits)


def _categorical(name: str, cells: Cells, people: People, *, judged: bool = True) -> Column:
    keys = cells.words if _zeros_matter(cells) else cells.keys()
    values, of_row = cells.factorize(keys)
    counts, is_present = np.bincount(of_row, minlength=len(values)), _is_filled(values)
    present = counts[is_present & (counts > 0)]
    if present.sum() < FEWEST:
        return Column(name, "empty")
    covered = np.sort(present[present >= FEWEST])[-MAX_CATEGORIES:].sum()
    if judged and 2 * covered < present.sum() and len(present) >= _ENOUGH_TO_JUDGE:
        return Column(name, "unused")
    common = values.filter(is_present & (counts >= FEWEST))[:1000].to_pylist()
    if judged and personal.are_titled(common) and not personal.names_things(name):
        return Column(name, "unused")
    is_thing = personal.names_things(name) or personal.look_like_diagnoses(common)
    is_thing = not judged or (is_thing and not people.tells_apart(name))
    shared = people.share(name, of_row, len(values), is_thing=is_thing)
    if common and not (shared & is_present).any():
        return Column(name, "unused")
    categories = _commonest(values, counts, shared, judged=judged)
    if {"no", "yes"} & {*categories} and {*categories} <= {"", "no", "yes", "0", "1"}:
        categories = tuple(sorted({_WORD_FOR.get(value, value) for value in categories}))
    return Column(name, "category", categories)


def _scaled(name: str, cells: Cells, people: People, *, is_date: bool) -> Column:
    measured = cells.days if is_date else cells.numbers
    filled = np.count_nonzero(~np.isnan(by_row := measured[cells.of_row]))
    if filled < FEWEST:
        return Column(name, "empty")
    traits = people.once_each(by_row)
    ordered = np.sort(by_row if traits is None else traits)
    ordered = ordered[~np.isnan(ordered)]
    whole, distinct = not (ordered % 1).any(), 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
    is_flag = whole and ordered[0] >= 0 and ordered[-1] <= 1
    if len(ordered) < FEWEST and not is_flag:
        return Column(name, "unused")
    is_unique = whole and not is_date and distinct == len(ordered)
    if is_unique and (_counts_rows(ordered) if traits is None else _counts_people(ordered)):
        return Column(name, "unused")
    told = np.isnan(measured) | (whole and not is_date and 2 < distinct <= FEW_VALUES)
    categories: tuple[str, ...] = ()
    if told.all() or cells.is_word(measured).any():
        keys = pc.if_else(told, cells.keys(), None)
        values, of_row = cells.factorize(keys)
        shared = people.share(name, of_row, len(values), is_thing=False)
        categories = _commonest(values, np.bincount(of_row, minlength=len(values)), shared)
    elif len(cells.of_row) - filled >= FEWEST:
        categories = ("",)
    if is_flag:  # where yes and no are read as 1 and 0
        categories = tuple(value for value in categories if value not in _WORD_FOR.values())
    centre, spread = (0.0, 1.0) if is_flag else Scale.of(ordered)
    kind: Kind = "date" if is_date else "number"
    return Column(name, kind, categories, centre, spread, whole, cells.formats(of_dates=is_date))


def _counts_rows(unique: Floats) -> bool:
    """Whole numbers that chance would have repeated many times, and never did, count the rows."""
    return len(unique) >= _ENOUGH_TO_JUDGE and len(unique) ** 2 > 20 * (unique[-1] - unique[0])


def _counts_people(unique: Floats) -> bool:
    """Long numbers that lie so close together were handed out, and their mean may be someone's."""
    first, last = unique[0], unique[-1]
    is_date = first >= 19000101 and last <= 21001231
    is_close = len(unique) > 0.9 * (last - first) or (last - first < first / 1000 and not is_date)
    return bool(first >= 1000 and is_close)


def _is_filled(values: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.not_equal(values, "").fill_null(False).to_numpy(zero_copy_only=False))


def _commonest(
    values: pa.Array, counts: NDArray[np.int64], shared: NDArray[np.bool_], *, judged: bool = True
) -> tuple[str, ...]:
    shared = shared | (~_is_filled(values) & (counts >= FEWEST))  # a gap is nobody's
    pairs = zip(-counts[shared], values.filter(shared).to_pylist(), strict=True)
    ranked = sorted((n, key) for n, key in pairs if key is not None and len(key) <= MAX_LENGTH)
    told = (key for _, key in ranked if not (judged and personal.is_identifier(key)))
    return tuple(sorted(islice(told, MAX_CATEGORIES)))
