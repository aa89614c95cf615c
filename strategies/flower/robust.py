"""The Flower strategies: FedAvg's arguments and sampling, with a defense in place of the mean."""

import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedthorn.config.specs import Spec
from fedthorn.strategies.aggregation import Aggregate, ServerUpdate, defend, ready_defense
from fedthorn.strategies.core.defense import Defense, State
from fedthorn.strategies.core.validation import Intake
from fedthorn.strategies.core.verdicts import RoundReport, Status
from fedthorn.strategies.defenses import feddlad, make_defense, thorn
from fedthorn.strategies.flower.checked import Aggregated, CheckedStrategy, OnRound
from fedthorn.strategies.flower.metrics import clean_metrics
from fedthorn.strategies.flower.replies import Inbox, registered_names
from fedthorn.strategies.flower.wire import encode

log = logging.getLogger("flwr")


class RobustStrategy(CheckedStrategy, FedAvg):
    """Any defense as a Flower strategy. Clients stay as they are.

    Args:
        defense: A spec such as "median" or "feddlad(pardon=3)", or a defense object.
        on_round: Called with each round's `RoundReport`. Flower's log gets it too.
        seed: For defenses that draw random numbers. Secret and random by default.
        buffers: Glob patterns for the arrays to merge by median, in place of the usual names.
        server_update: For FLTrust: trains a copy of a model on the server's data and returns it.
        **fedavg_arguments: Those of Flower's `FedAvg`, such as `fraction_train`.

    Attributes:
        reports: Every round's `RoundReport` so far.
        state: The defense's memory, as named arrays.
    """

    def __init__(
        self,
        defense: str | Defense = "thorn",
        *,
        on_round: OnRound | None = None,
        seed: int | None = None,
        buffers: Sequence[str] | None = None,
        server_update: ServerUpdate | None = None,
        **fedavg_arguments: Any,
    ) -> None:
        super().__init__(**fedavg_arguments)
        self.defense = ready_defense(defense, server_update)
        self.on_round = on_round
        self.seed = secrets.randbits(63) if seed is None else seed
        self.buffers = buffers
        self.server_update = server_update
        self.state: State = {}
        self.reports = []

    def summary(self) -> None:
        log.info("\t├──> Defense: %s", self.defense)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self.expect(arrays, messages, registered_names(grid))
        return messages

    def expect(
        self,
        arrays: ArrayRecord,
        messages: Sequence[Message],
        names: Mapping[int, str],
        offline: Sequence[str] = (),
    ) -> None:
        """Remember what is being sent, since Flower does not pass it to `aggregate_train`."""
        keys = self.arrayrecord_key, self.weighted_by_key
        self.await_replies(Inbox(arrays, messages, names, self.buffers, *keys, offline))

    def conclude(self, number: int, intake: Intake, replies: Mapping[str, Message]) -> Aggregated:
        result = self.decide(number, intake)
        self.publish(result.report)
        return encode(result.model), self.train_metrics(result.report, replies)

    def decide(self, server_round: int, intake: Intake) -> Aggregate:
        result = defend(
            self.defense, intake, server_round, self.seed, self.state, self.server_update
        )
        self.state = result.state
        return result

    def train_metrics(
        self, report: RoundReport, replies: Mapping[str, Message]
    ) -> MetricRecord | None:
        """The metrics of the clients whose updates counted."""
        valid = [v for v in report.clients if v.status not in (Status.INVALID, Status.NO_REPLY)]
        cleaned = clean_metrics((replies[v.client] for v in valid), self.weighted_by_key)
        contents = [r.content for r, v in zip(cleaned, valid, strict=True) if v.status.counted]
        return self.train_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return super().aggregate_evaluate(
            server_round, clean_metrics(replies, self.weighted_by_key)
        )


class FedDLAD(RobustStrategy):
    """FedDLAD in place of Flower's `FedAvg`: `FedDLAD(fraction_train=0.5)`.

    It takes `RobustStrategy`'s arguments, and the defense's options: `trusted`, `pardon`, `mu`,
    `cof`, `clip`, `iqr` and `outliers`.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(_take_defense("feddlad", feddlad.FedDLAD, arguments), **arguments)


class Thorn(RobustStrategy):
    """Our own defense in place of Flower's `FedAvg`: `Thorn(fraction_train=0.5)`.

    It takes `RobustStrategy`'s arguments, and the defense's options: `limit`, `memory`, `mu`,
    `clip`, `momentum`, `spiky`, `tidy` and `contrary`.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(_take_defense("thorn", thorn.Thorn, arguments), **arguments)


def _take_defense(name: str, kind: Any, arguments: dict[str, Any]) -> Defense:
    """Make a defense from its options, and remove those from `arguments`."""
    names = [option.name for option in fields(kind) if option.name in arguments]
    return make_defense(Spec(name, {option: arguments.pop(option) for option in names}))
