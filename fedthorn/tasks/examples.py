"""The forms of data: as loaded, ready for a model, and new to a trained one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.tasks.stored import taken

Rows = NDArray[np.intp]
Shape = tuple[int, ...]

PADDING = -1
# In a row of tokens that holds more than the user's own text, these two enclose that text.
TEXT_START, TEXT_END = -2, -3


@dataclass(frozen=True, eq=False)
class Groups:
    """Which site each example comes from, as a position in `names`."""

    numbers: NDArray[np.int64]
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """A whole dataset: images, strings or rows. Its own test split, if any, comes last.

    Attributes:
        originals: For each example the first of its copies, if the task has found those itself.
        notes: What users should know about how the data was read.
        spellings: The classes as the user's data writes them.
    """

    inputs: NDArray[Any]
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    test_rows: int = 0
    groups: Groups | None = None
    originals: Rows | None = None
    notes: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Examples:
    """Images as uint8 (N, channels, height, width), token ids padded with -1, or float32 rows."""

    inputs: NDArray[Any]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Rows) -> Self:
        return type(self)(taken(self.inputs, rows), self.labels[rows])


@dataclass(frozen=True, eq=False)
class NewInputs:
    """Encoded inputs with no labels. `names` are columns that tell them apart, such as "file"."""

    inputs: NDArray[Any]
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
