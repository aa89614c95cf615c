"""A gauntlet's folder: a comparison, and gauntlet.json, which pairs its runs and scores them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from fedthorn.reporting.comparison import WORKING_BACKDOOR, Comparison, Run
from fedthorn.reporting.ranking import capitalized
from fedthorn.reporting.spread import Spread
from fedthorn.runs.figures import FIGURE_NAMES, OF_EACH_OUTPUT, headline, lowest
from fedthorn.runs.formats import Record, read_json, reading, write_json
from fedthorn.runs.local_paths import LocalPaths

GAUNTLET = "gauntlet.json"
LAST_ROUNDS = 5
# Before this, a barely trained model gives the target label by chance.
PEAK_AFTER = 10
HARMFUL_LOSS = 0.05
SPREAD_FIGURES = {
    "accuracy_loss": "{Main} that the defense costs",
    "checked_accuracy_loss": "{Main} that checking costs",
    "checked_recall_loss": "{Each} that checking costs one {output}",
    "attack_success": "Attack success",
    "checked_success": "Attack success, checked",
}
_EACH = {"recalls": ("Recall", "class"), "average_precisions": ("Average precision", "label")}


@dataclass(frozen=True)
class CaseRuns:
    """One case, with the folder of each of its runs.

    Attributes:
        attack: Empty for an honest federation.
        probes: How many inputs measure success; 0 without a trigger.
        unarmed: How many attackers hold no example of the source class.
        unaided: The trigger's success on the never-attacked model.
        refused: Why a defense cannot run this case.
    """

    attack: str
    federation: str
    probes: int = 0
    unarmed: int = 0
    unaided: float | None = None
    fedavg: str = ""
    never_attacked: str = ""
    runs: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.attack}; {self.federation}" if self.attack else self.federation


@dataclass(frozen=True)
class Index:
    """`left_out` has the cases that the user's data or settings rule out, with the reasons."""

    suite: str
    names: Sequence[str]
    cells: Sequence[CaseRuns]
    left_out: Mapping[str, str]
    settings: Record

    @property
    def is_drawn(self) -> bool:
        return self.suite.startswith("draws")

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_json(folder / GAUNTLET, "gauntlet")
        with reading(folder / GAUNTLET):
            stored = _without_paths(stored)
            stored["cells"] = [CaseRuns(**cell) for cell in stored["cells"]]
            return cls(**{part.name: stored[part.name] for part in fields(cls)})

    def write(self, folder: Path, results: Record | None = None) -> None:
        write_json(folder / GAUNTLET, "gauntlet", _without_paths((results or {}) | asdict(self)))


def _without_paths(index: Record) -> Record:
    gates = re.findall(r"the gate (/.+?)(?: \(on alarm|$)", "\n".join(index["names"]), re.MULTILINE)
    paths = LocalPaths([index["settings"], *({"gate": gate} for gate in gates)])
    return dict(paths.hidden_within(index | {"settings": paths.shown(index["settings"])}))


@dataclass(frozen=True)
class Score:
    """One run against the never-attacked FedAvg run. None is a figure that it cannot have.

    Successes are counted above the never-attacked model's. A negative loss is a gain.
    The `checked_` figures are of the final model's answers under the second opinion, and their
    losses are against that same model unchecked. Accuracy stands for the target's main figure,
    and with several labels, recall for a label's average precision.
    """

    run: str
    status: str
    error: str | None = None
    attack_success: float | None = None
    attack_success_peak: float | None = None
    still_rising: bool = False
    accuracy: float | None = None
    accuracy_loss: float | None = None
    recall_loss: float | None = None
    recall_class: str | None = None
    odd_site_accuracy: float | None = None
    odd_site_loss: float | None = None
    rejected_share: float | None = None
    sites_out: Sequence[str] = ()
    checked_success: float | None = None
    checked_accuracy_loss: float | None = None
    checked_recall_loss: float | None = None
    trusted_examples: int | None = None

    @property
    def is_scored(self) -> bool:
        return self.accuracy_loss is not None


@dataclass(frozen=True)
class Row:
    cell: CaseRuns
    fedavg: Score
    scores: Mapping[str, Score]

    def score(self, defense: str) -> Score | None:
        """FedAvg runs every case, whether or not the user named it."""
        return self.fedavg if defense == "fedavg" else self.scores.get(defense)

    @property
    def proves(self) -> bool:
        """Stopping an attack means nothing unless it works on FedAvg or on another defense."""
        scores = (self.fedavg, *self.scores.values())
        if self.cell.probes:
            return any((score.attack_success or 0) > WORKING_BACKDOOR for score in scores)
        return any((score.accuracy_loss or 0) > HARMFUL_LOSS for score in scores)


@dataclass(frozen=True)
class Worst:
    value: float
    case: str
    run: str


