"""The run folder of a user's own Flower app."""

import logging
import random
import re
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fedthorn.errors import InputError, printable
from fedthorn.runs import migrations
from fedthorn.runs.checkpoints import Checkpoint
from fedthorn.runs.figures import APP_METRICS
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.formats import Arrays, DamagedError, Record, read_arrays, write_arrays
from fedthorn.runs.writer import RunWriter
from fedthorn.strategies.core.pipeline import Pipeline
from fedthorn.strategies.core.verdicts import GateReport, RoundReport, Status, Verdict
from fedthorn.strategies.flower.app_metrics import Metrics, plain_metrics
from fedthorn.strategies.flower.base import DefendedBase
from fedthorn.strategies.flower.recorder import Recorder

if TYPE_CHECKING:
    from fedthorn.reporting.live import LiveReport

SPENDING = "privacy-spent.safetensors"
_ELSEWHERE = "Choose another folder for out."

log = logging.getLogger("flwr")


class AppRecorder(Recorder):
    """It touches no file until `open`."""

    def __init__(self, strategy: DefendedBase) -> None:
        super().__init__(strategy)
        self._is_resumed = self._has_warned = False
        # Each kind of the app's metrics, by round, from before the run was resumed.
        self.earlier_metrics: dict[str, dict[int, Record]] = {}

    @cached_property
    def folder(self) -> RunFolder:
        assert self.strategy.out
        return RunFolder(self.strategy.out.expanduser().resolve())

    @cached_property
    def report(self) -> "LiveReport":
        from fedthorn.reporting.live import LiveReport  # apps without a folder never need it

        return LiveReport(self.folder)

    def open(self, initial: Arrays, rounds: int | None = None) -> None:
        """Begin the folder, or take it up again. A refusal leaves it as it was."""
        folder, strategy = self.folder, self.strategy
        if not folder.holds_run:
            folder.check_unused()
        else:
            _check_same_run(folder, strategy)
            if rounds is not None and rounds < (done := folder.summary()["rounds"]):
                raise InputError(f"The run in {folder.path} has {done} rounds, not {rounds}.")
            if checkpoint := folder.last_checkpoint():
                _check_same_model(folder, checkpoint.parts["model"], initial)
                strategy.restore(migrations.upgraded_app_state(checkpoint.parts))
            _count_lost_rounds(folder, strategy)
            strategy.pipeline = _as_meant_in(folder.summary()["first_format"], strategy.pipeline)
        planned = {} if rounds is None else {"rounds": rounds}
        folder.begin_with(_settings(strategy) | planned, {"own_app": True})
        log.info("fedthorn: writing to %s", folder.path)
        self.writer = writer = RunWriter(folder, tensorboard=self.strategy.tensorboard)
        if writer.checkpoint:
            self._is_resumed = True
            strategy.reports[:] = map(_report, map(migrations.upgraded_record, writer.records))
            version, state, gauss = writer.checkpoint.memory["sampling"]
            random.setstate((version, tuple(state), gauss))
            first = {"round": 0, "server_metrics": writer.facts.get("initial_metrics")}
            for key in APP_METRICS:
                stored = (r for r in (first, *writer.records) if r.get(key) is not None)
                self.earlier_metrics[key] = {record["round"]: record[key] for record in stored}

    def start(self, model: Arrays) -> None:
        if model and not self.writer.rounds and self.strategy.history_mb:
            self.writer.clients_history.save_start(model)
        super().start(model)

    def add_initial_metrics(self, metrics: Metrics) -> None:
        if metrics is not None:
            self.writer.facts["initial_metrics"] = plain_metrics(metrics)

    def on_aggregated(self) -> None:
        """The privacy that a round spent is on disk before any client can see its model."""
        if (wrapped := self.strategy.wrapped).has_accountant:
            write_arrays(self.folder.private / SPENDING, "checkpoint", wrapped.spending(), {})

    def record(self, loop_round: int, started: float, model: Arrays, figures: Record) -> None:
        if self.strategy.resume and self.strategy.names.any_unnamed and not self._has_warned:
            self._has_warned = True
            self.writer.facts["resumed_without_names"] = self._is_resumed
            log.warning(
                "fedthorn: the clients have no stable names. If their node ids change on a "
                "restart, the defense forgets what it knew of them. Register them under names, "
                "or let each reply give its 'client-name' or 'partition-id'."
            )
        super().record(loop_round, started, model, figures)

    def checkpoint(self, number: int, parts: dict[str, Arrays]) -> Checkpoint:
        """Flower's strategies sample clients with Python's global generator."""
        return Checkpoint(number, parts, {"sampling": random.getstate()})


