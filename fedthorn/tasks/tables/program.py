"""An exported model's preprocessing: the very modules that prepared its training data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedthorn.data.readers import tables
from fedthorn.data.readers.tables.schema import Schema
from fedthorn.data.targets.target import Target

USAGE = """
# Needs torch, numpy and pyarrow, and openpyxl for Excel. In a shell: python predict.py rows.csv
from predict import predict

labels = predict("rows.csv")  # or a DataFrame, or a list of dicts
"""
_SCRIPT = '''"""Label each row of a table: python predict.py FILE [encoding=cp1252] [--overruled]"""

from preprocessing.standalone import ExportedModel
'''


def write_preprocessing(
    schema: Schema, target: Target[Any], classes: Sequence[str], folder: Path, *, checked: bool
) -> None:
    from fedthorn.tasks.programs import copy_preprocessing, write_script

    write_script(
        _SCRIPT, target, classes, folder, checked=checked, more="prepare = exported.prepare\n"
    )
    (folder / "columns.json").write_text(str(schema), encoding="utf-8")
    copy_preprocessing(tables, folder)
