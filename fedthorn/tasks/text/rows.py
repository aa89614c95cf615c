"""The two columns of a table of text."""

from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    place: str
    text: object
    label: object


def read_rows(path: Path, text_column: str, label_column: str) -> list[Row]:
    """The rows that are not empty, each with its place in the file for error messages."""
    from fedthorn.tasks.tables.files import read_table

    named = {"text-column": text_column, "label-column": label_column}
    return [Row(*row) for row in read_table(path, named, only_named=True).rows()]
