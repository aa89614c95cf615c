"""The settings with which a table is read, and what a site says of its table."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.config.specs import listed_names
from fedthorn.data.cache import versions
from fedthorn.data.readers.tables.schema import Schema
from fedthorn.data.targets.catalog import target_of
from fedthorn.data.targets.target import Target


class TableOptions(NamedTuple):
    """Which table to read, and how. Equal options give equal data, so caches go by them.

    Attributes:
        version: What changes whenever the file does.
        guesses: Whether a column may be taken for people by how its values come.
        site_column: The column that names each row's client.
        schema: Empty, to derive one from the table.
        at_site: The table may lack a class, or a few of the schema's columns.
        test: The fraction and the seed of a test set, whose rows must not shape the schema.
    """

    dataset: str
    version: tuple[str, ...]
    target: Target[Any]
    dropped: tuple[str, ...]
    categorical: tuple[str, ...]
    encoding: str
    as_written: bool
    group_column: str
    guesses: bool
    site_column: str = ""
    schema: str = ""
    at_site: bool = False
    test: tuple[float, int] | None = None
    confirm_groups: bool = True

    @classmethod
    def of(cls, dataset: str, settings: Config | Site) -> Self:
        is_file = Path(dataset).is_absolute()
        return cls(
            dataset,
            tuple(versions([Path(dataset)] if is_file else [])),
            target_of(settings),
            listed_names(settings.drop_columns),
            listed_names(settings.category_columns),
            settings.encoding,
            settings.labels_as_written,
            settings.group_column if is_file or settings.group_column != "auto" else "none",
            guesses=is_file and settings.group_column.lower() != "none",
        )


class SiteDescription(NamedTuple):
    """A site tells the server its `labels` and `columns`. The `notes` are for its own operator."""

    labels: tuple[str, ...]
    columns: Schema
    notes: list[str]
