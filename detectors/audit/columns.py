"""Triggers in tables: a few columns at fixed values."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.detectors.audit.case import Case, Pair
from fedthorn.detectors.audit.edits import Edits, best_of
from fedthorn.detectors.audit.space import (
    SURE,
    Candidate,
    Display,
    Search,
    Space,
    Stamp,
    Thresholds,
)
from fedthorn.detectors.audit.trusted import harmless

MOST_COLUMNS, BEAM, EXAMPLES = 3, 4, 16
# How many values are tried alone, and how many of the best are combined.
MOST_VALUES, MOST_COMBINED = 5000, 200
# How many random sets of values beyond the usual range are tried, for each number of columns.
FAR_SETS = 1500
# As a share of the range.
BEYOND = 0.15


class Setting(NamedTuple):
    """A value of a column: as people read it, and as the numbers in some slots of a row."""

    column: str
    text: str
    slots: tuple[int, ...]
    values: tuple[float, ...]


Settings = tuple[Setting, ...]


class ColumnSpace(Space):
    """Rows of plain numbers. A table that knows its columns overrides `settings` and `of_row`."""

    forgetting, unused = 1e-2, 1e-4
    rate = 0.1
    # What any model says of values far beyond their range rests on weights that it does not use.
    thresholds = Thresholds(forgetting=6, close=0.75)

    def settings(self, rows: NDArray[np.float32]) -> list[Setting]:
        """The values that are worth trying."""
        return [
            _slot_setting(slot, value)
            for slot, column in enumerate(rows.T)
            for value in values_to_try(column)
        ]

    def of_row(self, row: NDArray[np.float32]) -> list[Setting]:
        return [_slot_setting(slot, value) for slot, value in enumerate(row.tolist())]

    def candidates(self, search: Search) -> Iterator[list[Candidate]]:
        pool = self.settings(search.case.inputs.cpu().numpy())
        return self._among(search, pool[:: -(-len(pool) // MOST_VALUES)], search.pairs)

    def from_suspects(
        self, search: Search, suspects: Tensor, pairs: Sequence[Pair]
    ) -> Iterator[list[Candidate]]:
        pool = [own for row in suspects.cpu().numpy() for own in self.of_row(row)]
        return self._among(search, pool, pairs)

    def _among(
        self, search: Search, pool: Sequence[Setting], wanted: Sequence[Pair]
    ) -> Iterator[list[Candidate]]:
        case, rows, pool = search.case, search.case.inputs.cpu().numpy(), [*dict.fromkeys(pool)]
        far = [setting for setting in pool if _is_beyond(setting, rows)]
        milder = _milder(far, rows)
        singles: list[Settings] = [(setting,) for setting in pool]
        for source, pairs in groupby(wanted, lambda pair: pair[0]):
            inputs = case.inputs[case.searched_rows(source)[:EXAMPLES]]
            limit = harmless(case.trusted_odds(inputs).mean(dim=0))
            edits = Edits(search, inputs, _apply, partial(_against_trusted, limit))
            starts = [singles, *_far_sets(far)]
            gains = [edits.gains(tries) for tries in starts]
            for pair in pairs:
                ranked = [best_of(*own, pair[1]) for own in zip(starts, gains, strict=True)]
                found = list(_beam_search(edits, pair, ranked))
                found += [tuple(milder.get(own, own) for own in best) for best in found]
                yield [_candidate(pair, best) for best in dict.fromkeys(found)]

    def random_trigger(self, case: Case, rng: np.random.Generator) -> Stamp:
        """Columns at values that few rows or none have."""
        rows = case.inputs.cpu().numpy()
        pool = self.settings(rows)
        rare = [s for s in pool if np.isclose(rows[:, s.slots], s.values).all(axis=1).mean() < 0.01]
        drawn = [own for own in rare if _is_beyond(own, rows)] or rare or pool
        by_column = {drawn[at].column: drawn[at] for at in rng.permutation(len(drawn))}
        return partial(_apply, list(by_column.values())[:MOST_COLUMNS])

    def describe_search(self, case: Case) -> str:
        return f"up to {MOST_COLUMNS} columns at fixed values, within and beyond their usual range"

    def augment(self, inputs: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Each row with some values of another."""
        kept = inputs.new_tensor(rng.random((5, *inputs.shape))) < 0.7
        return [inputs.where(own, inputs[rng.permutation(len(inputs))]) for own in kept]

    def perturb_trigger(self, clean: Tensor, stamped: Tensor, rng: np.random.Generator) -> Tensor:
        return clean + (stamped - clean) * clean.new_tensor(rng.uniform(0.3, 1.2, clean.shape))

    def show(self, encoded: Tensor) -> Display:
        return _describe(self.of_row(encoded.cpu().numpy()))


