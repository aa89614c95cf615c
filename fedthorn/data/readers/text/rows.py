"""Named columns of text, from the user's own table or from the Hugging Face Hub."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedthorn.data import hub
from fedthorn.data.cache import files_in, key_of, versions
from fedthorn.data.examples import GroupIds, RawData, Sites
from fedthorn.data.groups.embeddings import embed_texts
from fedthorn.data.readers.tables import headers
from fedthorn.data.readers.tables.headers import find_columns, is_blank
from fedthorn.data.targets.target import Labelled, Target
from fedthorn.errors import InputError

# Its place for error messages, and then its cells.
Row = tuple[Any, ...]


@dataclass(frozen=True)
class TextColumns:
    """`dataset` is a path or `hf:...`. The keys of `named` are the columns' settings."""

    dataset: str
    data_dir: Path
    named: Mapping[str, str]
    encoding: str
    site_column: str = ""

    def splits(self) -> tuple[list[Row], list[Row]]:
        """The training rows and the test rows."""
        if not self.dataset.startswith("hf:"):
            return file_rows(Path(self.dataset), self.named, self.encoding), []
        name = self.dataset[3:]
        splits = hub.splits(name, self.data_dir)
        if "train" not in splits:
            raise InputError(f"The dataset {name} has no train split, only: {', '.join(splits)}.")
        header = splits["train"].column_names
        columns = [header[at] for at in find_columns(name, header, self.named)]
        present = (split for split in ("train", "test", "validation") if split in splits)
        rows = (_hub_rows(splits, split, columns) for split in present)
        return next(rows), next(filter(None, rows), [])

    def raw_data(
        self, rows: Sequence[tuple[str, str, str]], found: Labelled, test_rows: int
    ) -> RawData:
        """Each of the `rows` is an input, its answer and its place. Sites are named as written."""
        sites = None
        if self.site_column:
            rows, sites = self._with_sites(rows, test_rows)
        texts, _, places = zip(*rows, strict=True)
        files = files_in(Path(self.dataset.removeprefix("hf:"))).values()
        return RawData(
            np.array(texts, dtype=object),
            found.values,
            found.names,
            test_rows,
            sites=sites,
            notes=tuple(found.notes),
            spellings=found.spellings,
            group_ids=partial(self._group_ids, places),
            embed=embed_texts,
            version=key_of([self.dataset, self._all_named, *(versions(files) or rows)]),
        )

    @property
    def _all_named(self) -> Mapping[str, str]:
        site = {"the partition's name": self.site_column} if self.site_column else {}
        return {**self.named, **site}

    def _with_sites(
        self, rows: Sequence[tuple[str, str, str]], test_rows: int
    ) -> tuple[list[tuple[str, str, str]], Sites]:
        """Equal rows are put in the order of their sites, which the file's order cannot change."""
        splits = replace(self, named=self._all_named).splits()
        cells = {place: site for split in splits for place, *_, site in split}
        site = {at: filled(cells.get(at), "client", f"{self.dataset}, {at}") for _, _, at in rows}
        parts = rows[: len(rows) - test_rows], rows[len(rows) - test_rows :]
        rows = [row for part in parts for row in sorted(part, key=lambda r: (*r[:2], site[r[2]]))]
        written = np.array([site[place] for _, _, place in rows], dtype=object)
        names, numbers = np.unique(written, return_inverse=True)
        return rows, Sites(numbers, tuple(names))

    def _group_ids(self, places: Sequence[str], setting: str) -> GroupIds | None:
        if setting.lower() == "none":
            return None
        from fedthorn.data.readers.group_column import file_ids, group_ids_of, hub_ids

        if self.dataset.startswith("hf:"):
            splits = hub.splits(self.dataset[3:], self.data_dir)
            ids = hub_ids(self.dataset, splits, self._all_named, setting)
        else:
            ids = file_ids(Path(self.dataset), self._all_named, self.encoding, setting)
        return group_ids_of(self.dataset, (ids.get(place, {}) for place in places), setting)


def label_columns(target: Target[Any]) -> dict[str, str]:
    """Those of a target, as `named` columns."""
    names = map(headers.ListColumn if target.reads_lists else str, target.columns)
    return {"label-column" + " " * at: name for at, name in enumerate(names)}


def file_rows(path: Path, named: Mapping[str, str], encoding: str) -> list[Row]:
    """Only these columns of a file. Arrow is imported once a table is really read."""
    from fedthorn.data.readers.tables.files import read_table

    return list(read_table(path, named, encoding=encoding, only_named=True).rows())


def separator_in(path: Path, named: Mapping[str, str], encoding: str) -> str:
    """What parts the cells, if this is a file of text."""
    if not path.is_file():
        return ""
    with headers.reading(path, encoding) as kind:
        if kind in ("parquet", "excel", "json"):
            return ""
        with headers.open_text(path, encoding, "") as file:
            return headers.separated_header(path, file, named.values()).part


def filled_rows(where: str, rows: Iterable[Row], *names: str) -> Iterator[tuple[str, str, str]]:
    """Each row's input, answer and place. `names` are what errors call the first two."""
    for place, given, answer in rows:
        at = f"{where}, {place}"
        yield filled(given, names[0], at), filled(answer, names[1], at), place


def filled(value: object, name: str, where: str) -> str:
    """A cell that must hold one value, with one form of line breaks and of accents."""
    if is_blank(value):
        raise InputError(f"{where} has no {name}. Fill it in, or remove the row.")
    if not isinstance(value, str | int | float | Decimal):
        raise InputError(f"{where}: the {name} is a {type(value).__name__}, not one value.")
    text = str(value).replace("\r\n", "\n").replace("\r", "\n").strip()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a Unicode character.") from None
    return unicodedata.normalize("NFC", text)


def _hub_rows(splits: Mapping[str, Any], split: str, columns: list[str]) -> list[Row]:
    """The Hub hides a label as -1, and its files are not the user's to repair."""
    cells = splits[split].select_columns(columns).to_dict()
    for column in columns:
        cells[column] = hub.with_names(splits["train"].features[column], cells[column])
    rows = enumerate(zip(*(cells[column] for column in columns), strict=True), 1)
    return [(f"{split} row {n}", *row) for n, row in rows if not any(map(is_blank, row))]
