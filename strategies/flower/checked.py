"""What our Flower strategies share: replies are checked on arrival, and let go afterwards."""

import gc
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedthorn.strategies.core.validation import Intake
from fedthorn.strategies.core.verdicts import RoundReport
from fedthorn.strategies.flower.replies import Inbox

OnRound = Callable[[RoundReport], object]
Aggregated = tuple[ArrayRecord | None, MetricRecord | None]

# A collection takes a tenth of a second, so small rounds share one.
COLLECT_AFTER_BYTES = 100 << 20

log = logging.getLogger("flwr")


class CheckedStrategy(Strategy):
    """A subclass's `configure_train` must call `await_replies`."""

    inbox: Inbox | None = None
    on_round: OnRound | None
    reports: list[RoundReport]
    _uncollected_bytes = 0

    def await_replies(self, inbox: Inbox) -> None:
        """Note what is being sent, and make room for the answers."""
        self.inbox = inbox
        # Flower's records form reference cycles, so earlier replies live until the collector runs.
        if self._uncollected_bytes > COLLECT_AFTER_BYTES:
            gc.collect()
            self._uncollected_bytes = 0

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        return self.conclude(server_round, *self.receive(replies))

    def receive(self, replies: Iterable[Message]) -> tuple[Intake, Mapping[str, Message]]:
        if self.inbox is None:
            raise RuntimeError("configure_train must be called before aggregate_train.")
        by_client = self.inbox.by_client(replies)
        self._uncollected_bytes += len(by_client) * self.inbox.arrays.count_bytes()
        return self.inbox.admit(by_client), by_client

    @abstractmethod
    def conclude(self, number: int, intake: Intake, replies: Mapping[str, Message]) -> Aggregated:
        """Turn a round's checked replies into the new model."""

    def publish(self, report: RoundReport) -> None:
        self.reports.append(report)
        log.log(logging.WARNING if report.notes else logging.INFO, "%s", report)
        if self.on_round:
            self.on_round(report)

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        """Flower's own `start`, with the same arguments, in half the memory.

        Flower keeps a round's replies in a variable until all of the next round's have arrived.
        So it gets them as an iterator, which holds nothing once it has been read.
        """
        loop = cast(Strategy, _Loop(self, grid))
        return Strategy.start(loop, cast(Grid, loop), *arguments, **options)


class _Loop:
    """Stands between Flower's loop and both the strategy and the grid, which see no change."""

    def __init__(self, strategy: Strategy, grid: Grid) -> None:
        self._strategy, self._grid = strategy, grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # Flower logs the strategy's name
        return type(self._strategy)

    def send_and_receive(self, messages: Iterable[Message], timeout: float) -> Iterator[Message]:
        return iter(self._grid.send_and_receive(messages, timeout=timeout))

    def configure_train(self, number: int, arrays: Any, config: Any, _: Grid) -> Iterable[Message]:
        return self._strategy.configure_train(number, arrays, config, self._grid)

    def configure_evaluate(self, number: int, arrays: Any, config: Any, _: Grid) -> Any:
        return self._strategy.configure_evaluate(number, arrays, config, self._grid)

    def aggregate_train(self, number: int, replies: Iterable[Message]) -> Aggregated:
        return self._strategy.aggregate_train(number, list(replies))

    def aggregate_evaluate(self, number: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self._strategy.aggregate_evaluate(number, list(replies))
