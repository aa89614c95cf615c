"""From a file to labels, sites and encoded rows."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedthorn.data import label_checks
from fedthorn.data.examples import Labels, Rows, Strata
from fedthorn.data.groups.embeddings import project
from fedthorn.data.groups.grouping import find_groups, hold_out
from fedthorn.data.groups.near_duplicates import row_digests
from fedthorn.data.personal import FEWEST
from fedthorn.data.readers.group_column import group_ids_in
from fedthorn.data.readers.labels.columns import LabelColumns
from fedthorn.data.readers.tables.cells import Cells
from fedthorn.data.readers.tables.encoding import positions, write_column
from fedthorn.data.readers.tables.files import Table, read_table, table_of
from fedthorn.data.readers.tables.headers import column_key, listed_columns, possible_keys
from fedthorn.data.readers.tables.schema import Column, Inputs, Schema
from fedthorn.data.readers.tables.totals import without_totals
from fedthorn.data.readers.text.rows import label_columns
from fedthorn.data.tables import label_column
from fedthorn.data.tables.agreement import agreed_schema
from fedthorn.data.tables.options import SiteDescription, TableOptions
from fedthorn.data.tables.people import People, people_in
from fedthorn.data.tables.summary import summarise
from fedthorn.data.targets import labels
from fedthorn.data.targets.target import Labelled
from fedthorn.errors import InputError, UnusableDataError, printable
from fedthorn.strategies.numerics.seeds import stream

# A row that comes more often is a common case, and no copy.
MOST_COPIES = 10


Features = dict[str, Cells]


class _Encoded(NamedTuple):
    schema: Schema
    inputs: Inputs
    features: Features


class LabelledTable:
    """A table's rows that have a label, and the steps from them to a model's inputs."""

    def __init__(self, options: TableOptions) -> None:
        self.options = options
        self.table, self.found, self.notes = _read_labelled(options)
        names, count = self.table.names, len(options.target.columns)
        self._first_feature = count + bool(options.site_column)
        others = [*names[: self._first_feature], *options.categorical]
        self.ids = group_ids_in(self.table, options.group_column, others)
        if self.ids and self.ids.column in names[:count]:
            raise InputError("group-column and label-column must name two different columns.")
        self.features = self._features(options.schema)

    @cached_property
    def people(self) -> People:
        return people_in(self.table, self.features, self.ids, guesses=self.options.guesses)

    def describe(self) -> SiteDescription:
        found, target = self._checked(), self.options.target
        told = target.told(found)
        if not self.options.as_written:
            told = label_column.may_be_told(target, found, self.people)
        self.notes += label_checks.untold_note(len(found.names) - len(told))
        own = self._summarise(self.features)
        self.notes += _unused(self._schema_of(own), self.features)
        others = self.table.names[len(target.columns) :]
        dropped = (name for name in others if column_key(name) not in self.features)
        columns = (*own, *(Column(name, "empty") for name in dropped))
        return SiteDescription(told, Schema(columns), self.notes)

    def prepare(self) -> dict[str, NDArray[Any]]:
        options, notes, features = self.options, self.notes, self.features
        values, classes, spellings, *_ = self._checked()
        if options.target.has_classes and not options.at_site:
            notes += label_column.rare_labels(self.table, values, classes)
        strata = options.target.strata(values)
        sites, names = self._sites(strata, classes)
        schema, inputs, _ = whole = self._encode(options.schema, features)
        if options.schema and options.test:  # so that stored columns give the split that a run had
            with suppress(InputError):
                whole = self._encode("", self._features(""))
        notes += _unused(whole.schema, whole.features) if options.test or not options.schema else []
        order, originals = _fixed_order(whole.inputs, values, sites)
        ids, group = self.ids.of_row[order] if self.ids else None, originals
        if options.test and options.group_column.lower() != "none":
            ordered = whole.inputs[order]
            embeddings = project(ordered, whole.schema.vectors)
            confirm = options.confirm_groups
            group = find_groups(embeddings, strata[order], ids, ordered, [group], confirm)
            del ordered, embeddings
        if options.test and not options.schema:
            del whole, inputs
            fraction, seed = options.test
            trained = order[~hold_out(group, strata[order], fraction, stream(seed, "test split"))]
            schema = self._schema_of(_fit_columns(schema, features, self.people, np.sort(trained)))
            inputs = self._inputs(schema, features)
        notes += [f"Rows are grouped by '{printable(self.ids.column)}'."] if self.ids else []
        about = {"classes": classes, "sites": names, "notes": notes, "schema": str(schema)}
        about |= {"spellings": spellings, "group_ids": self.ids.column if self.ids else ""}
        return {
            "about": np.frombuffer(json.dumps(about).encode(), np.uint8),
            "inputs": inputs[order],
            "labels": values[order],
            "sites": sites[order],
            "originals": originals,
            "groups": group,
            "group_ids": np.empty(0) if ids is None else ids,
        }

    def _checked(self) -> Labelled:
        options, found = self.options, self.found
        if options.as_written:
            return found
        where = "" if options.at_site else self.table.where
        checked = options.target.checked(where, found)
        if options.target.has_classes:
            numbered = labels.Numbered(*found[:3])
            label_column.check_labels(where, Cells(self.table, 0), numbered, self.people)
        return checked

    def _sites(self, numbers: Strata, classes: Sequence[str]) -> tuple[Strata, Sequence[str]]:
        if not self.options.site_column:
            return np.zeros_like(numbers), ()
        cells = Cells(self.table, self._first_feature - 1)
        as_written = self.options.as_written or not self.options.target.has_classes
        sites = label_column.sites_in(cells, numbers, classes, as_written=as_written)
        return sites.numbers, sites.names

    def _features(self, schema: str) -> Features:
        table, listed, found = self.table, self.options.dropped, positions(self.table)
        if schema:  # only the schema's columns are read, so the others need not be there
            dropped = possible_keys(listed)
            keys = {column.key for column in Schema.parse(schema).columns} - dropped
        else:
            dropped = listed_columns(f"drop-columns, {table.where}", table.names, listed)
            keys = found.keys() - dropped - {column_key(self.ids.column if self.ids else "")}
        for name in table.names[: len(self.options.target.columns)]:
            if column_key(name) in dropped:
                raise InputError(f"drop-columns names the label, '{printable(name)}'.")
        first = self._first_feature
        return {key: Cells(table, at) for key, at in found.items() if key in keys and at >= first}

    def _summarise(self, features: Features) -> list[Column]:
        where = f"category-columns, {self.table.where}"
        codes = listed_columns(where, self.table.names, self.options.categorical)
        return [summarise(c, self.people, as_categories=k in codes) for k, c in features.items()]

    def _schema_of(self, columns: Iterable[Column]) -> Schema:
        if (schema := agreed_schema([{column.key: column for column in columns}])).columns:
            return schema
        names = printable(", ".join(self.table.names))
        raise InputError(
            f"{self.table.where} has no column to learn from: each is an id, free text, or has no "
            f"two values in {FEWEST} rows or more. Its columns are: {names}. For text, name its "
            "column with text-column=NAME."
        )

    def _encode(self, stored: str, features: Features) -> _Encoded:
        schema = Schema.parse(stored) if stored else self._schema_of(self._summarise(features))
        return _Encoded(schema, self._inputs(schema, dict(features)), features)

    def _inputs(self, schema: Schema, features: Features) -> Inputs:
        """It empties `features` as it goes, to free their memory."""
        self._check_lacking(schema, features.keys())
        inputs = np.zeros((len(self.table), schema.width), np.float32)
        for column in schema.columns:
            if (cells := features.pop(column.key, None)) is None:
                schema.put(inputs, column, "")
                continue
            try:
                write_column(inputs, schema, column, cells)
            except InputError as error:
                if not self.options.at_site:
                    raise
                name = printable(column.name)
                raise UnusableDataError(
                    f"the column '{name}' has a value that is no clear {column.kind}"
                ) from error
        return inputs

    def _check_lacking(self, schema: Schema, held: Iterable[str]) -> None:
        """A site may lack a few columns, or a majority could vote it out with one of theirs."""
        lacking = [column.key for column in schema.columns if column.key not in held]
        if lacking and not self.options.at_site:
            listed = printable(", ".join(lacking), 600)
            raise InputError(f"{self.table.where} lacks the model's column(s): {listed}.")
        spare = {*map(column_key, self.table.names[1:])} - {column.key for column in schema.columns}
        for key in lacking[:100]:
            if get_close_matches(key, spare, cutoff=0.8):
                raise UnusableDataError(f"the column '{printable(key)}' is spelled in another way")
        if 2 * len(lacking) > len(schema.columns):
            raise UnusableDataError(f"the table lacks the columns {printable(', '.join(lacking))}")


def _fit_columns(whole: Schema, features: Features, people: People, rows: Rows) -> list[Column]:
    """The same columns, with the scales and categories of these rows alone."""
    columns, people = [], people.in_rows(rows)
    for column in whole.columns:
        cells = copy(features[column.key])
        cells.of_row = cells.of_row[rows]
        # The whole table has shown which categories are nobody's own.
        own = summarise(
            cells, people if column.is_scaled else People(), as_categories=not column.is_scaled
        )
        # A remark among numbers, such as "<5", must still be readable in the other rows.
        kept = tuple(
            key
            for key in column.categories
            if key in own.categories or (column.is_scaled and not re.fullmatch(r"-?\d*", key))
        )
        if own.kind == column.kind:
            columns.append(replace(column, categories=kept, centre=own.centre, spread=own.spread))
    return columns


def _unused(schema: Schema, features: Features) -> list[str]:
    used = {column.key for column in schema.columns}
    unused = printable(", ".join(c.name for key, c in features.items() if key not in used), 600)
    note = f"Columns left out as ids, people, free text, empty or constant: {unused}."
    return [note] if unused else []


def _read_labelled(options: TableOptions) -> tuple[Table, Labelled, list[str]]:
    """The rows that have a label. Its columns come first, and then that of the site."""
    target = options.target
    if Path(options.dataset).is_absolute():
        site = {"the partition's name": options.site_column} if options.site_column else {}
        table = read_table(
            Path(options.dataset), label_columns(target) | site, encoding=options.encoding
        )
        table = without_totals(table)
    else:
        table = _load_embedded(options)
    found = target.read(LabelColumns.first(len(target.columns), table))
    return table.without(np.flatnonzero(~found.is_known)), found, [*table.notes, *found.notes]


def _load_embedded(options: TableOptions) -> Table:
    from sklearn import datasets

    if options.site_column:
        raise InputError(f"{options.dataset} has no column of sites. Choose another partition.")
    bunch = getattr(datasets, f"load_{options.dataset.replace('-', '_')}")()
    columns = dict(zip(bunch.feature_names, bunch.data.T, strict=True))
    return table_of(options.dataset, {"label": bunch.target_names[bunch.target], **columns})


def _fixed_order(inputs: Inputs, values: Labels, sites: Strata) -> tuple[Rows, Rows]:
    """An order that owes nothing to the file's; and in it, each row's first copy."""
    digests = row_digests(inputs)
    order = np.lexsort((sites, *np.atleast_2d(values.T), digests))
    _, firsts, copies = np.unique(digests[order], return_index=True, return_counts=True)
    is_copy = np.repeat(copies <= MOST_COPIES, copies)
    return order, np.where(is_copy, np.repeat(firsts, copies), np.arange(len(inputs)))