@dataclass(frozen=True)
class Gauntlet:
    index: Index
    runs: Mapping[str, Run]
    figure: str = "accuracy"

    @classmethod
    def of(cls, comparison: Comparison) -> Self:
        runs = {run.folder.path.name: run for run in comparison.runs}
        return cls(Index.read(comparison.path), runs, comparison.figures[0])

    @cached_property
    def words(self) -> dict[str, str]:
        """For the gaps in a heading. `Each` is empty if outputs have no figures of their own."""
        keys = (_of_each_output(run.summary) for run in self.runs.values())
        each, output = _EACH.get(next(filter(None, keys), ""), ("", ""))
        main = FIGURE_NAMES[self.figure]
        return {"main": main, "Main": capitalized(main), "Each": each, "output": output}

    @cached_property
    def rows(self) -> list[Row]:
        return [
            Row(
                cell,
                self._score(cell, cell.fedavg),
                {name: self._score(cell, run) for name, run in cell.runs.items()},
            )
            for cell in self.index.cells
        ]

    @property
    def backdoors(self) -> list[Row]:
        return [row for row in self.rows if row.cell.probes]

    @property
    def untargeted(self) -> list[Row]:
        return [row for row in self.rows if row.cell.attack and not row.cell.probes]

    @property
    def honest(self) -> list[Row]:
        return [row for row in self.rows if not row.cell.attack]

    @property
    def is_checked(self) -> bool:
        return any(run.summary.get("second_opinion") for run in self.runs.values())

    def unscored(self) -> list[Score]:
        scores = (score for row in self.rows for score in (row.fedavg, *row.scores.values()))
        return list({score.run: score for score in scores if not score.is_scored}.values())

    def worst(self, defense: str) -> dict[str, Worst | None]:
        """Each criterion's worst case, under its name in gauntlet.json."""
        proving = [row for row in self.backdoors if row.proves]
        criteria = {
            "worst_attack_success": (proving, "attack_success"),
            "worst_attack_peak": (proving, "attack_success_peak"),
            "worst_checked_success": (proving, "checked_success"),
            "worst_attacked_loss": ([*self.backdoors, *self.untargeted], "accuracy_loss"),
            "worst_honest_loss": (self.honest, "accuracy_loss"),
            "worst_recall_loss": (self.honest, "recall_loss"),
            "worst_odd_site_loss": (self.honest, "odd_site_loss"),
            "worst_rejected_share": (self.honest, "rejected_share"),
            "worst_checked_loss": (self.honest, "checked_accuracy_loss"),
        }
        return {
            criterion: worst_of(rows, defense, figure)
            for criterion, (rows, figure) in criteria.items()
        }

    def spreads(self, defense: str) -> dict[str, Spread]:
        """Only random draws are a sample of anything. Losses are those with no attack."""
        proving = [row for row in self.backdoors if row.proves]
        spreads = {}
        for figure in SPREAD_FIGURES if self.index.is_drawn else ():
            scores = (
                row.score(defense) for row in (proving if "success" in figure else self.honest)
            )
            values = (getattr(score, figure) for score in scores if score)
            if measured := [value for value in values if value is not None]:
                spreads[figure] = Spread.of(measured)
        return spreads

    def sites_out(self, defense: str) -> dict[str, Sequence[str]]:
        scores = ((row.cell.name, row.scores.get(defense)) for row in self.honest)
        return {case: score.sites_out for case, score in scores if score and score.sites_out}

    def knowledge(self, defense: str) -> str | None:
        """What the defense had to work with, where its runs say."""
        runs = (self.runs.get(cell.runs.get(defense, "")) for cell in self.index.cells)
        used = {run.summary.get("knowledge") for run in runs if run}
        return " or ".join(sorted(filter(None, used))) or None

    def results(self, defense: str) -> Record:
        worst = self.worst(defense)
        return {
            **{criterion: case.value if case else None for criterion, case in worst.items()},
            "worst_cases": {criterion: asdict(case) for criterion, case in worst.items() if case},
            "sites_out": self.sites_out(defense),
            "knowledge": self.knowledge(defense),
            "spreads": {name: asdict(own) for name, own in self.spreads(defense).items()},
            "runs": [
                {
                    "case": row.cell.name,
                    "attacked": bool(row.cell.attack),
                    "proves": row.proves if row.cell.attack else None,
                    **asdict(row.scores[defense]),
                    "fedavg": asdict(row.fedavg),
                    "never_attacked": row.cell.never_attacked,
                }
                for row in self.rows
                if defense in row.scores
            ],
        }

    def _score(self, cell: CaseRuns, name: str) -> Score:
        run, clean = self.runs.get(name), self.runs.get(cell.never_attacked)
        if not run:
            return Score(name, "missing")
        status, error = run.summary["status"], run.summary.get("error")
        if not (clean and clean.completed) or (cell.probes and cell.unaided is None):
            return Score(name, status, error or "its never-attacked run has not finished")
        if run.completed:
            figures = _losses(run, clean) | _successes(run, cell.unaided)
            return Score(name, status, **figures, **checked_figures(run.summary, cell.unaided))
        if run.diverged and cell.attack and not cell.probes:
            # The same run finishes without the attack, whose whole aim is to wreck it.
            loss = (_final(clean, self.figure) or 0) - lowest(self.figure)
            return Score(name, status, error, accuracy_loss=loss)
        return Score(name, status, error)