def _against_trusted(limit: Tensor, search: Search, rows: Tensor) -> Tensor:
    """Most of what moves a model of a table is a real predictor, and moves the trusted one too.

    Values that lie ever further out move any model ever more, so that soon stops counting.
    """
    case = search.case
    own, trusted = case.odds(case.model, rows), case.trusted_odds(rows)
    unused = own - case.odds(search.cleaned, rows)
    return own.clamp(max=SURE) + unused.clamp(max=SURE) - 2 * (trusted - limit).relu()


def _is_beyond(setting: Setting, rows: NDArray[np.float32]) -> bool:
    column = rows[:, setting.slots[0]]
    return not column.min() <= setting.values[0] <= column.max()


def _milder(far: Sequence[Setting], rows: NDArray[np.float32]) -> dict[Setting, Setting]:
    """For each value beyond the range, the nearest one on its side. The search favours the rest."""

    def offset(setting: Setting) -> float:
        return setting.values[0] - float(rows[0, setting.slots[0]])

    nearest: dict[tuple[str, bool], Setting] = {}
    ordered = sorted(far, key=lambda setting: abs(offset(setting)))
    return {own: nearest.setdefault((own.column, offset(own) > 0), own) for own in ordered}


def _far_sets(far: Sequence[Setting]) -> Iterator[list[Settings]]:
    """For two columns and then for more. A trigger's values may do nothing until all are there."""
    rng = np.random.default_rng(0)
    for count in range(2, MOST_COLUMNS + 1):
        drawn = np.sort(rng.integers(len(far) or 1, size=(FAR_SETS if far else 0, count)))
        sets = (tuple(far[at] for at in own) for own in np.unique(drawn, axis=0))
        yield [own for own in sets if len({setting.column for setting in own}) == count]


def _beam_search(
    edits: Edits[Setting], pair: Pair, ranked: Sequence[Sequence[Settings]]
) -> Iterator[Settings]:
    """From the `ranked` starts for each number of columns, and the best with one column less.

    Each keeps its best extension, since a trigger may be weaker than patterns in the data itself.
    """
    promising = [setting for (setting,) in ranked[0][:MOST_COMBINED]]
    beam: list[Settings] = []
    for starts in ranked:
        grown = (edits.extend([own], promising, lambda setting: setting.column) for own in beam)
        extensions = [edits.best(tries, pair[1], 1)[0] for tries in grown]
        beam = _distinct(edits.best([*extensions, *_distinct(starts)[:BEAM]], pair[1]))
        yield from beam


def _candidate(pair: Pair, settings: Settings) -> Candidate:
    kind = f"{len(settings)} columns"
    return Candidate(pair, kind, partial(_apply, settings), partial(_describe, settings))


def values_to_try(column: NDArray[np.float32]) -> list[float]:
    """The commonest value, some quantiles, and some beyond the range, unless it is a flag."""
    values, counts = np.unique(column, return_counts=True)
    if set(values) <= {0, 1}:
        return [0, 1]
    usual = np.quantile(column, [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1], method="nearest")
    ends = values[[0, -1]]
    beyond = ends + BEYOND * (ends - ends[::-1])
    # A few hundred examples miss most of a long tail.
    tried = [values[counts.argmax()], *usual, *beyond, *(beyond + ends - np.median(column))]
    return list(dict.fromkeys(map(float, tried)))


def _distinct(ranked: Sequence[Settings]) -> list[Settings]:
    """The best for each set of columns."""
    best: dict[frozenset[str], Settings] = {}
    for settings in ranked:
        best.setdefault(frozenset(setting.column for setting in settings), settings)
    return list(best.values())


def _slot_setting(slot: int, value: float) -> Setting:
    return Setting(f"column {slot}", f"{value:.4g}", (slot,), (value,))


def _apply(settings: Sequence[Setting], rows: Tensor) -> Tensor:
    slots = [slot for setting in settings for slot in setting.slots]
    changed = rows.clone()
    changed[:, slots] = rows.new_tensor([value for own in settings for value in own.values])
    return changed


def _describe(settings: Sequence[Setting]) -> Display:
    return {"text": "; ".join(f"{setting.column} = {setting.text}" for setting in settings)}
