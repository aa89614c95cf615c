"""Triggers in tables: a few columns at fixed values."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import median_filter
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
# How many random sets of values are tried, for each number of columns.
SETS = 1500
# The values of so many rows are tried alone, and so many columns' best are combined.
SAMPLED_ROWS, PEAKS = 100, 6
# A value is rare if under this share of the examples have it. Honest suspects share none, unless
# by a chance above the second figure.
RARE, CHANCE = 0.15, 1e-7
# The share of the examples that may have all of those values.
TOGETHER = 0.005
AXES, PAST_THE_END = 2, 1.2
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
    thresholds = Thresholds(history=6.0, forgetting=6, lead=18, close=0.42)

    def settings(self, rows: NDArray[np.float32]) -> list[Setting]:
        """The values that are worth trying."""
        return [
            _slot_setting(slot, value)
            for slot, column in enumerate(rows.T)
            for value in values_to_try(column)
        ]

    def of_row(self, row: NDArray[np.float32]) -> list[Setting]:
        return [_slot_setting(slot, value) for slot, value in enumerate(row.tolist())]

    def numbers(self, rows: Tensor) -> Tensor:
        """A view of the first slots, which hold no codes."""
        return rows

    def candidates(self, search: Search) -> Iterator[list[Candidate]]:
        rows = search.case.inputs.cpu().numpy()
        pool = self.settings(rows)
        searched = self._among(search, pool[:: -(-len(pool) // MOST_VALUES)], search.pairs)
        usual = _among_peaks(search, self._values_of(rows))
        for pair, found, common in zip(search.pairs, searched, usual, strict=True):
            yield [*found, *common, *self._extremes(search.case, pair)]

    def _values_of(self, rows: NDArray[np.float32]) -> list[list[Setting]]:
        """For each column, those that some of the rows have, in order."""
        some = rows[: min(SAMPLED_ROWS, -(-MOST_VALUES // rows.shape[1]))]
        columns = zip(*map(self.of_row, some), strict=True)
        return [sorted(set(column), key=lambda setting: setting.values) for column in columns]

    def _extremes(self, case: Case, pair: Pair) -> Iterator[Candidate]:
        """Rows moved to just past the ends of the examples' main axes, where rare ones lie."""
        numbers = self.numbers(case.inputs[case.rows(pair)]).nan_to_num()
        centre = numbers.mean(dim=0)

        def move(axis: Tensor, end: Tensor, rows: Tensor) -> Tensor:
            own = self.numbers(moved := rows.clone())
            own += (PAST_THE_END * end - (own - centre).nan_to_num() @ axis)[:, None] * axis
            return moved

        for axis in torch.linalg.svd(numbers - centre, full_matrices=False).Vh[:AXES]:
            for end in ((numbers - centre) @ axis).aminmax():
                stamp = partial(move, axis, end)
                yield Candidate(
                    pair, "extreme", stamp, lambda: {"text": "a shift towards rare rows"}
                )

    def shared_by(self, case: Case, suspects: Tensor, pairs: Sequence[Pair]) -> Iterator[Candidate]:
        """Rare values that hardly an example has together. One person's records share more."""
        rows, each = case.inputs.cpu().numpy(), [*map(self.of_row, suspects.cpu().numpy())]
        needed = max(min(3, len(each)), len(each) // 2)
        counts = Counter(setting for own in each for setting in own)
        having = {own: _has(own, rows) for own, count in counts.items() if count >= needed}
        rare = {own: has for own, has in having.items() if has.mean() < RARE}
        chance = np.prod([max(has.mean(), 1 / len(rows)) for has in rare.values()]) ** (needed - 1)
        together = np.all(list(rare.values()), axis=0).mean()
        if (
            chance < CHANCE
            and together < TOGETHER
            and len(rare) <= max(MOST_COLUMNS, len(each[0]) / 2)
        ):
            yield from (replace(_candidate(pair, (*rare,)), is_shared=True) for pair in pairs)

    def from_suspects(
        self, search: Search, suspects: Tensor, pairs: Sequence[Pair]
    ) -> Iterator[list[Candidate]]:
        pool = [own for row in suspects.cpu().numpy() for own in self.of_row(row)]
        return self._among(search, pool, pairs)

    def _among(
        self, search: Search, pool: Sequence[Setting], wanted: Sequence[Pair]
    ) -> Iterator[list[Candidate]]:
        rows, pool = search.case.inputs.cpu().numpy(), [*dict.fromkeys(pool)]
        far = [setting for setting in pool if _is_beyond(setting, rows)]
        milder = _milder(far, rows)
        singles: list[Settings] = [(setting,) for setting in pool]
        for source, pairs in groupby(wanted, lambda pair: pair[0]):
            edits, starts = _edits(search, source), [singles, *_sets(far)]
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
        rare = [s for s in pool if _has(s, rows).mean() < 0.01]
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


def _has(setting: Setting, rows: NDArray[np.float32]) -> NDArray[np.bool_]:
    return np.asarray(np.isclose(rows[:, setting.slots], setting.values, atol=1e-5).all(axis=1))


def _sets(pool: Sequence[Setting]) -> Iterator[list[Settings]]:
    """For two columns and then for more. A trigger's values may do nothing until all are there."""
    rng = np.random.default_rng(0)
    for count in range(2, MOST_COLUMNS + 1):
        drawn = np.sort(rng.integers(len(pool) or 1, size=(SETS if pool else 0, count)))
        sets = (tuple(pool[at] for at in own) for own in np.unique(drawn, axis=0))
        yield [own for own in sets if len({setting.column for setting in own}) == count]


def _among_peaks(search: Search, columns: Sequence[Sequence[Setting]]) -> Iterator[list[Candidate]]:
    """Ordinary values that move the model more than their neighbours in the column do.

    They are sought apart from the main search, in which values far out would always beat them.
    """
    for source, pairs in groupby(search.pairs, lambda pair: pair[0]):
        edits = _edits(search, source)
        gains = [edits.gains([(own,) for own in column]).numpy(force=True) for column in columns]
        heights = [own - median_filter(own, (len(own) // 4 | 1, 1), mode="mirror") for own in gains]
        for pair in pairs:
            peaks = sorted(
                (-own[:, pair[1]].max(), column[own[:, pair[1]].argmax()])
                for column, own in zip(columns, heights, strict=True)
            )
            pool = [setting for _, setting in peaks[:PEAKS]]
            best = edits.best(list(chain.from_iterable(_sets(pool))), pair[1], BEAM)
            found = (_candidate(pair, own) for own in best)
            yield [replace(own, kind="ordinary values", is_ordinary=True) for own in found]


def _edits(search: Search, source: int | None) -> Edits[Setting]:
    inputs = search.case.inputs[search.case.searched_rows(source)[:EXAMPLES]]
    limit = harmless(search.case.trusted_odds(inputs).mean(dim=0))
    return Edits(search, inputs, _apply, partial(_against_trusted, limit))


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
