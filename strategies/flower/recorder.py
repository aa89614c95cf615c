"""Recording a round in the run folder. Every loop does it through this one class."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedthorn.runs.checkpoints import Checkpoint
from fedthorn.runs.formats import Record
from fedthorn.runs.history import Span, narrowed
from fedthorn.runs.writer import RunWriter
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.validation import Intake
from fedthorn.strategies.core.verdicts import RoundReport
from fedthorn.strategies.flower.base import DefendedBase
from fedthorn.strategies.flower.callbacks import Callback
from fedthorn.strategies.lora.products import Products
from fedthorn.strategies.numerics.count_sketch import WIDEST, count_sketch
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.strategies.numerics.threads import in_order

# The most values of one round that are held at once, however many clients reply.
MOST_VALUES = 1 << 23


class Recorder(Callback):
    """Writes each round's record, checkpoint, model and history of clients' updates."""

    writer: RunWriter

    def __init__(self, strategy: DefendedBase) -> None:
        self.strategy = strategy
        # Inside a privacy wrapper the updates have no noise yet, so they leave no history.
        self._history_bytes = 0.0 if strategy.wrapped.is_private else strategy.history_mb * 1e6
        self._span: Span | None = None

    def on_replies(self, number: int, intake: Intake, products: Products) -> None:
        """The updates are sketched here, since the replies are freed before the round ends."""
        if self._history_bytes and len(intake.updates) and not intake.first:
            self._span = _sketch(intake.updates, self.strategy.seed)

    def start(self, model: Model) -> None:
        """Begin to write, from the first model or from that of the checkpoint."""
        self.writer.start(self.whole_model(model))

    def record(self, loop_round: int, started: float, model: Model, figures: Record) -> None:
        """Write the round that the loop calls `loop_round`, begun at this `time.perf_counter()`."""
        number, reports = self.writer.rounds + 1, self.strategy.reports
        if reports and reports[-1].round == loop_round:
            report = reports[-1]
        else:  # it never reached the defense, as when the strategy sampled nobody
            report = RoundReport(number, (), updated=False, protected=False)
        record = report.to_dict() | {"round": number} | figures
        record["notes"] = [*report.notes, *figures.get("notes", ())]
        record["seconds"] = round(time.perf_counter() - started, 3)
        parts, span, self._span = {"model": model}, self._span, None
        # Otherwise a wrapper around us may add noise, which the state and the history lack.
        if self.writer.facts.get("resumable", True):
            parts |= self.strategy.snapshot()
        else:
            span = None
        self.write(record, self.checkpoint(number, parts), self.whole_model(model), span)

    def write(
        self, record: Record, checkpoint: Checkpoint, model: Model, span: Span | None
    ) -> None:
        """All that goes to the disk for a round. It reads nothing of the strategy."""
        if span:  # before the round counts, since resuming drops the history of later ones
            span = replace(span, first=checkpoint.round, last=checkpoint.round)
            self.writer.clients_history.add(span, self._history_bytes)
        self.writer.add(record, checkpoint, model)

    def checkpoint(self, number: int, parts: dict[str, Model]) -> Checkpoint:
        """The model and the strategy's state, with whatever else the loop needs to resume."""
        return Checkpoint(number, parts)

    def whole_model(self, model: Model) -> Model:
        """The model to publish, where clients train only a part of it."""
        return model


def _sketch(updates: Updates, seed: int) -> Span:
    key = int(stream(seed, "history").integers(2**63))
    width = min(WIDEST, 1 << (MOST_VALUES // len(updates)).bit_length() - 1)
    sums = np.stack(list(in_order(partial(_direction, updates, key, width), updates.models)))
    turns = np.ones(len(updates), np.int64)
    return Span(0, 0, updates.ids, sums, turns, list(updates.layout.parameters), key)


@np.errstate(over="ignore", invalid="ignore")
def _direction(updates: Updates, key: int, width: int, model: Model) -> NDArray[np.float32]:
    steps = (np.subtract(model[n], updates.base[n], dtype="f4") for n in updates.layout.parameters)
    sketch = count_sketch(steps, updates.size, key)
    length = np.float32(np.sqrt(np.einsum("i,i", sketch, sketch, dtype=float)))
    unit = np.divide(sketch, length, out=sketch) if 0 < length < np.inf else np.zeros_like(sketch)
    return narrowed(unit, width) if width < len(unit) else unit
