"""Labelled text, from the user's own table or from the Hugging Face Hub."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedthorn.errors import InputError, printable
from fedthorn.tasks import hub, labels
from fedthorn.tasks.examples import Source
from fedthorn.tasks.tables.headers import find_columns, is_blank
from fedthorn.tasks.text.rows import Row, read_rows


def origin(dataset: str, data_dir: Path) -> str:
    """A path, or `hf:...`."""
    if dataset != "imdb":
        return dataset
    saved = [data_dir / f"imdb.{suffix}" for suffix in ("parquet", "jsonl", "csv", "tsv")]
    return next((str(path) for path in saved if path.is_file()), "hf:stanfordnlp/imdb")


@lru_cache(maxsize=2)
def load(dataset: str, data_dir: Path, text_column: str, label_column: str) -> Source:
    dataset = origin(dataset, data_dir)
    if dataset.startswith("hf:"):
        return _from_hub(dataset[3:], data_dir, text_column, label_column)
    return _source(dataset, read_rows(Path(dataset), text_column, label_column))


def _from_hub(name: str, data_dir: Path, text_column: str, label_column: str) -> Source:
    splits = hub.splits(name, data_dir)
    if "train" not in splits:
        raise InputError(f"The dataset {name} has no train split, only: {', '.join(splits)}.")
    header = splits["train"].column_names
    named = {"text-column": text_column, "label-column": label_column}
    text, label = (header[at] for at in find_columns(name, header, named))
    label_names = getattr(splits["train"].features[label], "names", None)

    def labelled_rows(split: str) -> list[Row]:
        columns: dict[str, Any] = splits[split].select_columns([text, label]).to_dict()
        return [
            Row(f"{split} row {number}", words, label_names[value] if label_names else value)
            for number, (words, value) in enumerate(
                zip(columns[text], columns[label], strict=True), 1
            )
            # The Hub hides a label as -1, and its files are not the user's to repair.
            if not (label_names and value == -1) and not is_blank(words)
        ]

    held_out = (labelled_rows(split) for split in ("test", "validation") if split in splits)
    return _source(name, labelled_rows("train"), next(filter(None, held_out), []))


def load_part(path: Path, text_column: str, label_column: str) -> Source:
    """One site's table, which may well lack a class or have a single row of one."""
    if rows := read_rows(path, text_column, label_column):
        return _numbered(_ordered(str(path), rows), test_rows=0)
    raise InputError(f"{path} has no rows.")


def _source(where: str, train: Sequence[Row], test: Sequence[Row] = ()) -> Source:
    rows = _ordered(where, train) + _ordered(where, test)
    uses = Counter(label for _, label, _ in rows)
    if len(uses) < 2 or not train:
        raise InputError(f"{where} needs rows of at least two labels, and has {len(uses)}.")
    if len(uses) > labels.MAX_CLASSES:
        raise InputError(
            f"{where} has {len(uses):,} different labels, and the limit is "
            f"{labels.MAX_CLASSES:,}. Is label-column right?"
        )
    for _, label, place in rows:
        if uses[label] == 1:
            raise InputError(
                f"{where}, {place} is the only row with the label '{printable(label, 60)}'. "
                "Correct it or remove the row. Is label-column right?"
            )
    return _numbered(rows, len(test))


def _ordered(where: str, rows: Sequence[Row]) -> list[tuple[str, str, str]]:
    """A fixed order, so that the order in the file never changes a result."""
    cleaned = sorted(_cleaned(where, row) for row in rows)
    labels.check_unambiguous(where, {row.label for row in rows})
    return cleaned


def _numbered(rows: Sequence[tuple[str, str, str]], test_rows: int) -> Source:
    texts, names, _ = zip(*rows, strict=True)
    classes = labels.in_order(names)
    numbers = {label: number for number, label in enumerate(classes)}
    numbered = np.array([numbers[name] for name in names])
    return Source(np.array(texts, dtype=object), numbered, classes, test_rows)


def _cleaned(where: str, row: Row) -> tuple[str, str, str]:
    for name, value in (("text", row.text), ("label", row.label)):
        if is_blank(value):
            raise InputError(f"{where}, {row.place} has no {name}. Fill it in, or remove the row.")
        if not isinstance(value, str | int | float | Decimal):
            kind = type(value).__name__
            raise InputError(f"{where}, {row.place}: the {name} is a {kind}, not one value.")
    text, label = str(row.text), labels.tidy(row.label)
    try:
        f"{text}{row.label}".encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}, {row.place} holds half of a Unicode character.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").strip()
    return unicodedata.normalize("NFC", text), label, row.place
