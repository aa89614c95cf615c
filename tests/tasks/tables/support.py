import runpy

import numpy as np

from fedthorn.tasks.catalog import task_of
from tests.support import ROOT, config

patients = runpy.run_path(ROOT / "examples/hospitals.py")["patients"]


def saved(path, frame, **how):
    frame.to_csv(path, index=False, **how)
    return path


def loaded(path, **settings):
    """The data, and its columns by name."""
    run = config(**{"dataset": str(path), "label_column": "outcome"} | settings)
    schema = task_of(run).inputs.table().schema
    return task_of(run).reader.load(), {column.key: column for column in schema.columns}


def is_among(model, frame, examples):
    """Which rows are among the examples. A run sorts its table, so positions do not tell."""
    wanted = {row.tobytes() for row in examples.inputs}
    batches = (batch.numpy() for _, batch in model.encoded(frame, model.task.config))
    return np.array([row.tobytes() in wanted for batch in batches for row in batch])
