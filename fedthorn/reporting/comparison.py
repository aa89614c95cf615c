"""A folder of runs: its index, its runs grouped over seeds, and results.csv."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Self

from fedthorn.config.schema import Config
from fedthorn.errors import InputError
from fedthorn.reporting.scoring import overall_score
from fedthorn.runs.files import write_text
from fedthorn.runs.folder import FREE_ON_RESUME, Record, RunFolder

FORMAT = 1
INDEX = "comparison.json"
FIGURES = (
    *("accuracy", "attack_success", "ops", "class_recall"),
    *("accuracy_last5", "attack_success_last5", "class_recall_last5", "attack_success_peak"),
    *("detection_precision", "detection_recall"),
)


def control_of(config: Config) -> Config:
    """The same run with no protection."""
    return config.model_copy(update={"defense": "fedavg", "gate": "off", "on_alarm": "exclude"})


def check_usable(folder: Path) -> None:
    ours = (folder / name for name in ("summary.json", "results.csv", "report.html"))
    if folder.is_file() or (not (folder / INDEX).is_file() and any(p.exists() for p in ours)):
        raise InputError(f"{folder} holds files that a comparison would overwrite.")


def write_index(folder: Path, keys: Sequence[str], runs: Mapping[str, Config]) -> None:
    index = {"format": FORMAT, "keys": keys, "runs": {n: c.to_dict() for n, c in runs.items()}}
    write_text(folder / INDEX, json.dumps(index, indent=1) + "\n")


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    config: Config
    summary: Record

    @property
    def completed(self) -> bool:
        return bool(self.summary["status"] == "completed")


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. Figures come from the completed ones."""

    runs: tuple[Run, ...]

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def settings(self) -> Record:
        return self.config.to_dict()

    def values(self, figure: str) -> list[float]:
        found = (run.summary.get(figure) for run in self.runs if run.completed)
        return [value for value in found if value is not None]

    def mean(self, figure: str) -> float | None:
        return fmean(values) if (values := self.values(figure)) else None

    def shown(self, figure: str) -> str:
        values = self.values(figure)
        if not values:
            return (
                "-" if any(run.completed for run in self.runs) else self.runs[0].summary["status"]
            )
        mean = f"{fmean(values):+.3f}" if figure == "ops" else f"{fmean(values):.3f}"
        return f"{mean} ± {stdev(values):.3f}" if len(values) > 1 else mean


@dataclass(frozen=True)
class Comparison:
    path: Path
    varied: tuple[str, ...]
    runs: tuple[Run, ...]

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            index = json.loads((path / INDEX).read_text(encoding="utf-8"))
            newer, keys, listed = index["format"] > FORMAT, index["keys"], index["runs"].items()
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot read {path / INDEX}: {error}") from None
        if newer:
            raise InputError(f"{path} was written by a newer fedthorn. Upgrade to open it.")
        runs = []
        for name, settings in listed:
            folder = RunFolder(path / Path(name).name)
            summary = folder.summary() if folder.holds_run else {"status": "missing"}
            runs.append(Run(folder, Config.checked(settings), summary))
        by_identity = {_identity(run.config): run for run in runs if run.completed}
        for run in by_identity.values():
            control = by_identity.get(_identity(control_of(run.config)))
            run.summary["ops"] = overall_score(run.summary, control.summary) if control else None
        return cls(path, tuple(keys), tuple(runs))

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that tell groups apart."""
        return tuple(key for key in self.varied if key != "seed") or ("defense",)

    @cached_property
    def groups(self) -> list[Group]:
        grouped: dict[object, list[Run]] = {}
        for run in self.runs:
            grouped.setdefault(_identity(run.config, "seed"), []).append(run)
        return [Group(tuple(runs)) for runs in grouped.values()]

    @cached_property
    def scenarios(self) -> list[list[Group]]:
        """Groups that face the same attack on the same data, and differ in their protection."""
        grouped: dict[object, list[Group]] = {}
        for group in self.groups:
            grouped.setdefault(_identity(control_of(group.config), "seed"), []).append(group)
        return list(grouped.values())

    def write_results(self) -> None:
        rows = (
            [
                *(run.config.to_dict()[key] for key in self.varied),
                *(run.summary.get(figure) if run.completed else None for figure in FIGURES),
                *(run.summary["status"], run.folder.path.name),
            ]
            for run in self.runs
        )
        write_csv(self.path / "results.csv", [*self.varied, *FIGURES, "status", "folder"], rows)


def _identity(config: Config, *ignored: str) -> tuple[object, ...]:
    skipped = {*FREE_ON_RESUME - {"rounds", "device", "quorum"}, *ignored}
    return tuple(value for key, value in config.to_dict().items() if key not in skipped)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in (header, *rows))
    write_text(path, text.getvalue())


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value
