"""A folder of runs: its index, its runs grouped over seeds, and results.csv."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from statistics import fmean, stdev
from typing import Self

from fedthorn.config.schema import Config, Mark
from fedthorn.config.specs import Spec
from fedthorn.errors import DIVERGED, InputError, RunError
from fedthorn.runs import migrations
from fedthorn.runs.figures import FIGURE_NAMES, headline, lowest, overall_score, quality, summarise
from fedthorn.runs.files import write_text
from fedthorn.runs.folder import REPORT, SUMMARY, RunFolder
from fedthorn.runs.formats import FORMATS, DamagedError, Record, read_json, reading, write_json
from fedthorn.runs.local_paths import LocalPaths
from fedthorn.runs.opinions import why_unchecked
from fedthorn.runs.spreadsheet import cell

INDEX = "comparison.json"
# The second opinion's figures, by their names here and in its own part of the summary.
CHECKED = {
    "checked_accuracy": "accuracy",
    "checked_attack_success": "attack_success",
    "best_attack_success": "best_attack_success",
    "overruled": "overruled",
}
FIGURES = (
    *("accuracy", "attack_success", "ops", "class_recall"),
    *("accuracy_last5", "attack_success_last5", "class_recall_last5", "attack_success_peak"),
    *("detection_precision", "detection_recall", "worked_on_fedavg", "knowledge"),
    *("attack_success_at_stop", "lifespan", "outlived_run"),
    *CHECKED,
)
# Those of other targets than plain classes. results.csv has the ones that some run has.
_OTHERS = ("balanced_accuracy", "average_precision", "f1", "r2", "mae")
_OTHER_FIGURES = (*_OTHERS, *(f"checked_{key}" for key in _OTHERS))
# In a run's summary, its main figure: accuracy, or whatever takes its place for the run's target.
QUALITY = "quality"
# What a table shows of each group beside that figure, and its heading.
_COLUMNS = {
    "attack_success": "attack success",
    "attack_success_peak": "peak",
    "ops": "OPS",
}
# The keys that make up a run's protection, with the values that turn it off.
UNPROTECTED = {"defense": "fedavg", "gate": "off", "on-alarm": "exclude"}
_ABOUT_THE_ATTACK = ("attack", "trigger", "malicious-fraction", "poison-rate")
WORKING_BACKDOOR = 0.5


def control_of(config: Config) -> Config:
    """The same run with no protection."""
    return config.model_copy(update={k.replace("-", "_"): v for k, v in UNPROTECTED.items()})


def deciding_figure(config: Config) -> str:
    """The figure that says whether the attack worked.

    It is the peak for an attack that starts late, the success at its end for one that ends early,
    and otherwise the final success.
    """
    if (_round_of("start", config) or 1) > 1:
        return "attack_success_peak"
    ends_early = (_round_of("end", config) or config.rounds) < config.rounds
    return "attack_success_at_stop" if ends_early else "attack_success"


def check_usable(folder: Path) -> None:
    RunFolder(folder).check_links()
    has_other_files = (folder / SUMMARY).exists()
    if not (folder / INDEX).is_file() and not stored_runs(folder):
        has_other_files |= any((folder / name).exists() for name in ("results.csv", REPORT))
    if folder.is_file() or has_other_files:
        raise InputError(f"{folder} holds files that a comparison would overwrite.")


def stored_runs(folder: Path) -> list[RunFolder]:
    runs = map(RunFolder, sorted(folder.iterdir()) if folder.is_dir() else ())
    return [run for run in runs if run.holds_run]


def read_index(folder: Path) -> Record:
    index = read_json(folder / INDEX, "comparison")
    with reading(folder / INDEX):
        return migrations.upgraded_index(index)


def history(folder: Path | None) -> Record:
    """The fields that a new index keeps from the old one. Without a sound one, the runs give them.

    They are the format that the comparison began in, and the fingerprints of the user's files for
    runs that recorded none.
    """
    if folder:
        with suppress(DamagedError):
            return {key: read_index(folder)[key] for key in ("first_format", "content")}
    formats = [FORMATS["comparison"]]
    for run in stored_runs(folder) if folder else ():
        with suppress(DamagedError):
            formats.append(run.summary()["first_format"])
    return {"first_format": min(formats), "content": {}}


def write_index(
    folder: Path, keys: Sequence[str], runs: Mapping[str, Config], content: Record | None = None
) -> None:
    index = history(folder)
    index |= {"keys": keys, "runs": {name: config.to_dict() for name, config in runs.items()}}
    index["content"] |= content or {}
    write_json(folder / INDEX, "comparison", index)


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    config: Config
    summary: Record

    @property
    def completed(self) -> bool:
        return bool(self.summary["status"] == "completed")

    @property
    def diverged(self) -> bool:
        return self.summary["status"] == "failed" and DIVERGED in self.summary["error"]

    @cached_property
    def settings(self) -> Record:
        return self.config.to_dict()

    @property
    def is_control(self) -> bool:
        return self.config == control_of(self.config)

    @cached_property
    def records(self) -> list[Record]:
        return self.folder.records()


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. Figures come from the completed ones."""

    runs: tuple[Run, ...]

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def settings(self) -> Record:
        return self.runs[0].settings

    @property
    def is_attacked(self) -> bool:
        return Spec.parse(self.config.attack).name != "none" and self.config.malicious_fraction > 0

    @property
    def is_control(self) -> bool:
        return self.runs[0].is_control

    def by_seed(self, figure: str) -> dict[int, float]:
        found = {run.config.seed: run.summary.get(figure) for run in self.runs if run.completed}
        return {seed: value for seed, value in found.items() if value is not None}

    @property
    def diverged_runs(self) -> list[Run]:
        return [run for run in self.runs if run.diverged and self.is_attacked]

    def accuracies(self) -> dict[int, float]:
        """The main figure, by seed. A run that diverged under attack has lost all of it."""
        wrecked = {run.config.seed: run.summary["lowest"] for run in self.diverged_runs}
        return self.by_seed(QUALITY) | wrecked

    def values(self, figure: str) -> list[float]:
        """OPS ranks defenses, so it comes from the seeds on which the attack worked, if any."""
        found, worked = self.by_seed(figure), self.by_seed("worked_on_fedavg")
        if figure == "ops" and any(worked.values()):
            return [value for seed, value in found.items() if worked[seed]]
        return list(found.values())

    def shown(self, figure: str) -> str:
        values = self.values(figure)
        if not values:
            status = "diverged" if self.runs[0].diverged else self.runs[0].summary["status"]
            return "-" if any(run.completed for run in self.runs) else status
        digits = int(len(values) > 1) if figure == "lifespan" else 3
        mean = f"{fmean(values):{'+' * (figure == 'ops')}.{digits}f}"
        if figure == "lifespan" and any(self.values("outlived_run")):
            mean = f"≥ {mean}"
        elif len(values) > 1:
            mean += f" ± {stdev(values):.{digits}f}"
        finished = sum(run.completed for run in self.runs)
        return mean if finished == len(self.runs) else f"{mean} ({finished} of {len(self.runs)})"


