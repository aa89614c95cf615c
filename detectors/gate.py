"""The anomaly gate: a detector in front of any Flower strategy."""

import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedthorn.detectors.handover import hand_over
from fedthorn.detectors.responses import Damp, Exclude, Log, Response, Skip, make_response
from fedthorn.detectors.screening import screen
from fedthorn.detectors.storage import Detector, load_detector
from fedthorn.errors import InputError
from fedthorn.strategies.aggregation import Aggregate, defend, kept, ready_defense
from fedthorn.strategies.core.defense import Defense, State
from fedthorn.strategies.core.layout import Layout
from fedthorn.strategies.core.validation import Intake
from fedthorn.strategies.core.verdicts import GateReport, RoundReport, Status, Verdict
from fedthorn.strategies.defenses.feddlad import FedDLAD
from fedthorn.strategies.flower.checked import Aggregated, CheckedStrategy, OnRound
from fedthorn.strategies.flower.metrics import clean_metrics
from fedthorn.strategies.flower.replies import Inbox, registered_names
from fedthorn.strategies.flower.robust import RobustStrategy
from fedthorn.strategies.flower.wire import decode, encode

T = TypeVar("T")

log = logging.getLogger("flwr")


class AnomalyGate(CheckedStrategy):
    """Score each round before `strategy` sees it, and act on an alarm: `AnomalyGate(FedAvg())`.

    Replies are validated first, so the wrapped strategy gets only sound ones.

    Args:
        strategy: Any Flower strategy. It still samples the clients and configures them.
        detector: "default" for the shipped one, the path of a trained one, or a loaded one.
        on_alarm: "exclude" the suspects, a defense spec that takes the round,
            "damp(rate=0.5)", "skip" or "log".
        on_round: Called with each round's `RoundReport`. Flower's log gets it too.
        buffers: Glob patterns for the arrays to merge by median, in place of the usual names.

    Attributes:
        reports: Every round's `RoundReport` so far.
        state: The evidence on each client and the alarm defense's memory, as named arrays.
    """

    def __init__(
        self,
        strategy: Strategy,
        detector: str | Path | Detector = "default",
        *,
        on_alarm: str | Response = "exclude",
        on_round: OnRound | None = None,
        buffers: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError("AnomalyGate wraps a Flower strategy, as in AnomalyGate(FedAvg()).")
        self.strategy = strategy
        self.detector = detector if isinstance(detector, Detector) else load_detector(detector)
        self.detector.check_can_gate()
        self.response = make_response(on_alarm)
        self.on_round = on_round
        self.buffers = buffers
        self.state: State = {}
        self.reports = []
        self._ours = strategy if isinstance(strategy, RobustStrategy) else None
        self._seed = self._ours.seed if self._ours else secrets.randbits(63)
        self._server_update = self._ours.server_update if self._ours else None
        if not isinstance(self.response, Exclude | Damp | Skip | Log):
            ready_defense(self.response, self._server_update)

    def summary(self) -> None:
        log.info("\t├──> Gate: %s features; on alarm: %s", self.detector.features, self.response)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        buffers = self._inherited("buffers", None) if self.buffers is None else self.buffers
        if not self.detector.names_nodes:
            self.detector.check_fits(Layout.of(decode(arrays), buffers))
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        if self._ours and self._ours.inbox:
            self.await_replies(replace(self._ours.inbox, buffers=buffers))
        else:
            keys = self._inherited("arrayrecord_key", "arrays"), self._count_key
            self.await_replies(Inbox(arrays, messages, registered_names(grid), buffers, *keys))
        return messages

    def conclude(self, number: int, intake: Intake, replies: Mapping[str, Message]) -> Aggregated:
        updates = intake.with_capped_counts().updates
        finding, evidence = screen(self.detector, updates, self._part("evidence"))
        self._keep("evidence", evidence)

        response = self.response if finding.alarm else Log()
        if isinstance(response, Exclude) and not 0 < len(finding.suspects) < len(updates) / 2:
            response = FedDLAD()  # nobody is named, or too many to call the rest normal
        result, metrics, action = self._respond(response, number, intake, finding, replies)
        report = _with_finding(result.report, finding, action, acts=self.response != Log())
        self.publish(report)
        if self._ours and self._ours.on_round:
            self._ours.on_round(report)
        return encode(result.model), metrics

    def _respond(
        self,
        response: Response,
        number: int,
        intake: Intake,
        finding: GateReport,
        replies: Mapping[str, Message],
    ) -> tuple[Aggregate, MetricRecord | None, str]:
        rate, action = 1.0, "Nothing was changed."
        match response:
            case Skip():
                return kept(intake, number, {}, "the gate raised an alarm"), None, "It was skipped."
            case Exclude():
                intake = _without_suspects(intake, finding)
                action = f"Excluded: {', '.join(finding.suspects)}."
            case Damp():
                rate, action = response.rate, f"Every update was multiplied by {response.rate:g}."
            case Log():
                pass
            case _:
                action = f"{type(response).__name__} took the round."
                return self._defend(response, number, intake), None, action
        if self._ours is None:
            assert self.inbox
            return *hand_over(self.strategy, number, self.inbox, intake, replies, rate), action
        if rate < 1:
            intake = replace(intake, updates=intake.updates.map(lambda block: rate * block))
        result = self._ours.decide(number, intake)
        return result, self._ours.train_metrics(result.report, replies), action

    def _defend(self, defense: Defense, number: int, intake: Intake) -> Aggregate:
        memory = self._part("defense")
        result = defend(defense, intake, number, self._seed, memory, self._server_update)
        self._keep("defense", result.state)
        return result

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        sound = clean_metrics(replies, self._count_key)
        return self.strategy.aggregate_evaluate(server_round, sound)

    @property
    def _count_key(self) -> str:
        return self._inherited("weighted_by_key", "num-examples")

    def _inherited(self, option: str, default: T) -> T:
        """An option of the wrapped strategy, or of the one that it wraps in turn."""
        strategy: object = self.strategy
        while strategy is not None and not hasattr(strategy, option):
            strategy = getattr(strategy, "strategy", None)
        return getattr(strategy, option, default)

    def _part(self, part: str) -> State:
        prefix = f"{part}/"
        return {k.removeprefix(prefix): v for k, v in self.state.items() if k.startswith(prefix)}

    def _keep(self, part: str, state: State) -> None:
        others = {k: v for k, v in self.state.items() if not k.startswith(f"{part}/")}
        self.state = others | {f"{part}/{key}": value for key, value in state.items()}


def _without_suspects(intake: Intake, finding: GateReport) -> Intake:
    excluded = []
    for client in finding.suspects:
        score = finding.node_scores[client]
        reason = (
            f"the gate's score of {score:.3f} is above its threshold of {finding.threshold:.3f}"
        )
        excluded.append(Verdict(Status.REJECTED, reason, score, 0.0, client))
    others = np.flatnonzero(~np.isin(intake.updates.ids, finding.suspects))
    return Intake(intake.updates.take(others), (*intake.refused, *excluded))


def _with_finding(report: RoundReport, finding: GateReport, action: str, acts: bool) -> RoundReport:
    """Where the strategy judged nobody, the gate's word on each client stands."""
    if finding.score is None:
        return replace(report, gate=finding, notes=(*report.notes, finding.reason))

    def judged(verdict: Verdict) -> Verdict:
        score = finding.node_scores.get(verdict.client)
        if verdict.status != Status.AGGREGATED or score is None:
            return verdict
        side = "above" if score > finding.threshold else "within"
        reason = f"the gate's score of {score:.3f} is {side} its threshold; {verdict.reason}"
        return replace(verdict, status=Status.ACCEPTED, reason=reason, score=score)

    if finding.alarm:
        finding = replace(finding, reason=f"{finding.reason} {action}")
    clients = tuple(map(judged, report.clients))
    return replace(report, clients=clients, gate=finding, protected=report.protected or acts)
