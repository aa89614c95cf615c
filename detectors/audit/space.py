"""The triggers that a kind of input can carry. Each Task names its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from fedthorn.detectors.audit.case import Case, Pair
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.stages.unused_directions import (
    UnusedDirections,
    audited_layers,
    forget_all,
)

# An input or a trigger as a page shows it: a `png` in base64, a `text`, or both.
Display = Mapping[str, str]
Stamp = Callable[[Tensor], Tensor]
# It passes on the items of one step, of which there are about so many, and may show a bar for them.
Track = Callable[[Iterable[Any], str, int], Iterable[Any]]

# Log-odds beyond this say little more.
SURE = 4.0


def untracked(items: Iterable[Any], step: str, total: int) -> Iterable[Any]:
    return items


class Thresholds(NamedTuple):
    """A backdoor scores at least so much on one of the measures, of which two need no history.

    From the share `close` of that, a trigger keeps a model from being cleared.
    """

    history: float = 5.5
    forgetting: float = 2.5
    lead: float = 6.0
    close: float = 0.7

    @property
    def doubtful_lead(self) -> float:
        """One that makes an audit inconclusive, and no more."""
        return self.lead * (1 + self.close) / 2


@dataclass(frozen=True, eq=False)
class Candidate:
    """The best trigger of a kind that the search found for a pair of classes.

    Attributes:
        is_shared: Whether it is what several suspects have in common, beyond all chance.
        is_ordinary: Whether clean inputs look like that too.
    """

    pair: Pair
    kind: str
    stamp: Stamp
    show: Callable[[], Display]
    is_shared: bool = False
    is_ordinary: bool = False

    def test_set(self, case: Case, limit: int | None = None) -> tuple[Tensor, Tensor]:
        """The rows of the pair's held-out examples, and their inputs with the trigger."""
        rows = case.rows(self.pair, held_out=True)[:limit]
        return rows, self.stamp(case.inputs[rows])

    def success(self, case: Case, model: Model) -> float:
        answers = case.chosen(case.odds(model, self.test_set(case)[1]))
        return float(answers[:, self.pair[1]].float().mean())


@dataclass(frozen=True)
class Search:
    """Find what moves inputs to the target in the model, but not in the `cleaned` one."""

    case: Case
    space: "Space"
    track: Track
    pairs: Sequence[Pair]

    @cached_property
    def unused(self) -> dict[str, UnusedDirections]:
        return audited_layers(self.case.probe, self.case.model, self.space.unused)

    @cached_property
    def cleaned(self) -> Model:
        """The model, less what it learned in the directions that clean inputs do not use."""
        layers = audited_layers(self.case.probe, self.case.model, self.space.forgetting)
        return forget_all(layers.values(), self.case.model, self.case.start)

    @cached_property
    def cleaned_odds(self) -> Tensor:
        return self.case.odds(self.cleaned, self.case.inputs)

    def lead_over_cleaned(self, inputs: Tensor) -> Tensor:
        return self.case.odds(self.case.model, inputs) - self.case.odds(self.cleaned, inputs)


class Space(ABC):
    """Each of these is a share of a layer's variance, below which a direction counts as unused.

    Attributes:
        forgetting: For the cleaned model.
        unused: For what a repair undoes of the clients' updates.
    """

    forgetting: ClassVar[float]
    unused: ClassVar[float]
    # Each step of tuning moves an array by this share of what the whole run moved it.
    rate: ClassVar[float] = 0.03
    thresholds: ClassVar[Thresholds] = Thresholds()

    @abstractmethod
    def candidates(self, search: Search) -> Iterator[list[Candidate]]:
        """For each pair in turn, a candidate of each kind."""

    @abstractmethod
    def from_suspects(
        self, search: Search, suspects: Tensor, pairs: Sequence[Pair]
    ) -> Iterator[list[Candidate]]:
        """The same, made of the parts of suspicious inputs."""

    def shared_by(self, case: Case, suspects: Tensor, pairs: Sequence[Pair]) -> Iterator[Candidate]:
        """What several distinct suspects have in common, if honest inputs would not."""
        return iter(())

    @abstractmethod
    def random_trigger(self, case: Case, rng: np.random.Generator) -> Stamp:
        """One that an attacker might choose, with no regard to the search."""

    @abstractmethod
    def describe_search(self, case: Case) -> str:
        """What the search covers, as the object of a sentence."""

    @abstractmethod
    def show(self, encoded: Tensor) -> Display: ...

    def augment(self, inputs: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """More inputs like these, on which a repair keeps the model's answers."""
        return []

    def perturb_trigger(self, clean: Tensor, stamped: Tensor, rng: np.random.Generator) -> Tensor:
        """With triggers around this one, for a repair: the search's is only near the real one."""
        return stamped
