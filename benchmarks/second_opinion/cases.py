"""The benchmark's draws, each with its data, and the training of those that count."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from pathlib import Path

from fedthorn.cli.progress import display
from fedthorn.config.schema import Config
from fedthorn.launch.resolve import resolve
from fedthorn.reporting.comparison import WORKING_BACKDOOR
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.formats import Record
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import load_raw_data
from fedthorn.workflows.draws import draw
from fedthorn.workflows.simulation import simulator
from fedthorn.workflows.training import train

_MOBILENET = {
    "model": "hf:timm/mobilenetv3_small_100.lamb_in1k",
    "image-size": 64,
    "train-layers": 1,
    "batch-size": 32,
    "learning-rate": 0.001,
    "local-epochs": 1,
    "test-samples": 1500,
    "rounds": 10,
}
_ADAPTER = {
    "model": "hf:google/bert_uncased_L-2_H-128_A-2",
    "lora": 8,
    "max-tokens": 32,
    "test-samples": 1500,
    "rounds": 10,
}
_HEART = {"label-column": "disease", "partition": "column(name=hospital)"}
# The rows of all sites together, and the settings.
DATA = {
    "Digits": (8000, {"dataset": "digits", "rounds": 15}),
    "Fashion-MNIST": (8000, {"dataset": "fashion-mnist", "rounds": 10, "batch-size": 32}),
    "Adult": (8000, {"dataset": "{data}/adult.csv", "label-column": "income", "rounds": 15}),
    "Heart": (8000, {"dataset": "{data}/heart.csv", **_HEART}),
    "Fashion-MNIST, MobileNet": (1600, {"dataset": "fashion-mnist", **_MOBILENET}),
    "PACS, MobileNet": (1600, {"dataset": "{data}/pacs", "partition": "folder", **_MOBILENET}),
    "IMDB, adapter": (2400, {"dataset": "imdb", **_ADAPTER}),
    "Sentences, adapter": (
        2400,
        {"dataset": "{data}/sentences.csv", "partition": "column(name=site)", **_ADAPTER},
    ),
    "CIFAR-10 from scratch": (
        8000,
        {"dataset": "cifar10", "model": "small-cnn", "rounds": 12, "batch-size": 32},
    ),
}
_UPDRS = {"dataset": "{data}/parkinsons.csv", "label-column": "total_UPDRS"}
_NUMBERS = {
    "Parkinson's by recording": {
        **_UPDRS,
        "drop-columns": "motor_UPDRS,subject#",
        "group-column": "none",
    },
    # The usual 8% would be three patients, who are too few for any check.
    "Parkinson's by patient": {
        **_UPDRS,
        "drop-columns": "motor_UPDRS",
        "group-column": "subject#",
        "reference": 1000,
    },
    "Credit limits": {"dataset": "{data}/credit.csv", "label-column": "LIMIT_BAL"},
    "Admissions": {"dataset": "{data}/admissions.csv", "label-column": "gpa"},
}
_LABELS = {"Claims": {"dataset": "{data}/claims.csv"}, "Stops": {"dataset": "{data}/stops.csv"}}
_ECG = {"dataset": "{data}/ecg.npz", "rounds": 10}
_SIGNALS = {
    "ECG, a number": {**_ECG, "label-column": "rate", "target": "number"},
    "ECG, labels": {**_ECG, "label-column": "findings", "target": "labels"},
}
_SHORT = {"rounds": 12, "local-epochs": 2}
OTHER_DATA = {
    **{name: (3000, {**own, **_SHORT, "target": "number"}) for name, own in _NUMBERS.items()},
    **{name: (4000, {**own, **_SHORT, "target": "labels"}) for name, own in _LABELS.items()},
    **{name: (2400, own) for name, own in _SIGNALS.items()},
}


@dataclass(frozen=True)
class Series:
    """Draws among this `data`, until the attack has worked in as many as are `wanted`."""

    name: str
    data: tuple[str, ...]
    wanted: int
    at_once: int


SERIES = (
    # Digits and the heart data have too few trusted examples to count, so they come half as often.
    Series("cheap", ("Digits", "Heart", *["Fashion-MNIST", "Adult"] * 2), 48, 14),
    Series("pretrained", tuple(name for name in DATA if "," in name), 12, 2),
    Series("cifar10", ("CIFAR-10 from scratch",), 3, 2),
)
OTHER_SERIES = (
    Series("number", tuple(_NUMBERS), 10, 12),
    Series("labels", tuple(_LABELS), 2, 8),
    Series("signals", tuple(_SIGNALS), 1, 1),
)
RUNS = {
    "fedavg": {"defense": "fedavg"},
    "never-attacked": {"defense": "fedavg", "attack": "none"},
    "default": {},
}


@dataclass(frozen=True)
class Draw:
    series: Series
    number: int
    seed: int
    data_dir: Path
    out: Path
    with_default: bool = True

    @cached_property
    def data(self) -> str:
        rng = stream(self.seed, f"data of {self.series.name}", self.number)
        return str(rng.choice(self.series.data))

    @cached_property
    def settings(self) -> Mapping[str, object]:
        rows, own = (DATA | OTHER_DATA)[self.data]
        given = {**own, "dataset": own["dataset"].format(data=self.data_dir)}
        given["data-dir"] = str(self.data_dir)
        given["seed"] = int(stream(self.seed, f"set of {self.series.name}").integers(2**31))
        if sites := load_raw_data(resolve(given)).sites:
            given["vouch"] = str(stream(given["seed"], "vouch", self.number).choice(sites.names))
        settings = draw(self.number, given, rows)
        return settings | {"evaluate-every": settings["rounds"]}

    def folder(self, run: str) -> RunFolder:
        return RunFolder(self.out / f"seed{self.seed}-{self.series.name}-{self.number}" / run)

    def config(self, run: str, second_opinion: str = "auto") -> Config:
        return resolve({**self.settings, **RUNS[run], "second-opinion": second_opinion})

    def summary(self, run: str) -> Record:
        return self.folder(run).summary()

    def status(self, run: str) -> str:
        return self.summary(run)["status"] if self.folder(run).holds_run else "new"

    def success(self, run: str) -> float:
        """On the final model. A run that has not come to its end has none."""
        is_done = self.status(run) == "completed"
        return self.summary(run)["attack_success"] if is_done else 0.0

    @property
    def works(self) -> bool:
        """The criterion of the gauntlet, for FedAvg alone."""
        gain = self.success("fedavg") - self.success("never-attacked")
        return self.status("never-attacked") == "completed" and gain > WORKING_BACKDOOR

    @property
    def counts(self) -> bool:
        return self.works and (self.status("default") == "completed" or not self.with_default)

    @property
    def next_run(self) -> str | None:
        """A draw is given up as soon as it is clear that its attack does not work."""
        needed = (True, self.success("fedavg") > WORKING_BACKDOOR, self.works and self.with_default)
        runs = (run for run, is_needed in zip(RUNS, needed, strict=True) if is_needed)
        return next((run for run in runs if self.status(run) in ("new", "interrupted")), None)

    def check(self, *, again: bool) -> None:
        """Give the runs a second opinion as the end of a run would. Dropped draws need none."""
        from fedthorn.attacks.scenarios import probe_of
        from fedthorn.inference.calibrating import UncheckableError, add_second_opinion
        from fedthorn.tasks.federated_data import prepare
        from fedthorn.tasks.learners import make_learner
        from fedthorn.tasks.reference_examples import trusted_examples

        done = (run for run in RUNS if self.status(run) == "completed")
        for run in (run for run in done if again or "second_opinion" not in self.summary(run)):
            data = prepare(config := self.config(run))
            (learner := make_learner(config, data)).load(self.folder(run).model())
            given, probe = trusted_examples(config, data, is_trusted=True), probe_of(config, data)
            with suppress(UncheckableError):  # the tables count its unchecked answers
                add_second_opinion(
                    self.folder(run), config, learner, given, test=data.test, probe=probe
                )


_draw = cache(Draw)


def draws_of(
    series: Series, seed: int, data_dir: Path, out: Path, with_default: bool = True
) -> Iterator[Draw]:
    """Up to the last that is wanted, taking one that is undecided to work."""
    working = 0
    for number in count(1):
        yield (one := _draw(series, number, seed, data_dir, out, with_default))
        working += bool(one.works or one.next_run)
        if working == series.wanted:
            return


def train_some(
    seed: int,
    data_dir: Path,
    out: Path,
    with_default: bool = True,
    series: tuple[Series, ...] = SERIES,
) -> bool:
    """The next run of each draw that has begun, and a few new draws. False if none is left.

    The series advance together, so whatever is finished is a fair sample.
    """
    runs = {}
    for one_series in series:
        draws = [
            one for one in draws_of(one_series, seed, data_dir, out, with_default) if one.next_run
        ]
        new = [one for one in draws if one.status("fedavg") == "new"]
        for one in sorted(draws, key=lambda one: one.data):  # a file is then read once
            if one not in new[one_series.at_once :]:
                label = f"{one_series.name} {one.number}, {one.data}, {one.next_run}"
                cost = "off" if one.data in DATA else "auto"  # an encoder is too dear to waste
                runs[one.folder(one.next_run)] = label, one.config(one.next_run, cost)
    if runs:
        with simulator([config for _, config in runs.values()]) as (runner, _):
            train(runs, out, runner, display, "Continue with the same command.")
    return bool(runs)
