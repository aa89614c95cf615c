"""The benchmark's draws, each with its data, and their training."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fedthorn.cli.progress import display
from fedthorn.config.schema import Config
from fedthorn.launch.resolve import resolve
from fedthorn.reporting.comparison import WORKING_BACKDOOR
from fedthorn.runs.folder import RunFolder
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import load_raw_data
from fedthorn.workflows.draws import draw
from fedthorn.workflows.simulation import simulator
from fedthorn.workflows.training import train


class Data(NamedTuple):
    """`wanted` draws whose attack works, each with so many `rows` at all its sites together."""

    wanted: int
    rows: int
    settings: Mapping[str, object]


def _file(name: str, label: str, **more: object) -> dict[str, object]:
    more = {key.replace("_", "-"): value for key, value in more.items()}
    return {"dataset": f"{{data}}/{name}", "label-column": label, "rounds": 15, **more}


_BY_HOSPITAL = "column(name=hospital)"
_NUMBER = {"target": "number", "local_epochs": 1}
_PARKINSONS = {"drop_columns": "motor_UPDRS", "partition": "column(name=subject#)", **_NUMBER}
_LABELS = {"target": "labels", "local_epochs": 1}
_TUMOURS = {"drop_columns": "pid,T", "partition": "column(name=region)", "rounds": 20}
# The audit was tuned on other draws of these.
TUNED_ON = {
    "Heart": Data(3, 8000, _file("heart.csv", "disease", partition=_BY_HOSPITAL, rounds=20)),
    "Hospitals": Data(7, 6000, _file("patients.csv", "outcome", partition=_BY_HOSPITAL)),
    "Adult": Data(2, 8000, _file("adult.csv", "income")),
    "Digits": Data(9, 8000, {"dataset": "digits", "rounds": 12}),
    "Fashion-MNIST": Data(5, 4000, {"dataset": "fashion-mnist", "rounds": 10, "batch-size": 32}),
    "Credit": Data(2, 6000, _file("credit.csv", "default-payment-next-month")),
    "Letter": Data(1, 6000, _file("letterrecognition.csv", "lettr")),
    "ECG": Data(1, 1500, {"dataset": "{data}/ecg.npz", "rounds": 10}),
    "Parkinson's, a number": Data(1, 6000, _file("parkinsons.csv", "total_UPDRS", **_PARKINSONS)),
    "Stays, a number": Data(
        1, 6000, _file("stays.csv", "days", drop_columns="complications", **_NUMBER)
    ),
    "Stays, labels": Data(
        2, 6000, _file("stays.csv", "complications", drop_columns="days", **_LABELS)
    ),
}
UNSEEN = {
    "Tumours": Data(1, 8000, _file("breast-cancer-survival.csv", "E", **_TUMOURS)),
    "Satellite": Data(4, 6000, _file("satellite.csv", "classes")),
    "Shuttle": Data(2, 6000, _file("shuttle.csv", "Class")),
    "Admissions": Data(1, 6000, _file("admissions.csv", "gpa")),
    "Stops, labels": Data(1, 6000, _file("stops.csv", "label", **_LABELS)),
}
DATA = TUNED_ON | UNSEEN


@dataclass(frozen=True)
class Draw:
    """A federation that is trained twice: `attacked`, and `clean`."""

    data: str
    number: int
    seed: int
    data_dir: Path
    out: Path

    @property
    def name(self) -> str:
        return "-".join([*re.findall(r"\w+", self.data.lower()), str(self.number)])

    @cached_property
    def settings(self) -> Mapping[str, object]:
        _, rows, own = DATA[self.data]
        given = {**own, "dataset": own["dataset"].format(data=self.data_dir)}
        given["data-dir"] = str(self.data_dir)
        given["seed"] = seed = int(stream(self.seed, f"audits of {self.data}").integers(2**31))
        if sites := load_raw_data(resolve(given)).sites:
            names = stream(seed, "vouch", self.number).permutation(sites.names)
            given["vouch"] = ",".join(names[: max(1, len(names) // 5)])
        settings = draw(self.number, given, rows)
        return settings | {"defense": "fedavg", "evaluate-every": settings["rounds"]}

    def folder(self, run: str) -> RunFolder:
        return RunFolder(self.out / f"seed{self.seed}-{self.name}" / run)

    def config(self, run: str) -> Config:
        return resolve({**self.settings, **({"attack": "none"} if run == "clean" else {})})

    def status(self, run: str) -> str:
        return self.folder(run).summary()["status"] if self.folder(run).holds_run else "new"

    def success(self, run: str) -> float:
        is_done = self.status(run) == "completed"
        return self.folder(run).summary()["attack_success"] if is_done else 0.0

    @property
    def works(self) -> bool:
        """The criterion of the gauntlet."""
        gain = self.success("attacked") - self.success("clean")
        return self.status("clean") == "completed" and gain > WORKING_BACKDOOR

    def result_file(self, run: str) -> Path:
        return self.folder(run).path.with_suffix(".json")

    @property
    def next_run(self) -> str | None:
        """A draw is given up as soon as it is clear that its attack does not work."""
        runs = ["attacked", *["clean"] * (self.success("attacked") > WORKING_BACKDOOR)]
        return next((run for run in runs if self.status(run) in ("new", "interrupted")), None)


def draws_of(data: str, wanted: int, seed: int, data_dir: Path, out: Path) -> Iterator[Draw]:
    """Until the attack works in so many, taking one that is undecided to work."""
    working = 0
    for number in range(1, 4 * wanted + 5):
        yield (one := Draw(data, number, seed, data_dir, out))
        working += bool(one.works or one.next_run)
        if working == wanted:
            return


def train_some(draws: list[Draw]) -> bool:
    """The next run of each. False if none is left."""
    runs = {
        one.folder(run): (f"{one.name}, {run}", one.config(run))
        for one in draws
        if (run := one.next_run)
    }
    if runs:
        with simulator([config for _, config in runs.values()]) as (runner, _):
            train(runs, draws[0].out, runner, display, "Continue with the same command.")
    return bool(runs)
