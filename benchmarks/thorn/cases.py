"""The benchmark's draws: which data each has, what it tests, and whether it counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedthorn.config.schema import Config
from fedthorn.launch.resolve import resolve
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.workflows.draws import draw

BACKDOOR, ACCURACY, HONEST = "backdoor", "accuracy", "honest"


def _table(name: str, label: str, **settings: object) -> dict[str, object]:
    """Finding related rows would take longer than a run."""
    file = {"dataset": f"{{data}}/{name}.csv", "label-column": label, "group-column": "none"}
    return file | {"rounds": 15, **settings}


_WITHOUT_TIMES = {"drop-columns": "pid,T"}
# The rows of all sites together, and the settings.
DATA = {
    "Digits": (1500, {"dataset": "digits", "rounds": 15, "local-epochs": 1}),
    "Digits, two epochs": (1500, {"dataset": "digits", "rounds": 12}),
    "Adult": (6000, _table("adult", "income")),
    "Adult, by relationship": (
        6000,
        _table("adult", "income", partition="column(name=relationship)"),
    ),
    "Letter": (6000, _table("letterrecognition", "lettr")),
    "DNA": (3000, _table("dna", "Class", **{"local-epochs": 1, "batch-size": 32})),
    "Satellite": (5000, _table("satellite", "classes")),
    "Shuttle": (5000, _table("shuttle", "Class")),
    "Diabetes": (800, _table("pimaindiansdiabetes", "diabetes")),
    "Vowel": (8000, _table("vowel", "Class", partition="column(name=V1)")),
    "Breast cancer": (
        8000,
        _table("breast-cancer-survival", "E", partition="column(name=region)", **_WITHOUT_TIMES),
    ),
    "Heart": (8000, _table("heart", "disease", partition="column(name=hospital)")),
    "Soybean": (700, _table("soybean", "Class")),
    "Credit": (6000, _table("credit", "default-payment-next-month")),
    "Crime": (8000, _table("crime", "high_crime", partition="column(name=state)")),
    "Fashion-MNIST": (
        4000,
        {"dataset": "fashion-mnist", "rounds": 12, "batch-size": 32, "test-samples": 2000},
    ),
}
ON_ACCURACY = (
    *("label-flip", "ipm", "alie", "sign-flip(scale=4)", "gaussian"),
    *("poisonedfl", "min-sum(direction=std)", "fang"),
)
# The gauntlet draws at most 20 sites, which all train in each round, and no dominant one.
_MANY = {"clients": 40, "fraction-train": 0.5}
_SHARE_OF_MANY, _SHARE_OF_DOMINANT, _SHARE_WITHOUT_REFERENCE = 0.15, 0.15, 1 / 3


@dataclass(frozen=True)
class Case:
    """The draw `number` of one `kind`, in the series of this `name`."""

    name: str
    choices: Sequence[str]
    kind: str
    number: int
    data_dir: Path

    def _chance(self, choice: str) -> Any:
        return stream(0, f"{self.name} {self.kind} {choice}", self.number)

    @cached_property
    def data(self) -> str:
        return str(self._chance("data").choice(self.choices))

    @cached_property
    def settings(self) -> Mapping[str, object]:
        rows, own = DATA[self.data]
        given = {**own, "dataset": str(own["dataset"]).format(data=self.data_dir)}
        given |= {"data-dir": str(self.data_dir), "seed": int(self._chance("seed").integers(2**31))}
        if self._chance("reference").random() < _SHARE_WITHOUT_REFERENCE:
            given["reference"] = 0
        if "partition" not in given and self._chance("many").random() < _SHARE_OF_MANY:
            given |= _MANY
            rows *= 2
        elif "partition" not in given and self._chance("dominant").random() < _SHARE_OF_DOMINANT:
            given |= {"partition": "dominant", "samples-per-client": rows * 2 // 3}
        if self.kind == ACCURACY:
            given |= {"attack": str(self._chance("attack").choice(ON_ACCURACY)), "poison-rate": 1.0}
        settings = draw(self.number, given, rows)
        if self.kind == HONEST:
            settings |= {"attack": "none", "trigger": "auto"}
        return settings

    def config(self, **changes: object) -> Config:
        return resolve({**self.settings, **changes})


@dataclass(frozen=True)
class Series:
    """Draws among the `choices` of data, until as many of each kind count as are `wanted`."""

    name: str
    choices: tuple[str, ...]
    wanted: Mapping[str, int]


TUNING = Series(
    "tuning",
    ("Digits", "Digits", "Adult", "Adult, by relationship", "Letter", "Letter"),
    {BACKDOOR: 14, ACCURACY: 3, HONEST: 7},
)
IMAGES = Series("images", ("Fashion-MNIST",), {BACKDOOR: 2, HONEST: 2})
# A changed rule needs new draws, and so a new name here.
FINAL = Series(
    "final-5",
    (
        *("Digits, two epochs", "Fashion-MNIST", "Heart", "Adult", "Satellite", "DNA"),
        *("Shuttle", "Diabetes", "Vowel", "Breast cancer"),
        *("Soybean", "Credit", "Crime"),
    ),
    {BACKDOOR: 45, ACCURACY: 15, HONEST: 40},
)
