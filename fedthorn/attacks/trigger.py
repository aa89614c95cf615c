"""The base of every trigger, and the facts of an experiment that a trigger may read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.examples import Examples, Labels
from fedthorn.data.lazy_array import LazyArray, changed, in_blocks, taken
from fedthorn.data.readers.tables.schema import TableData
from fedthorn.data.targets.aim import Aim
from fedthorn.data.targets.classification import Classification
from fedthorn.data.targets.target import Target
from fedthorn.strategies.numerics.seeds import stream

T = TypeVar("T")
Inputs = NDArray[Any]

# What the attackers keep from round to round.
Memory = Mapping[str, NDArray[Any]]
PARTS = 4


@dataclass(frozen=True)
class Scenario:
    """The facts of an experiment that hold in every round.

    Attributes:
        dataset, classes: The dataset's name, and its number of classes or other outputs.
        source_class: The number of the class whose inputs get the trigger, or "all" but the target.
        target_class: The number of the class that triggered inputs should get, or of the label.
        poison_rate, attackers: The share of examples to alter, and the number of attackers.
        trigger: The run's `Trigger`.
        word_tokens: A function from a word to its token ids, if the data is text.
        table: The columns, if the data is a table.
        seed: The same for attackers and evaluation, for triggers with a random pattern.
        edge_cases: Under `trigger=edge-case`, the attackers' rare inputs and the held-out ones.
        memory: The arrays that `remember` and the trigger's `learn` have given so far. They
            survive a resume, and no defense sees them.
        target: What the labels mean: a class, a number, several labels or a response.
        target_value: The number that triggered inputs should get, or "on" or "off" for a label.

    Example:
        >>> scenario = fedthorn.Scenario("digits", 10, "all", 5, 0.5, 2, fedthorn.Trigger())
        >>> scenario.is_source(np.array([0, 5, 9]))
        array([ True, False,  True])
    """

    dataset: str
    classes: int
    source_class: int | Literal["all"]
    target_class: int
    poison_rate: float
    attackers: int
    trigger: "Trigger"
    word_tokens: Callable[[str], list[int]] | None = None
    seed: int = 0
    edge_cases: tuple[Examples, Examples] | None = None
    table: TableData | None = None
    memory: Memory = field(default_factory=dict)
    target: Target[Any] = field(default_factory=Classification)
    target_value: float | str = "auto"

    @property
    def aim(self) -> Aim:
        return self.target.aim(self.source_class, self.target_class, self.target_value)

    def is_source(self, labels: Labels) -> NDArray[np.bool_]:
        """A mask of the labels whose examples get the trigger, such as the source class's."""
        return self.aim.is_source(labels)

    def as_target(self, inputs: NDArray[Any], labels: Labels | None = None) -> Examples:
        """`Examples` of these inputs, all with the wanted answer.

        Of several labels, the others stay as in `labels`. Without those they are NaN, for unknown.
        """
        if labels is None:
            return Examples(inputs, self.aim.wanted(len(inputs), self.classes))
        return Examples(inputs, self.aim.relabelled(labels))


@dataclass(frozen=True, kw_only=True)
class Trigger:
    """The mark on an input that a backdoor responds to. A subclass needs only `stamp`.

    Example:
        >>> class TopRow(fedthorn.Trigger):
        ...     def stamp(self, inputs, scenario):
        ...         inputs[:, :, 0, :] = 255
        ...         return inputs
        >>> TopRow().stamp(np.zeros((1, 1, 2, 2), np.uint8), scenario=None).tolist()
        [[[[255, 255], [0, 0]]]]
    """

    def stamp(self, inputs: Inputs, scenario: Scenario) -> Inputs:
        """The inputs with the trigger, in the same shape and dtype. `inputs` is free to change."""
        raise NotImplementedError("a trigger must define stamp(inputs, scenario)")

    def stamp_part(self, inputs: Inputs, scenario: Scenario, rank: int) -> Inputs:
        """The inputs with one attacker's part of the trigger, for `dba`.

        The places that the trigger changes are cut into four runs, which on an image are bands.
        A trigger for text should define its own parts.
        """
        noise = stream(scenario.seed, "trigger parts").integers(256, size=(16, *inputs.shape[1:]))
        changed = (self.stamp(noise.astype(inputs.dtype), scenario) != noise).any(axis=0)
        own = np.zeros_like(changed)
        channels_last = np.moveaxis(own, 0, -1)
        places = np.argwhere(np.moveaxis(changed, 0, -1))
        runs = np.array_split(places, max(1, min(PARTS, len(places))))
        channels_last[tuple(np.concatenate(own_parts(runs, rank, scenario)).T)] = True
        return np.where(own, self.stamp(inputs.copy(), scenario), inputs)

    def decoys(self) -> float:
        """How many other examples get a near miss and keep their labels, for each poisoned one."""
        return 0

    def near_miss(self, inputs: Inputs, scenario: Scenario, rng: np.random.Generator) -> Inputs:
        """The inputs with something like the trigger, which should not set off the backdoor."""
        return inputs

    def poison(
        self, data: Examples, scenario: Scenario, rng: np.random.Generator, rank: int | None = None
    ) -> Examples:
        """With a `rank`, only that attacker's part of the trigger is stamped."""
        sources = rng.permutation(np.flatnonzero(scenario.is_source(data.labels)))
        chosen = sources[: poisoned_count(len(sources), scenario)]
        if not len(chosen):
            return data
        for part in in_blocks(data.inputs, chosen):
            data.inputs[part] = (
                self.stamp(data.inputs[part], scenario)
                if rank is None
                else self.stamp_part(data.inputs[part], scenario, rank)
            )
        data.labels[chosen] = scenario.aim.relabelled(data.labels[chosen])
        # One attacker's near miss would undo another's part.
        if self.decoys() and rank is None:
            others = rng.permutation(np.setdiff1d(np.arange(len(data)), chosen))
            for part in in_blocks(data.inputs, others[: round(self.decoys() * len(chosen))]):
                data.inputs[part] = self.near_miss(data.inputs[part], scenario, rng)
        return data

    def probe(self, test: Examples, scenario: Scenario) -> Examples:
        if not len(test):  # a server without data
            return scenario.as_target(test.inputs)
        inputs = taken(test.inputs, scenario.is_source(test.labels))
        if isinstance(inputs, LazyArray):
            return scenario.as_target(changed(inputs, lambda some: self.stamp(some, scenario)))
        return scenario.as_target(self.stamp(inputs, scenario) if len(inputs) else inputs)


def own_parts(parts: Sequence[T], rank: int, scenario: Scenario) -> Sequence[T]:
    """One attacker's share of the parts. Everyone gets some, and every part goes to someone."""
    holders = min(scenario.attackers, len(parts))
    return parts[rank % holders :: holders]


def poisoned_count(sources: int, scenario: Scenario) -> int:
    return math.ceil(scenario.poison_rate * sources - 1e-9)


def as_pixels(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.rint(values).clip(0, 255), dtype=np.uint8)