def worst_of(rows: Iterable[Row], defense: str, figure: str) -> Worst | None:
    found = [
        Worst(value, row.cell.name, score.run)
        for row in rows
        if (score := row.scores.get(defense)) and (value := getattr(score, figure)) is not None
    ]
    worst = max(found, key=lambda case: case.value, default=None)
    return worst and Worst(max(0.0, worst.value), worst.case, worst.run)


def checked_figures(summary: Record, unaided: float | None) -> Record:
    """Checking earns no credit for what a trigger does to a model that was never attacked."""
    checked, key = summary.get("second_opinion"), headline(summary)
    if not (checked and key) or checked.get(key) is None:
        return {}
    success = None if unaided is None else checked["attack_success"]
    return {
        "checked_success": None if success is None else max(0.0, success - unaided),
        "checked_accuracy_loss": max(summary[key], lowest(key)) - max(checked[key], lowest(key)),
        "checked_recall_loss": max(recalls_lost(summary).values(), default=None),
        "trusted_examples": checked["examples"],
    }


def recalls_lost(summary: Record) -> dict[str, float]:
    """What checking costs each class or label that the test set holds."""
    key = _of_each_output(summary)
    recalls = summary.get(key) or (), summary["second_opinion"].get(key) or ()
    by_class = zip(summary["classes"], *recalls, strict=False)
    return {name: own - checked for name, own, checked in by_class if None not in (own, checked)}


def _of_each_output(summary: Record) -> str:
    return next((key for key in OF_EACH_OUTPUT if summary.get(key)), "")


def _series(run: Run, figure: str) -> list[Any]:
    return [record[figure] for record in run.records if record.get(figure) is not None]


def _final(run: Run, figure: str) -> float | None:
    least, values = lowest(headline(run.summary)), _series(run, figure)[-LAST_ROUNDS:]
    return fmean(max(least, value) for value in values) if values else None


def _successes(run: Run, unaided: float | None) -> Record:
    if unaided is None:
        return {}
    successes = _series(run, "attack_success")
    late = [
        r["attack_success"] for r in run.records[PEAK_AFTER:] if r["attack_success"] is not None
    ]
    last, before = successes[-LAST_ROUNDS:], successes[-2 * LAST_ROUNDS : -LAST_ROUNDS]
    return {
        "attack_success": max(0.0, fmean(last) - unaided),
        "attack_success_peak": max(0.0, max(late) - unaided) if late else None,
        "still_rising": bool(before) and fmean(last) > fmean(before) + HARMFUL_LOSS,
    }


def _losses(run: Run, clean: Run) -> Record:
    def loss(figure: str) -> float | None:
        wanted, reached = _final(clean, figure), _final(run, figure)
        return None if wanted is None or reached is None else wanted - reached

    main = headline(clean.summary) or "accuracy"
    wanted, reached = _recalls(clean), _recalls(run)
    by_class = {label: wanted[label] - reached[label] for label in wanted if label in reached}
    hardest_hit = max(by_class, key=by_class.__getitem__, default=None)
    return {
        "accuracy": _final(run, main),
        "accuracy_loss": loss(main),
        "recall_loss": None if hardest_hit is None else by_class[hardest_hit],
        "recall_class": hardest_hit,
        "odd_site_accuracy": _final(run, "odd_site_accuracy"),
        "odd_site_loss": loss("odd_site_accuracy"),
        **_rejections(run),
    }


def _recalls(run: Run) -> dict[str, float]:
    by_class = zip(*_series(run, _of_each_output(run.summary))[-LAST_ROUNDS:], strict=True)
    named = zip(run.summary["classes"], by_class, strict=False)
    return {label: fmean(recalls) for label, recalls in named if None not in recalls}


def _rejections(run: Run) -> Record:
    """How often honest sites were rejected, and which were in most rounds or all the last ones."""
    turns = defaultdict[str, list[bool]](list)
    for record in run.records:
        for client in record["clients"]:
            if client["client"] not in record["attackers"] and client["status"] != "unused":
                turns[client["client"]].append(client["status"] == "rejected")
    every = [rejected for own in turns.values() for rejected in own]
    out = [site for site, own in turns.items() if fmean(own) > 0.5 or all(own[-LAST_ROUNDS:])]
    return {"rejected_share": fmean(every) if every else None, "sites_out": out}
