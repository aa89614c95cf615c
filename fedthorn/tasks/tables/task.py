"""Rows of numbers, dates and categories, as float32 in the form that `schema` describes.

The modules that read files import Arrow, so they are imported only once they are needed.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.config.specs import is_plugin, listed_names
from fedthorn.data.cache import files_in, versions
from fedthorn.data.examples import NewInputs, RawData, Shape
from fedthorn.data.partitions import site_column
from fedthorn.data.readers.tables.headers import (
    column_key,
    column_names,
    listed_columns,
    possible_keys,
)
from fedthorn.data.readers.tables.schema import LINEAR, Column, Schema, TableData
from fedthorn.data.tables import agreement
from fedthorn.data.tables.loading import describe, load
from fedthorn.data.tables.options import TableOptions
from fedthorn.errors import InputError, printable
from fedthorn.tasks.tables import program
from fedthorn.tasks.task import (
    InputSpace,
    ModelBuilder,
    ModelSaver,
    Reader,
    SiteAgreement,
    Stamp,
    Task,
)

if TYPE_CHECKING:
    from fedthorn.detectors.audit.space import Space
    from fedthorn.detectors.second_opinion.features import Features
    from fedthorn.models.learner import Learner
    from fedthorn.tasks.programs import Checker

_DATASETS = {
    "breast-cancer": "569 tumours with 30 measurements each, embedded",
    "wine": "178 wines with 13 measurements each, embedded",
}
_MODELS = {
    "mlp": "For tables: two hidden layers, of 64 and 32 units",
    "binned-mlp": "For tables: mlp with each measurement also in bins, for a number or labels",
    "linear": "For tables: logistic or linear regression",
}
_PRESET = {
    "model": "mlp",
    "clients": 10,
    "partition": "iid",
    "batch-size": 32,
    "learning-rate": 0.05,
}
_AT_SITES = "site-tables"
_ROWS_AT_ONCE = 65_536
# What the defaults assume where the server cannot count.
_ROWS_AT_SITES = 10_000

_parsed = lru_cache(maxsize=2)(Schema.parse)


class TableReader(Reader):
    def load(self) -> RawData:
        return _loaded(self.config)[0]

    def files(self) -> Mapping[str, Path]:
        return files_in(Path(self.config.dataset))

    def load_site(self, site: Site, shape: Shape) -> RawData:
        at_site = site.data != self.config.reference  # the server's table must have every column
        schema = str(_schema(self.config))
        return load(_at(site)._replace(schema=schema, at_site=at_site, as_written=True))[0]

    def input_shape(self) -> Shape:
        return (_schema(self.config).width,)

    def new_inputs(self, shape: Shape, given: object) -> Iterator[NewInputs]:
        from fedthorn.data.readers.tables.encoding import encoded, new_table
        from fedthorn.data.tables.ids import ids_in

        table = new_table(schema := _schema(self.config), given, self.config.encoding)
        inputs, ids = encoded(schema, table), ids_in(table, schema)
        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            names = {name: own[rows].to_pylist() for name, own in ids.items()}
            yield NewInputs(inputs[rows], names)


class TableSiteAgreement(SiteAgreement):
    def labels(self, site: Site) -> tuple[str, ...]:
        return describe(_at(site)).labels

    def facts(self, site: Site, dropped: Sequence[str]) -> Mapping[str, str]:
        keys = possible_keys(dropped)
        own = describe(_at(site)).columns.columns
        told = (Column(column.name, "empty") if column.key in keys else column for column in own)
        return {"columns": str(Schema(tuple(told)))}

    def notes(self, site: Site) -> Sequence[str]:
        return describe(_at(site)).notes

    def agree(self, facts: Sequence[Mapping[str, object]]) -> Mapping[str, object]:
        config = self.config
        if config.table_schema:
            return {}
        claims = _claims(config, facts)
        if config.dataset != _AT_SITES:
            return {"table-schema": str(agreement.widen(_schema(config), claims))}
        if not (schema := agreement.agreed_schema(claims)).columns:
            raise InputError(
                "No column to learn from is held by over half of the sites. Name them alike."
            )
        return {"table-schema": str(schema)}

    def disagreements(self, facts: Mapping[str, Mapping[str, object]]) -> list[str]:
        claims = _claims(self.config, list(facts.values()))
        return agreement.disagreements(_schema(self.config), dict(zip(facts, claims, strict=True)))


class TableModelBuilder(ModelBuilder):
    size_advice = "drop-columns leaves columns out."

    def _build(self, shape: Shape, classes: int) -> "Learner":
        from fedthorn.tasks.tables.classifier import TableClassifier

        return TableClassifier(
            self.config.model, _schema(self.config), classes, self.config.dropout
        )

    def trial_inputs(self, shape: Shape) -> NDArray[Any]:
        return np.zeros((2, *shape), np.float32)

    def is_proven(self) -> bool:
        return self.config.model in self.task.models


class TableInputSpace(InputSpace):
    def table(self) -> TableData:
        if self.config.dataset == _AT_SITES:
            return TableData(_schema(self.config))
        raw, schema = _loaded(self.config)
        return TableData(schema, raw.inputs, self.task.target.encode(raw.labels))

    def vectors(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        return _schema(self.config).vectors(inputs)

    def trusted_features(self, inputs: NDArray[Any]) -> "Features":
        from fedthorn.detectors.second_opinion.features import Columns

        schema = _schema(self.config)
        return Columns.of(inputs, range(len(schema.scaled), schema.width), squashed_beyond=LINEAR)

    def shift(self, inputs: NDArray[Any]) -> NDArray[Any]:
        schema, shifted = _schema(self.config), inputs.copy()
        if not (measured := [column for column in schema.columns if column.is_measured]):
            raise InputError(
                "partition=shifted needs a column of measurements. This table has none."
            )
        for column in measured:
            number, code = schema.slots(column)
            present = slice(None) if code is None else inputs[:, code] == 0
            shifted[present, number] += 0.5
        return shifted

    def trigger_space(self) -> "Space":
        from fedthorn.tasks.tables.trigger_space import NamedColumns

        return NamedColumns(_schema(self.config))

    def show_trigger(self, shape: Shape, stamp: Stamp) -> dict[str, str]:
        """Only the columns that it changes, in either of two rows."""
        describe, changed = _schema(self.config).describe, dict[str, str]()
        rows = np.array([np.zeros(shape), np.ones(shape)], np.float32)
        for clean, stamped in zip(rows, stamp(rows.copy()), strict=True):
            before = describe(clean)
            changed |= {k: v for k, v in describe(stamped).items() if v != before[k]}
        return _as_sample(changed)

    def sample(self, encoded: NDArray[Any]) -> dict[str, str]:
        return _as_sample(_schema(self.config).describe(encoded))


class TableModelSaver(ModelSaver):
    usage = program.USAGE

    def settings_from_data(self) -> Mapping[str, object]:
        return {"table-schema": str(_schema(self.config))}

    def export(
        self,
        learner: "Learner",
        example: NDArray[Any],
        classes: Sequence[str],
        folder: Path,
        check: "Checker | None",
    ) -> None:
        super().export(learner, example, classes, folder, check)
        target = learner.target.converted()
        program.write_preprocessing(
            _schema(self.config), target, classes, folder, checked=bool(check)
        )


class Tables(Task):
    name = "tables"
    site_dataset = _AT_SITES
    datasets = _DATASETS
    models = _MODELS
    defaults = _PRESET
    can_shift = True
    triggers = ("columns", "edge-case", "adaptive")
    parts = TableReader, TableSiteAgreement, TableModelBuilder, TableInputSpace, TableModelSaver

    @classmethod
    def recognises(cls, config: Config) -> bool:
        """A file with no text column, unless the settings ask for text."""
        path, text = Path(config.dataset), config.text_column
        wants_text = text != "text" or config.model == "distilbert" or config.model[:3] == "hf:"
        if wants_text or not path.is_absolute():
            return False
        if config.table_schema or text in map(column_key, config.dropped_columns()):
            return True
        return not _has_text(
            path, listed_names(config.label_column), config.encoding, *versions([path])
        )

    @classmethod
    def model_name(cls, name: str, dataset: str) -> str | None:
        is_own = is_plugin(name) and not name.startswith("torchvision.")
        return name if name in cls.models or is_own else None

    def derive_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        config = self.config
        if config.train_layers:
            raise InputError("train-layers does not apply to tables. Leave it out.")
        if config.dataset == self.site_dataset:
            if config.category_columns:
                raise InputError("With site-tables, give category-columns to each site instead.")
            return {} if self.target.has_classes else _for_fine_targets(_ROWS_AT_SITES)
        rows = len(self.reader.load().labels)
        if not self.target.has_classes:
            return _for_fine_targets(rows)
        # A small table needs more steps than one pass gives, and a large one fewer.
        size = 16 if rows < 5000 else 64 if rows < 200_000 else 256
        return {"batch-size": size, "local-epochs": 2 if rows < 5000 else 1}


def _for_fine_targets(rows: int) -> dict[str, object]:
    """A number, or the order of rows under each label, takes a closer fit than a class does."""
    return {
        "model": "binned-mlp",
        "learning-rate": 0.03,
        "batch-size": 32 if rows < 50_000 else 64 if rows < 200_000 else 256,
        "local-epochs": min(6, max(1, 36_000 // rows)),
        "weight-decay": 5e-3 if rows < 20_000 else 2e-3 if rows < 100_000 else 5e-4,
    }


def _as_sample(values: Mapping[str, str]) -> dict[str, str]:
    return {"text": printable("; ".join(f"{k}: {v}" for k, v in values.items()), 2000)}


@lru_cache(maxsize=8)
def _has_text(path: Path, labels: tuple[str, ...], encoding: str, version: str) -> bool:
    return "text" in map(column_key, column_names(path, ("text", *labels), encoding))


def _loaded(config: Config) -> tuple[RawData, Schema]:
    options = TableOptions.of(config.dataset, config)._replace(
        site_column=site_column(config.partition),
        schema=config.table_schema,
        confirm_groups=config.confirm_groups,
    )
    if config.split == "rows":
        return load(options._replace(group_column="none"))
    return load(options._replace(test=(config.test_fraction, config.seed)))


def _schema(config: Config) -> Schema:
    return _parsed(config.table_schema) if config.table_schema else _loaded(config)[1]


def _at(site: Site) -> TableOptions:
    return TableOptions.of(str(Path(site.data).absolute()), site)._replace(at_site=True)


def _claims(config: Config, facts: Sequence[Mapping[str, object]]) -> list[dict[str, Any]]:
    """What each site says of its columns, less those that the run leaves out."""
    claims = agreement.claims_in([told.get("columns") for told in facts])
    dropped = config.dropped_columns()
    names = [column.name for claim in claims for column in claim.values()]
    if config.dataset != _AT_SITES:  # the server's own table has confirmed them
        names += possible_keys(dropped)
    left_out = {
        *listed_columns("drop-columns", names, dropped),
        column_key(site_column(config.partition)),
    }
    return [{key: own for key, own in claim.items() if key not in left_out} for claim in claims]
