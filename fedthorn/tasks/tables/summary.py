"""What a column is, in terms that give no single row away."""

import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.tasks.tables.cells import Cells, Floats
from fedthorn.tasks.tables.headers import column_key
from fedthorn.tasks.tables.schema import Column

# A value that fewer rows hold could identify them, so it is never told or stored.
FEWEST_ROWS = 5
MAX_CATEGORIES = 100
MAX_LENGTH = 200
# So few whole numbers may well be codes, so each also gets an input of its own.
FEW_VALUES = 20
_ENOUGH_TO_JUDGE = 20
# Names of columns whose values stand for one row or one person, and of those that hold codes.
_ID_NAME = re.compile(
    r"id|(.* )?(uuid|guid|mrn|ssn)|unnamed: \d+|index"
    r"|(row|record|case|patient|person|customer|account|subject|sample|user) ?(id|no|nr|number|#)"
)
_CODE_NAME = re.compile(r"(.* )?(id|identifier|zip|zipcode|postcode|code)|id .*")


def _words_of(name: str) -> str:
    return column_key(re.sub("(?<=[a-z])(?=I[Dd]$)", " ", name.strip())).rstrip(".")


def names_rows(name: str) -> bool:
    """Whether a column of this name, which is no feature, tells the rows apart."""
    return bool(_ID_NAME.fullmatch(_words_of(name))) or _words_of(name).endswith(" id")


def summarised(cells: Cells, *, as_categories: bool = False) -> Column:
    name, words = cells.name.strip(), _words_of(cells.name)
    if as_categories:
        return _categorical(name, cells, judged=False)
    if _ID_NAME.fullmatch(words):
        return Column(name, "unused")
    if _CODE_NAME.fullmatch(words):
        return _categorical(name, cells)
    rows = np.bincount(cells.of_row, minlength=len(cells.values))
    is_word, is_number = cells.is_word(cells.numbers), ~np.isnan(cells.numbers)
    worded, numbered = rows[is_word].sum(), rows[is_number].sum()
    if worded + numbered < FEWEST_ROWS:
        return Column(name, "empty")
    if worded > numbered and 2 * rows[cells.looks_like_date].sum() > worded + numbered:
        return _scaled(name, cells, is_date=True)
    # A few words among numbers are remarks, such as "<5", or mistakes. Many are codes.
    has_codes = 20 * worded > numbered and len(pc.unique(cells.words.filter(is_word))) > 10
    if worded >= numbered or has_codes or _zeros_matter(cells):
        return _categorical(name, cells)
    return _scaled(name, cells, is_date=False)


def _zeros_matter(cells: Cells) -> bool:
    """Whether 7 and 007 are both there, so that they must be two codes."""
    padded = pc.match_substring_regex(pc.utf8_slice_codeunits(cells.values, 0, 2), r"0\d")
    if not pc.any(padded).as_py():
        return False
    digits = pc.unique(cells.words.filter(pc.ascii_is_decimal(cells.words)))
    return len(pc.unique(pc.ascii_ltrim(digits, "0"))) < len(digits)


def _categorical(name: str, cells: Cells, *, judged: bool = True) -> Column:
    keys = cells.words if _zeros_matter(cells) else cells.keys()
    values, counts = _counted(cells, keys, np.ones(len(keys), bool))
    present = counts[pc.not_equal(values, "").to_numpy(zero_copy_only=False)]
    if present.sum() < FEWEST_ROWS:
        return Column(name, "empty")
    covered = np.sort(present[present >= FEWEST_ROWS])[-MAX_CATEGORIES:].sum()
    if judged and 2 * covered < present.sum() and len(present) >= _ENOUGH_TO_JUDGE:
        return Column(name, "unused")
    return Column(name, "category", _commonest(values, counts))


def _scaled(name: str, cells: Cells, *, is_date: bool) -> Column:
    measured = cells.days if is_date else cells.numbers
    ordered = np.sort(measured[cells.of_row])
    ordered = ordered[~np.isnan(ordered)]
    if len(ordered) < FEWEST_ROWS:
        return Column(name, "empty")
    whole, distinct = not (ordered % 1).any(), 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
    # Whole numbers that chance would have repeated many times, and never did, count the rows.
    is_counter = distinct == len(ordered) and distinct**2 > 20 * (ordered[-1] - ordered[0])
    if whole and is_counter and not is_date and distinct >= _ENOUGH_TO_JUDGE:
        return Column(name, "unused")
    told = np.isnan(measured) | (whole and not is_date and 2 < distinct <= FEW_VALUES)
    categories: tuple[str, ...] = ()
    if told.all() or cells.is_word(measured).any():
        categories = _commonest(*_counted(cells, cells.keys(), told))
    elif len(cells.of_row) - len(ordered) >= FEWEST_ROWS:
        categories = ("",)
    is_flag = whole and ordered[0] >= 0 and ordered[-1] <= 1
    centre, spread = (0.0, 1.0) if is_flag else _centre_and_spread(ordered)
    return Column(name, "date" if is_date else "number", categories, centre, spread, whole)


def _counted(
    cells: Cells, keys: pa.Array, told: NDArray[np.bool_]
) -> tuple[pa.Array, NDArray[np.int64]]:
    counted = pc.value_counts(keys.take(cells.of_row[told[cells.of_row]]))
    return counted.field("values"), counted.field("counts").to_numpy()


def _commonest(values: pa.Array, counts: NDArray[np.int64]) -> tuple[str, ...]:
    common = counts >= FEWEST_ROWS
    ranked = sorted(zip(-counts[common], values.filter(common).to_pylist(), strict=True))
    return tuple(sorted([key for _, key in ranked if len(key) <= MAX_LENGTH][:MAX_CATEGORIES]))


def _centre_and_spread(ordered: Floats) -> tuple[float, float]:
    """The mean and deviation once the extremes are pulled in, rounded to a coarse grid."""
    ordered, least = ordered.clip(-1e100, 1e100), min(FEWEST_ROWS - 1, (len(ordered) - 1) // 3)
    for pulled in (max(least, len(ordered) // 100), least):
        inner = ordered.clip(ordered[pulled], ordered[-1 - pulled])
        if inner[0] < inner[-1] and (spread := float(inner.std())) > 1e-100:
            digits = 1 - math.floor(math.log10(spread))
            return round(float(inner.mean()), digits) + 0.0, round(spread, digits)
    return float(f"{inner[0]:.2g}"), 0.0