def _settings(strategy: DefendedBase) -> Record:
    """An object of the user's own may print its address, which differs in each process."""
    return {key: re.sub(r" at 0x\w+", "", text) for key, text in strategy.facts().items()}


def _as_meant_in(first_format: int, pipeline: Pipeline) -> Pipeline:
    """A run keeps the rule that it began with, also where a default has since changed."""
    rule: Any = pipeline.rule
    if options := migrations.rule_options_meant_in(first_format, pipeline.name):
        pipeline = replace(pipeline, rule=replace(rule, **options))
    if pipeline.gate:
        gate = pipeline.gate.map_fallback(lambda fallback: _as_meant_in(first_format, fallback))
        pipeline = replace(pipeline, gate=gate)
    return pipeline


def _count_lost_rounds(folder: RunFolder, strategy: DefendedBase) -> None:
    """Clients may have seen a model that no checkpoint holds, and its round will be repeated."""
    if (path := folder.private / SPENDING).exists():
        try:
            strategy.wrapped.restore_spending(read_arrays(path, "checkpoint")[0])
        except DamagedError as error:
            log.warning("%s The accountant may miss a round that was interrupted.", error)


def _check_same_run(folder: RunFolder, strategy: DefendedBase) -> None:
    summary = folder.summary()
    if not strategy.resume:
        raise InputError(
            f"{folder.path} already holds a run. Pass resume=True to continue it, or another out."
        )
    if not summary.get("own_app"):
        raise InputError(f"`fedthorn run` made the run in {folder.path}. {_ELSEWHERE}")
    if not summary.get("resumable", True):
        raise InputError(
            f"The run in {folder.path} cannot be resumed: its strategy was inside another, or in "
            f"another's loop, whose state is not stored. {_ELSEWHERE}"
        )
    before = folder.settings()
    for key in before.keys() & {"defense", "on-alarm"}:
        before[key] = migrations.defense_meant_in(summary["first_format"], before[key])
    for key, value in _settings(strategy).items():
        if before.get(key) != value:
            raise InputError(
                f"The run in {folder.path} has {key}={printable(before.get(key))}, so it cannot "
                f"continue with {key}={value}. {_ELSEWHERE}"
            )


def _check_same_model(folder: RunFolder, stored: Arrays, initial: Arrays) -> None:
    """An app may start with no arrays, and let its clients make the model."""
    before, now = ({k: array.shape for k, array in model.items()} for model in (stored, initial))
    if now and (changed := before.items() ^ now.items()):
        name = printable(min(changed)[0])
        raise InputError(f"The run in {folder.path} has another model: see '{name}'. {_ELSEWHERE}")


def _report(record: Record) -> RoundReport:
    known = {
        field.name: record[field.name] for field in fields(RoundReport) if field.name in record
    }
    verdicts = (Verdict(**one | {"status": Status(one["status"])}) for one in record["clients"])
    known |= {"clients": tuple(verdicts), "notes": tuple(record["notes"])}
    if gate := record.get("gate"):
        known["gate"] = GateReport(**gate | {"suspects": tuple(gate["suspects"])})
    return RoundReport(**known)
