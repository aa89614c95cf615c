"""Which way each client pushed the model, kept within a budget so that an audit can name clients.

There is a file for each span of rounds. Spans merge as the run grows, and they end at the rounds
whose checkpoints are kept.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.runs.checkpoints import kept_rounds
from fedthorn.runs.formats import Arrays, DamagedError, read_arrays, reading, shape_in, write_arrays

# Sketches that are any narrower tell clients apart too poorly, so old spans go instead.
NARROWEST = 1 << 10

log = logging.getLogger("flwr")


@dataclass(frozen=True, eq=False)
class Span:
    """Rounds `first` to `last`, with a row for each client that sent a valid update in them.

    Attributes:
        sums: The sum of the count sketches of the client's updates, each at length 1.
        turns: How many updates that were.
        arrays: The names of the model's arrays, in the order in which they were sketched.
        key: The sketches' key.
    """

    first: int
    last: int
    clients: Sequence[str]
    sums: NDArray[np.float32]
    turns: NDArray[np.int64]
    arrays: Sequence[str]
    key: int

    @property
    def width(self) -> int:
        return int(self.sums.shape[1])

    def at_most(self, width: int) -> Self:
        return replace(self, sums=narrowed(self.sums, width)) if width < self.width else self


def narrowed(sketches: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """The sketches that a shorter ring would have given."""
    return np.asarray(sketches.reshape(*sketches.shape[:-1], -1, width).sum(axis=-2))


@dataclass(frozen=True)
class History:
    path: Path

    @classmethod
    def within(cls, private: Path) -> Self:
        return cls(private / "history")

    def spans(self, rounds: int) -> list[Span]:
        """The sound spans of a run's first rounds, oldest first."""
        found = (self._load(*span) for span in self._listed() if span[1] <= rounds)
        return list(filter(None, found))

    def add(self, span: Span, budget: float) -> None:
        """Store the newest round, merge what is due, and narrow everything to `budget` bytes."""
        self.path.mkdir(exist_ok=True)
        older = self._listed()
        if older:
            with suppress(DamagedError):
                span = span.at_most(shape_in(self._file(*older[-1]), "sums")[-1])
        for before, last in pairwise([0, *sorted(kept_rounds(span.last))]):
            if len(parts := [part for part in older if before < part[1] <= last]) > 1:
                self._merge(parts)
        self.save(span)
        width = span.width
        while sum(self._file(*part).stat().st_size for part in self._listed()) > budget:
            if (width := width // 2) < NARROWEST:
                self._file(*self._listed()[0]).unlink()
                continue
            for stored in filter(None, (self._load(*part) for part in self._listed())):
                self.save(stored.at_most(width))

    def rewind(self, rounds: int) -> None:
        """Drop later rounds, and what a merge that was cut short has left behind."""
        wanted = {self._file(*span) for span in self._listed() if span[1] <= rounds}
        for file in set(self.path.glob("rounds-*")) - wanted:
            file.unlink()

    def save(self, span: Span) -> None:
        """A byte for each value: that rounding is small beside a sketch's own noise."""
        sums, steps = np.empty(span.sums.shape, np.int8), np.empty((len(span.sums), 1), np.float32)
        for row, values in enumerate(span.sums):  # which then stay in the processor's cache
            steps[row] = np.abs(values).max(initial=1e-30) / 127
            sums[row] = np.rint(values / steps[row])
        arrays: Arrays = {"sums": sums, "steps": steps, "turns": span.turns}
        facts = {"clients": list(span.clients), "arrays": list(span.arrays), "key": span.key}
        file = self._file(span.first, span.last)
        write_arrays(file, "history", arrays, facts)

    def save_start(self, model: Arrays) -> None:
        """For a run whose first model cannot be built again from its settings."""
        self.path.mkdir(exist_ok=True)
        write_arrays(self.path / "start.safetensors", "history", model, {})

    def start(self) -> Arrays | None:
        with suppress(DamagedError):
            return read_arrays(self.path / "start.safetensors", "history")[0]
        return None

    def _file(self, first: int, last: int) -> Path:
        return self.path / f"rounds-{first}-{last}.safetensors"

    def _listed(self) -> list[tuple[int, int]]:
        named = (file.stem.split("-")[1:] for file in self.path.glob("rounds-*-*.safetensors"))
        found = [(int(n[0]), int(n[1])) for n in named if "".join(n).isdecimal() and all(n)]
        spans: list[tuple[int, int]] = []
        for first, last in sorted(found, key=lambda span: (span[0], -span[1])):
            if not spans or first > spans[-1][1]:
                spans.append((first, last))
        return spans

    def _load(self, first: int, last: int) -> Span | None:
        """A run needs no history to go on, so a damaged file is only a gap in it."""
        file = self._file(first, last)
        try:
            arrays, facts = read_arrays(file, "history")
            with reading(file):
                sums, turns = arrays["sums"] * arrays["steps"], arrays["turns"]
                return Span(
                    first, last, facts["clients"], sums, turns, facts["arrays"], facts["key"]
                )
        except DamagedError as error:
            log.warning("%s The history goes without those rounds.", error)
            return None

    def _merge(self, parts: Sequence[tuple[int, int]]) -> None:
        if spans := list(filter(None, (self._load(*part) for part in parts))):
            self.save(replace(joined(spans), first=parts[0][0], last=parts[-1][1]))
        for part in parts:
            self._file(*part).unlink()


def joined(spans: Sequence[Span]) -> Span:
    """Sketches add up only if they are of the same arrays, under the same key."""
    newest = spans[-1]
    spans = [s for s in spans if (s.key, list(s.arrays)) == (newest.key, list(newest.arrays))]
    names = sorted({client for span in spans for client in span.clients})
    place, width = {name: row for row, name in enumerate(names)}, min(s.width for s in spans)
    sums, turns = np.zeros((len(names), width), np.float32), np.zeros(len(names), np.int64)
    for span in spans:
        rows = [place[client] for client in span.clients]
        for row, values in zip(rows, span.at_most(width).sums, strict=True):
            sums[row] += values
        turns[rows] += span.turns
    return replace(newest, first=spans[0].first, clients=names, sums=sums, turns=turns)
