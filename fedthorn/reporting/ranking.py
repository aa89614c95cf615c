"""A comparison's defenses, ranked by the most harm that any attack did under them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from fedthorn.reporting.comparison import (
    QUALITY,
    WORKING_BACKDOOR,
    Comparison,
    Group,
    deciding_figure,
)
from fedthorn.reporting.run_sentences import protection

REAL_ACCURACY_LOSS = 0.02


@dataclass(frozen=True)
class Harm:
    """One defense in one scenario: each seed's attack success, if any, and loss of accuracy."""

    successes: Sequence[float]
    losses: Sequence[float]

    @property
    def success(self) -> float:
        return fmean(self.successes or [0])

    @property
    def loss(self) -> float:
        return fmean(self.losses)

    @property
    def harm(self) -> float:
        """A defense gains nothing by wrecking the model along with its backdoor."""
        return max(self.success, self.loss)


@dataclass(frozen=True)
class Column:
    """An attacked scenario. `proves` is true if the attack did harm under any defense."""

    label: str
    proves: bool


@dataclass(frozen=True)
class Row:
    """A cell is None where a run has no result, and so the worst case is not known."""

    defense: str
    cells: Sequence[Harm | None]
    honest_loss: float | None

    @property
    def is_complete(self) -> bool:
        return all(self.cells)

    @property
    def harm(self) -> float | None:
        return _largest(cell.harm for cell in self.cells if cell)

    @property
    def worst_success(self) -> float | None:
        return _largest(cell.success for cell in self.cells if cell and cell.successes)

    @property
    def worst_loss(self) -> float | None:
        return _largest(cell.loss for cell in self.cells if cell)

    @property
    def worst_seed(self) -> float | None:
        return _largest(max([*cell.successes, *cell.losses]) for cell in self.cells if cell)


@dataclass(frozen=True)
class Ranking:
    """`has_baseline` if every loss of accuracy is counted from FedAvg with no attack.

    The `informed` defenses had more to go by than the clients' updates.
    """

    columns: Sequence[Column]
    rows: Sequence[Row]
    has_baseline: bool
    informed: Collection[str]
    figure_name: str = "accuracy"

    @classmethod
    def of(cls, comparison: Comparison) -> Self:
        columns, cells, honest = [], list[Mapping[str, Harm]](), defaultdict[str, list[float]](list)
        has_baseline = True
        for groups in comparison.scenarios:
            clean = comparison.unattacked(groups[0])
            has_baseline &= clean is not None
            baseline = _best(comparison.federation_of(groups[0]))
            baseline |= clean.by_seed(QUALITY) if clean else {}
            seeds = _seeds_that_count(groups)
            found = {protection(g.settings): _cell(g, baseline, seeds) for g in groups}
            scored = {name: cell for name, cell in found.items() if cell}
            if groups[0].is_attacked:
                harmed = any(cell.loss >= REAL_ACCURACY_LOSS for cell in scored.values())
                proves = bool(seeds) or (harmed and not _has_trigger(groups))
                columns.append(Column(_label(comparison, groups[0]), proves))
                cells.append(scored)
            else:
                for name, cell in scored.items():
                    honest[name].append(cell.loss)
        names = dict.fromkeys(protection(group.settings) for group in comparison.groups)
        rows = [Row(name, [c.get(name) for c in cells], _largest(honest[name])) for name in names]
        rows.sort(key=lambda row: (_sort_key(row), sum(cell.harm for cell in row.cells if cell)))
        informed = {
            protection(run.settings)
            for run in comparison.runs
            if run.summary.get("knowledge") not in (None, "none")
        }
        return cls(columns, rows, has_baseline, informed, comparison.figure_name)

    def rank(self, row: Row) -> int | None:
        ahead = sum(_sort_key(other) < _sort_key(row) for other in self.rows)
        return ahead + 1 if row.is_complete else None

    def worst_case(self, row: Row) -> str:
        pairs = zip(self.columns, row.cells, strict=True)
        return next((c.label for c, cell in pairs if cell and row.harm == cell.harm > 0), "")

    @property
    def headings(self) -> list[str]:
        return ["rank", "defense", "worst case", "in", "worst seed", "honest cost"]

    def shown(self, row: Row) -> list[str]:
        """A row's text under the `headings`."""
        harm, seed, cost = map(figure, (row.harm, row.worst_seed, row.honest_loss))
        return [str(self.rank(row) or "-"), self.name(row), harm, self.worst_case(row), seed, cost]

    def name(self, row: Row) -> str:
        return row.defense + " †" * (row.defense in self.informed)

    def notes(self) -> list[str]:
        name = self.figure_name
        notes = [
            f"An attack's harm is its success or the {name} lost, whichever is larger, as a mean "
            "over seeds; success counts on those where the backdoor worked. The honest cost is the "
            f"most {name} lost where nobody attacks."
        ]
        if self.informed:
            notes.append(
                "† had reference examples or the clients' help; the others saw only updates."
            )
        if not self.has_baseline:
            notes.append(
                f"{capitalized(name)} is counted down from the best run here. To count it from an "
                "unattacked FedAvg, and see every honest cost, add attack=none and defense=fedavg."
            )
        if not all(row.is_complete for row in self.rows):
            notes.append("A defense that lacks a result has no rank, and may be worse than shown.")
        if ineffective := [column.label for column in self.columns if not column.proves]:
            notes.append(
                f"These did not work in any run, and prove nothing: {'; '.join(ineffective)}."
            )
        return notes


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:z.3f}"


def _sort_key(row: Row) -> tuple[bool, float]:
    return not row.is_complete, round(row.harm or 0, 3)


def _largest(values: Iterable[float]) -> float | None:
    return max(values, default=None)


def _best(groups: Iterable[Group]) -> dict[int, float]:
    """Each seed's highest accuracy, which is the last of them in this order."""
    return dict(sorted(pair for group in groups for pair in group.by_seed(QUALITY).items()))


def _has_trigger(groups: Iterable[Group]) -> bool:
    return any(group.values("attack_success") for group in groups)


def _seeds_that_count(groups: Sequence[Group]) -> set[int]:
    """Those on which the backdoor worked, under any defense."""
    tried = (group.by_seed(deciding_figure(group.config)).items() for group in groups)
    return {seed for pairs in tried for seed, success in pairs if success >= WORKING_BACKDOOR}


def _cell(group: Group, baseline: Mapping[int, float], seeds: Collection[int]) -> Harm | None:
    accuracies = group.accuracies()
    if len(accuracies.keys() & baseline.keys()) < len(group.runs):
        return None
    successes = group.by_seed(deciding_figure(group.config))
    return Harm(
        [success for seed, success in successes.items() if seed in seeds or not seeds],
        [baseline[seed] - accuracy for seed, accuracy in accuracies.items()],
    )


def _label(comparison: Comparison, group: Group) -> str:
    return comparison.label(group).removeprefix("attack=") or group.config.attack
