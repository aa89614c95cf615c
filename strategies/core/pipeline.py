"""A pipeline is one rule, the stages around it, and perhaps a gate before them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from fedthorn.strategies.core.defense import Defense
from fedthorn.strategies.core.knowledge import Knowledge, Source
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.stage import Effect, Part, Round, Stage
from fedthorn.strategies.core.state import State
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.verdicts import GateReport


class KeepModel(Exception):
    """Ends a round early, for the reason given. It is no failure."""


@dataclass(frozen=True)
class ChainState:
    """The state of a rule and of each of its stages."""

    rule: State = field(default_factory=dict)
    stages: Mapping[str, State] = field(default_factory=dict)


@dataclass(frozen=True)
class PipelineState:
    """All that a pipeline remembers between rounds.

    Attributes:
        fallback: The state of the defense to which the gate gives a round.
        most_asked: The most clients that were ever asked in one round.
        last_adapters: LoRA's factors before the last round, along which momentum partly lies.
    """

    defense: ChainState = ChainState()
    gate: State = field(default_factory=dict)
    fallback: ChainState = ChainState()
    most_asked: int = 0
    last_adapters: State = field(default_factory=dict)


class NamedStage(NamedTuple):
    """`name` is the key of its state, such as "Clip-1". `is_explicit` if the user asked for it."""

    name: str
    stage: Stage
    is_explicit: bool


@dataclass(frozen=True)
class Pipeline:
    """A rule, with its stages in the order in which they act. `make_defense` builds one."""

    rule: Defense
    stages: tuple[NamedStage, ...]
    name: str
    gate: "GateStage | None" = None

    def __str__(self) -> str:
        return self.name

    @property
    def parts(self) -> list[Part]:
        return [self.rule, *(named.stage for named in self.stages)]

    @property
    def root_samples(self) -> int:
        own = max(part.root_samples for part in self.parts)
        return (
            max(own, self.gate.fallback.root_samples) if self.gate and self.gate.fallback else own
        )

    @property
    def min_replies(self) -> int:
        return self.rule.min_replies

    @property
    def runs_model(self) -> bool:
        return any(part.runs_model for part in self.parts)

    @property
    def needs_labels(self) -> bool:
        """Whether a part cares what labels the examples have."""
        return any(p.needs_labels or p.needs_loss or p.needs_classes for p in self.parts)

    @property
    def reshapes(self) -> bool:
        return any(part.reshapes for part in self.parts)

    @property
    def is_bare(self) -> bool:
        """Whether it is the control, which averages every array as Flower's FedAvg does."""
        return self.rule.is_mean and not self.stages and not self.gate

    @property
    def combines(self) -> bool:
        """Whether a wrapped strategy gets one combined reply, and not the kept ones."""
        return not self.rule.is_mean or any(
            stage.mixes or stage.overrides(Stage.on_step) for _, stage, _ in self.stages
        )

    def source(self, known: Knowledge) -> Source:
        """Where it gets clean examples from, if it uses any."""
        if self.root_samples:
            return Source.REFERENCE
        parts = self.parts
        if known.source == Source.CLIENTS:
            parts = [stage for _, stage, is_explicit in self.stages if is_explicit]
        uses_examples = self.runs_model or any(part.needs_examples for part in parts)
        return known.source if uses_examples else Source.NONE

    def check(self, replies: int) -> None:
        for _, stage, _ in self.stages:
            stage.check(replies)
            replies = stage.rows(replies)
        self.rule.check(replies)

    def client_step(self, number: int, sampled: int) -> Stage | None:
        """The first stage that one which the user named asks the clients to apply in this round."""
        asked = (stage.client_step(number, sampled) for _, stage, named in self.stages if named)
        return next(filter(None, asked), None)


@dataclass(frozen=True)
class GateEffect(Effect[Updates]):
    """A gate can also give the round to another defense, or let only a `share` of its step by."""

    finding: GateReport | None = None
    instead: Pipeline | None = None
    share: float = 1.0


class GateStage(Stage, ABC):
    """The stage that sees a round first. `fedthorn.detectors.gate` implements it."""

    @abstractmethod
    def on_updates(self, updates: Updates, round: Round[Any]) -> GateEffect: ...

    @property
    @abstractmethod
    def fallback(self) -> Pipeline | None:
        """The defense that the user chose to take a round after an alarm."""

    @abstractmethod
    def map_fallback(self, change: Callable[[Pipeline], Pipeline]) -> Self: ...

    @abstractmethod
    def fitted(self, fit: Callable[[Pipeline], Pipeline], only_excludes: bool) -> Self:
        """The gate for one wrapped strategy, to which `fit` suits a defense."""

    @abstractmethod
    def check_fits(self, model: Model, buffers: Sequence[str] | None) -> None:
        """Raise InputError if the detector was trained for another model."""

    @abstractmethod
    def facts(self) -> dict[str, str]:
        """Its settings, for a run's report."""
