"""A set of labelled images, before any of them is read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fedthorn.data.cache import key_of, versions
from fedthorn.data.examples import FindGroupIds, Sites, no_group_ids
from fedthorn.data.readers.images.pixels import File
from fedthorn.data.targets import labels
from fedthorn.data.targets.target import Labelled


@dataclass(frozen=True, eq=False)
class Listing:
    """The rows of the data's own test split, if any, come last.

    Attributes:
        labels: Each row's `sort_key`, which for a class is its tidy label.
        read: The labels as a target has read them from a table.
        file: A row's image.
        origins: The files from which all this is read.
        written: The labels as the data writes them.
        selection: Which part of those files it is.
    """

    labels: Sequence[str]
    test_rows: int
    file: Callable[[int], File]
    origins: Sequence[Path]
    written: Sequence[str]
    selection: Sequence[object] = ()
    group_ids: FindGroupIds = no_group_ids
    sites: Sites | None = None
    read: Labelled | None = None

    @cached_property
    def found(self) -> Labelled:
        if self.read:
            return self.read
        return Labelled(*labels.number(self.labels, self.written), np.ones(len(self.labels), bool))

    @property
    def files(self) -> Iterable[File]:
        return map(self.file, range(len(self.labels)))

    @cached_property
    def version(self) -> str:
        return key_of([*self.selection, *versions(self.origins)])
