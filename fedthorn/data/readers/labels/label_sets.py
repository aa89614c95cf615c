"""Reading several labels to a row: from yes-or-no columns, or from one column of joined words."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.data.readers.labels.cells import check_lookalikes, with_label
from fedthorn.data.readers.tables.cells import UNKNOWN, Cells
from fedthorn.data.readers.tables.files import MAX_CELLS, Table
from fedthorn.data.targets import labels
from fedthorn.data.targets.target import Labelled
from fedthorn.errors import InputError, printable

_MARKS = {
    **dict.fromkeys(("x", "✓", "✔", "+", "positive", "present"), True),
    **dict.fromkeys(("-", "-1", "negative", "absent"), False),
}
_FEW = 100
_NO_LABEL = {"", "-", "none"}
_ITEM = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|([^\s,'"][^,]*)""")


def read(table: Table) -> Labelled:
    if len(table.names) > 1:
        return _of_columns(table)
    if pa.types.is_nested((column := table.columns[0]).type):
        lists = [
            None if own is None else json.dumps(own, default=str) for own in column.to_pylist()
        ]
        table = replace(table, columns=(pa.chunked_array([lists], pa.string()),))
    cells = Cells(table, 0)
    words = {labels.tidy(text) for text in pc.unique(cells.values)[:_FEW].to_pylist()} - {*UNKNOWN}
    is_one_label = bool(words) and all(map(labels.is_flag, words))
    return _of_columns(table) if is_one_label else _of_words(cells)


def _of_columns(table: Table) -> Labelled:
    _check_size(table, len(table.names))
    spellings = tuple(map(labels.exact, table.names))
    position = {labels.tidy(name): at for at, name in enumerate(spellings)}
    if len(position) < len(spellings):
        raise InputError(f"{table.where} has two columns of labels with one name. Rename one.")
    names = labels.in_order(position)
    values = np.column_stack([_flags(Cells(table, position[name])) for name in names])
    is_known = np.asarray(~np.isnan(values).any(axis=1))
    notes = with_label(table, is_known)
    return Labelled(values[is_known], names, labels.as_written(names, spellings), is_known, notes)


def _flags(cells: Cells) -> NDArray[np.float32]:
    """NaN where it is unknown. In a column that has only ticks, a blank cell is a no."""
    distinct, of_row = cells.factorize(cells.values)
    words = [labels.tidy(text) for text in distinct[: labels.MAX_CLASSES].to_pylist()]
    said = _MARKS | {word: labels.truths([word])[word] for word in words if labels.is_flag(word)}
    if wrong := [at for at, word in enumerate(words) if word not in said and word not in UNKNOWN]:
        raise _no_flag(cells, of_row == wrong[0])
    if len(distinct) > len(words):
        raise _no_flag(cells, of_row == len(words))
    if all(said.get(word, True) for word in words):
        said[""] = False
    return np.array([said.get(word, np.nan) for word in words], np.float32)[of_row]


def _no_flag(cells: Cells, rows: NDArray[np.bool_]) -> InputError:
    wrong = np.arange(len(cells.values)) == cells.of_row[rows.argmax()]
    return cells.refusal(wrong, "which is neither yes nor no. Write 1 or 0, or yes or no")


def _of_words(cells: Cells) -> Labelled:
    table, (distinct, of_row) = cells.table, cells.factorize(cells.values)
    texts = [text.strip() for text in distinct.to_pylist()]
    is_known = np.array([not text or text.lower() not in UNKNOWN for text in texts], bool)[of_row]
    notes, of_row = with_label(table, is_known), of_row[is_known]
    joint = "[|;]" if any("|" in text or ";" in text for text in texts) else ","
    sets = _as_positions([_words_in(text, joint) for text in texts if text])
    by_text = dict(zip(filter(None, texts), sets, strict=True))
    written = Counter[str]()
    for text, rows in zip(texts, np.bincount(of_row, minlength=len(texts)).tolist(), strict=True):
        written.update(dict.fromkeys(by_text.get(text, ()) if rows else (), rows))
    tidied = {word: labels.tidy(word) for word in written}
    names = labels.in_order(tidied.values())
    _check_size(table, len(names))
    labels.check_unambiguous(table.where, written)
    check_lookalikes(cells, names)
    position = {name: at for at, name in enumerate(names)}
    values = np.zeros((len(texts), len(names)), np.float32)
    for at, text in enumerate(texts):
        values[at, [position[tidied[w]] for w in by_text.get(text, ()) if w in tidied]] = 1
    if blank := int(np.array([not text for text in texts])[of_row].sum()):
        notes.append(f"{blank:,} row(s) with a blank cell count as having none of the labels.")
    return Labelled(values[of_row], names, labels.as_written(names, written), is_known, notes)


def _words_in(text: str, joint: str) -> list[str]:
    """Also of a list as JSON or Python writes one."""
    if labels.LISTED.fullmatch(text):
        try:
            words = list(map(str, json.loads(text)))
        except (ValueError, RecursionError):
            words = ["".join(groups) for groups in _ITEM.findall(text[1:-1])]
    else:
        words = re.split(joint, text)
    return [word.strip() for word in words if word.strip().lower() not in _NO_LABEL]


def _as_positions(sets: Sequence[list[str]]) -> Sequence[list[str]]:
    """Where each row is as many flags, such as [0, 1, 0], the labels are their positions."""
    words = {labels.tidy(word) for own in sets for word in own}
    lengths = {len(own) for own in sets}
    if len(lengths) != 1 or lengths == {1} or not all(map(labels.is_flag, words)):
        return sets
    said = labels.truths(words)
    return [[str(at) for at, w in enumerate(own) if said.get(labels.tidy(w))] for own in sets]


def _check_size(table: Table, count: int) -> None:
    if count > labels.MAX_CLASSES or count * len(table) > MAX_CELLS:
        raise InputError(
            f"{table.where} has {count:,} different labels in {len(table):,} rows of "
            f"'{printable(table.names[0])}'. The limits are {labels.MAX_CLASSES:,} labels, and "
            f"{MAX_CELLS:,} labels times rows. Is label-column right?"
        )
