"""Labelled text, or prompts with responses, from a table or from the Hugging Face Hub."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedthorn.data.cache import key_of
from fedthorn.data.examples import RawData
from fedthorn.data.readers.tables.headers import ENCODING
from fedthorn.data.readers.text.label_rows import LabelRows
from fedthorn.data.readers.text.rows import (
    Row,
    TextColumns,
    filled,
    filled_rows,
    label_columns,
    separator_in,
)
from fedthorn.data.targets import labels
from fedthorn.data.targets.checks import OTHER_TARGETS
from fedthorn.data.targets.response import CLASSES, OWN_RESPONSE
from fedthorn.data.targets.target import Labelled, Target
from fedthorn.errors import InputError, printable


def origin(dataset: str, data_dir: Path) -> str:
    """A path, or `hf:...`."""
    if dataset != "imdb":
        return dataset
    saved = [data_dir / f"imdb.{suffix}" for suffix in ("parquet", "jsonl", "csv", "tsv")]
    return next((str(path) for path in saved if path.is_file()), "hf:stanfordnlp/imdb")


def _load(columns: TextColumns, target: Target[Any], *, at_site: bool = False) -> RawData:
    """A site's table may well lack a class, or have a single row of one."""
    where, (train, test) = columns.dataset.removeprefix("hf:"), columns.splits()
    if not (train or (at_site and test)):
        raise InputError(f"{where} has no rows.")
    rows = _ordered(where, train) + _ordered(where, test)
    cells = {place: own for place, _, *own in (*train, *test)}
    separator = separator_in(Path(columns.dataset), columns.named, columns.encoding)
    placed = [(place, *cells[place]) for _, _, place in rows]
    found = target.read(LabelRows(where, target.columns, placed, separator))
    if target.has_classes and not at_site:
        _check_classes(where, rows)
    raw = columns.raw_data(rows, found, len(test))
    return replace(raw, version=key_of([raw.version, target.name]))


@lru_cache(maxsize=2)
def load_labelled(
    dataset: str,
    data_dir: Path,
    text_column: str,
    target: Target[Any],
    encoding: str = ENCODING,
    site_column: str = "",
) -> RawData:
    named = {"text-column": text_column, **label_columns(target)}
    return _load(
        TextColumns(origin(dataset, data_dir), data_dir, named, encoding, site_column), target
    )


def load_part(path: Path, text_column: str, target: Target[Any], encoding: str) -> RawData:
    named = {"text-column": text_column, **label_columns(target)}
    return _load(TextColumns(str(path.absolute()), path, named, encoding), target, at_site=True)


def _check_classes(where: str, rows: Sequence[Row]) -> None:
    uses = Counter(label for _, label, _ in rows)
    if len(uses) < 2:
        raise InputError(f"{where} needs rows of at least two labels, and has {len(uses)}.")
    if len(uses) > labels.MAX_CLASSES:
        raise InputError(
            f"{where} has {len(uses):,} different labels, and the limit is "
            f"{labels.MAX_CLASSES:,}. Is label-column right?{OTHER_TARGETS}"
        )
    for _, label, place in rows:
        if uses[label] == 1:
            raise InputError(
                f"{where}, {place} is the only row with the label '{printable(label, 60)}'. "
                f"Correct it or remove the row. Is label-column right?{OTHER_TARGETS}"
            )


def _ordered(where: str, rows: Sequence[Row]) -> list[tuple[str, str, str]]:
    """A fixed order, so that the order in the file never changes a result."""
    return sorted(
        (filled(text, "text", f"{where}, {place}"), labels.sort_key(cells), place)
        for place, text, *cells in rows
    )


@lru_cache(maxsize=2)
def load_prompts(
    dataset: str,
    data_dir: str,
    prompt_column: str,
    response_column: str,
    encoding: str,
    site_column: str = "",
) -> RawData:
    """The inputs are the prompts, so that all answers to one fall on the same side of a split."""
    named = {"prompt-column": prompt_column, "response-column": response_column}
    for option, column in named.items():
        if not column:
            raise InputError(f"A language model learns from two columns. Name {option} too.")
    columns = TextColumns(dataset, Path(data_dir), named, encoding, site_column)
    # Sorted, so that the order in the file never changes a result.
    train, test = (
        sorted(filled_rows(dataset, own, "prompt", "response")) for own in columns.splits()
    )
    if not train:
        raise InputError(f"{dataset} has no rows.")
    rows = train + test
    found = Labelled(np.full(len(rows), OWN_RESPONSE), CLASSES, (), np.ones(len(rows), bool))
    raw = columns.raw_data(rows, found, len(test))
    return replace(raw, responses=[response for _, response, _ in rows])
