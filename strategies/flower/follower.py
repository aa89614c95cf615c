"""Recording a run whose loop is not ours: the legacy server's, or that of a wrapper around us."""

import time
from dataclasses import dataclass, field
from threading import Timer
from typing import TYPE_CHECKING

from fedthorn.errors import InputError
from fedthorn.runs.checkpoints import Checkpoint
from fedthorn.runs.folder import RECORDS
from fedthorn.runs.formats import Arrays, Record
from fedthorn.strategies.flower.app_metrics import Metrics, metric_fields, plain_metrics, revived
from fedthorn.strategies.flower.loop import report_of
from fedthorn.strategies.flower.recording import AppRecorder, folder_of
from fedthorn.strategies.flower.witness import Witness

if TYPE_CHECKING:
    from fedthorn.strategies.flower.defended import Defended

# Records of up to this size take a tenth of a second to report on.
SHORT_RUN_BYTES = 500_000
PAUSE_SECONDS = 0.5


@dataclass
class _Round:
    number: int
    started: float = field(default_factory=time.perf_counter)
    metrics: dict[str, Metrics] = field(default_factory=dict)
    model: Arrays | None = None
    resumable: bool = False


class Follower:
    """Pieces each round together from the calls that reach the strategy.

    It stores only models that the loop hands back, never the strategy's own result, to which a
    wrapper may yet add privacy noise. No call says which round is the last, so after each round the
    run counts as completed, until the next one begins.
    """

    def __init__(self, strategy: "Defended") -> None:
        self.strategy, self._done = strategy, 0
        self._recorder: AppRecorder | None = None
        self._round: _Round | None = None
        self._witness: Witness | None = None
        self._late_report: Timer | None = None

    def open(self, initial: Arrays) -> Arrays | None:
        """For a loop that takes its first model from us. Returns the one to resume from, if any."""
        self._recorder = recorder = AppRecorder.open(self.strategy, initial)
        self._witness = Witness(self.strategy)
        resumed = recorder.checkpoint.parts["model"] if recorder.checkpoint else None
        self._done = recorder.rounds
        recorder.start(resumed or initial)
        if resumed:
            self._complete(recorder)
        return resumed

    def is_done(self, number: int) -> bool:
        """Whether an earlier process got this far. The initial evaluation is round 0."""
        return self._done >= max(number, 1)

    def server_metrics(self, number: int) -> Record:
        assert self._recorder
        return revived(self._recorder.history("server_metrics").get(number, {}))

    def begin(self, number: int, model: Arrays) -> None:
        if self._round:  # a loop that never evaluates
            self.hand_back(model, evaluating=False)
        if self._late_report:
            self._late_report.cancel()
            self._late_report.join()
        if self._recorder is None:
            folder = folder_of(self.strategy)
            if self.strategy.resume and folder.holds_run and folder.summary()["rounds"]:
                raise InputError(
                    f"The run in {folder.path} cannot be resumed from inside another strategy or "
                    "loop, which would start again at round 1. Choose another folder for out."
                )
            self.open(model)
        assert self._recorder
        self._recorder.mark("interrupted")
        self._round = _Round(number)

    def note(self, side: str, metrics: Metrics) -> None:
        """The metrics of "train" or "server"."""
        if self._round:
            self._round.metrics[side] = metrics
        elif self._recorder and not self._recorder.rounds and metrics is not None:
            self._recorder.facts["initial_metrics"] = plain_metrics(metrics)

    def hand_back(self, model: Arrays, *, evaluating: bool, resumable: bool = False) -> None:
        """The round's model. Unless the run is `resumable`, no state is stored beside it."""
        if self._round and self._round.model is None:
            self._round.model, self._round.resumable = model, resumable
        if not evaluating:
            self.end(None)

    def end(self, evaluation: Metrics) -> None:
        recorder, ended = self._recorder, self._round
        if not (recorder and ended and ended.model is not None):
            return
        self._round, number = None, recorder.rounds + 1
        record = report_of(self.strategy, ended.number).to_dict() | {"round": number}
        record |= metric_fields(ended.metrics.get("train"), evaluation, ended.metrics.get("server"))
        record["seconds"] = round(time.perf_counter() - ended.started, 3)
        recorder.facts["resumable"] = ended.resumable and recorder.facts.get("resumable", True)
        state = self.strategy.snapshot() if recorder.facts["resumable"] else {}
        checkpoint = Checkpoint(number, {"model": ended.model, **state}, recorder.memory())
        if self._witness and recorder.facts["resumable"]:  # so no wrapper around us adds noise
            recorder.remember(self._witness.take(number), self._witness.budget)
        recorder.add(record, checkpoint, ended.model)
        self._complete(recorder)

    def _complete(self, recorder: AppRecorder) -> None:
        """A long run's report is not written in every round, but once no further round follows."""
        recorder.mark("completed")
        is_short = (recorder.folder.path / RECORDS).stat().st_size < SHORT_RUN_BYTES
        if is_short or recorder.report.is_due:
            recorder.report.write()
        else:
            self._late_report = Timer(PAUSE_SECONDS, _report_if_there, [recorder])
            self._late_report.daemon = False  # so that the program's end waits for it
            self._late_report.start()


def _report_if_there(recorder: AppRecorder) -> None:
    """By now the app may have moved or removed the folder."""
    if recorder.folder.holds_run:
        recorder.report.write()