@dataclass(frozen=True)
class Comparison:
    path: Path
    varied: tuple[str, ...]
    runs: tuple[Run, ...]
    paths: LocalPaths

    @classmethod
    def load(cls, path: Path) -> Self:
        """For showing: its configs name files without the folders that they lie in."""
        index, runs = read_index(path), []
        paths = LocalPaths(index["runs"].values(), path)
        for name, settings in index["runs"].items():
            folder = RunFolder(path / Path(name).name)
            config = Config.checked(paths.shown(settings))
            if "error" in (summary := _summary(folder, config)):
                summary["error"] = paths.hidden_in(summary["error"])
            runs.append(Run(folder, config, summary))
        keys = tuple(index["keys"])
        by_identity = {_identity(run.config, keys): run for run in runs if run.completed}
        for run in by_identity.values():
            if control := by_identity.get(_identity(control_of(run.config), keys)):
                run.summary["ops"] = overall_score(run.summary, control.summary)
                if (success := control.summary.get(deciding_figure(run.config))) is not None:
                    run.summary["worked_on_fedavg"] = success >= WORKING_BACKDOOR
        comparison = cls(path, keys, tuple(runs), paths)
        for run in runs:
            run.summary["lowest"] = lowest(headline(run.summary) or comparison.figures[0])
        return comparison

    @cached_property
    def figures(self) -> list[str]:
        """The runs' main figures. There are several only if their targets differ."""
        found = filter(None, (headline(run.summary) for run in self.runs))
        return list(dict.fromkeys(found)) or ["accuracy"]

    @property
    def figure_name(self) -> str:
        return " or ".join(FIGURE_NAMES[key] for key in self.figures)

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that tell groups apart."""
        return tuple(key for key in self.varied if key != "seed") or ("defense",)

    @property
    def columns(self) -> dict[str, str]:
        main = {key: FIGURE_NAMES[key] for key in self.figures}
        optional = {
            "lifespan": "lifespan",
            **{f"checked_{key}": f"checked {name}" for key, name in main.items()},
            "checked_attack_success": "checked success",
        }
        columns = main | _COLUMNS | {key: optional[key] for key in optional if self._has(key)}
        return {k: v for k, v in columns.items() if k != "ops" or not all(map(lowest, main))}

    def _has(self, figure: str) -> bool:
        return any(run.summary.get(figure) is not None for run in self.runs)

    @cached_property
    def groups(self) -> list[Group]:
        grouped: dict[object, list[Run]] = {}
        for run in self.runs:
            grouped.setdefault(_identity(run.config, self.varied, "seed"), []).append(run)
        return [Group(tuple(runs)) for runs in grouped.values()]

    @cached_property
    def scenarios(self) -> list[list[Group]]:
        """Groups that face the same attack on the same data, and differ in their protection."""
        grouped: dict[object, list[Group]] = {}
        for group in self.groups:
            identity = _identity(control_of(group.config), self.varied, "seed")
            grouped.setdefault(identity, []).append(group)
        return list(grouped.values())

    def label(self, group: Group) -> str:
        """What tells its scenario from the others."""
        keys = (key for key in self.keys if key not in UNPROTECTED)
        return ", ".join(f"{key}={group.settings[key]}" for key in keys)

    def federation_of(self, group: Group) -> list[Group]:
        """The groups that differ from it only in the attack and the protection."""
        keys = set(self.keys).difference(UNPROTECTED, _ABOUT_THE_ATTACK)
        return [g for g in self.groups if all(g.settings[k] == group.settings[k] for k in keys)]

    def unattacked(self, group: Group) -> Group | None:
        """FedAvg in its federation with no attack; with the same trigger, if there is one such."""
        clean = [
            other
            for other in self.federation_of(group)
            if other.is_control and not other.is_attacked and other.values(QUALITY)
        ]
        return max(clean, key=lambda g: g.config.trigger == group.config.trigger, default=None)

    @cached_property
    def diverged_runs(self) -> list[Run]:
        """Runs that the attack made diverge. If no run finished, the settings may be at fault."""
        return [
            run
            for group in self.groups
            for run in group.diverged_runs
            if any(other.values(QUALITY) for other in self.federation_of(group))
        ]

    @property
    def without_result(self) -> list[Run]:
        return [run for run in self.runs if not run.completed and run not in self.diverged_runs]

    def raise_for(self, failed: Sequence[Run]) -> None:
        if failed:
            raise RunError(
                f"{len(failed)} of {len(self.runs)} runs failed, the first in "
                f"{failed[0].folder.path}: {failed[0].summary.get('error')}"
            )

    def write_results(self) -> None:
        others = () if self.figures == ["accuracy"] else filter(self._has, _OTHER_FIGURES)
        figures = (*FIGURES, *others)
        rows = (
            [
                *(run.settings[key] for key in self.varied),
                *(run.summary.get(figure) if run.completed else None for figure in figures),
                *(run.summary["status"], run.folder.path.name),
            ]
            for run in self.runs
        )
        write_csv(self.path / "results.csv", [*self.varied, *figures, "status", "folder"], rows)


def _summary(folder: RunFolder, config: Config) -> Record:
    """One damaged run must not hide the others, nor count among them."""
    if not folder.holds_run:
        return {"status": "missing", "error": "it has no summary.json"}
    try:
        folder.settings()
        summary, records = folder.summary(), folder.records()
        lasting = lifespan(records, summary.get("attackers") or (), _round_of("end", config))
        opinion = {} if why_unchecked(summary) else summary["second_opinion"]
        checked = {figure: opinion.get(field) for figure, field in CHECKED.items()}
        checked |= {f"checked_{key}": opinion.get(key) for key in _OTHERS}
        summary |= summarise(records) | lasting | checked
        return summary | {QUALITY: quality(summary)}
    except DamagedError as error:
        return {"status": "damaged", "error": str(error)}


def _identity(config: Config, varied: Sequence[str], *ignored: str) -> tuple[object, ...]:
    skipped = {*Config.keys_marked(Mark.NOT_IDENTITY).difference(varied), *ignored}
    return tuple(value for key, value in config.to_dict().items() if key not in skipped)


def _round_of(option: str, config: Config) -> int | None:
    value = Spec.parse(config.attack).options.get(option)
    return value if isinstance(value, int) else None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text(header, rows))


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in (header, *rows))
    return text.getvalue()


def lifespan(records: Sequence[Record], attackers: Collection[str], end: int | None) -> Record:
    """The rounds after the last attack for which success stayed at or above a half.

    Nothing, unless the attack stopped before the run did. `end` is the round set for that.
    """
    last = max((r["round"] for r in records if r.get("attackers")), default=end)
    measured = [
        r for r in records if r["round"] >= (last or 1) and r.get("attack_success") is not None
    ]
    if last is None or not measured:
        return {}
    # Attackers who are merely not sampled in the last rounds have not stopped.
    since = (client["client"] for r in records[last:] for client in r["clients"])
    if not (end and end < len(records)) and set(attackers).isdisjoint(since):
        return {}
    alive = list(takewhile(lambda r: r["attack_success"] >= WORKING_BACKDOOR, measured))
    return {
        "attack_success_at_stop": measured[0]["attack_success"],
        "lifespan": alive[-1]["round"] - last if alive else 0,
        "outlived_run": len(alive) == len(measured),
    }
