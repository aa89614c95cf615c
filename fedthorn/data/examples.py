"""The forms of data: as loaded, ready for a model, and new to a trained one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.lazy_array import taken
from fedthorn.errors import InputError, printable

Rows = NDArray[np.intp]
Shape = tuple[int, ...]
# What they hold depends on the target.
Labels = NDArray[Any]
Strata = NDArray[np.int64]
Embeddings = NDArray[np.float32]

NO_ID = 0
PADDING = -1
# In a row of tokens that holds more than the user's own text, these two enclose that text.
TEXT_START, TEXT_END = -2, -3


@dataclass(frozen=True, eq=False)
class Sites:
    """Which site each example comes from, as a position in `names`."""

    numbers: NDArray[np.int64]
    names: tuple[str, ...]


class GroupIds(NamedTuple):
    """`of_row` holds a digest of each row's value, the same in every file, or `NO_ID`."""

    column: str
    of_row: NDArray[np.uint64]


# From the setting `group-column` to whose each row is, or to None if each stands alone.
FindGroupIds = Callable[[str], GroupIds | None]


def no_group_ids(group_column: str) -> None:
    if group_column.lower() not in ("auto", "none"):
        raise InputError(
            f"This data has no column '{printable(group_column)}' for group-column. Beside your "
            "own images, a metadata.csv can hold one."
        )


@dataclass(frozen=True, eq=False)
class RawData:
    """A whole dataset: images, strings or rows. Its own test split, if any, comes last.

    Attributes:
        labels: As the target reads them, so a number is in the user's units.
        classes: What each of the model's outputs stands for.
        originals: For each example the first of its copies, if the task has found those itself.
        groups: For each example the first of its group of related rows, likewise.
        embed: Turns inputs into a few numbers each, in which near copies lie close together.
        version: What changes whenever the data does.
        notes: What users should know about how the data was read.
        spellings: The classes as the user's data writes them.
        responses: What a language model is to answer to each input.
    """

    inputs: NDArray[Any]
    labels: Labels
    classes: tuple[str, ...]
    test_rows: int = 0
    sites: Sites | None = None
    originals: Rows | None = None
    notes: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()
    groups: Rows | None = None
    group_ids: FindGroupIds = no_group_ids
    embed: Callable[[NDArray[Any]], Embeddings] = np.asarray
    has_columns: bool = False
    version: str = ""
    responses: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Examples:
    """Data that is ready for a model.

    Args:
        inputs: Images as uint8 (N, channels, height, width); token ids (N, tokens), padded with
            -1; or a table's rows as float32, with the scaled numbers before the categories' codes.
        labels: Each example's class number, as int64. For `target=number`, float32 in spreads
            from the centre. For `target=labels`, a row of float32 with 1 or 0 for each label.

    Example:
        >>> data = fedthorn.Examples(np.zeros((3, 2), np.float32), np.array([0, 1, 1]))
        >>> len(data.take(np.flatnonzero(data.labels == 1)))
        2
    """

    inputs: NDArray[Any]
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Rows) -> Self:
        return type(self)(taken(self.inputs, rows), self.labels[rows])


@dataclass(frozen=True, eq=False)
class NewInputs:
    """Encoded inputs with no labels. `names` are columns that tell them apart, such as "file"."""

    inputs: NDArray[Any]
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
