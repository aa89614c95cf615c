"""What a rule can do with the clients' models, beyond reading their numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.core.defense import Round
from fedthorn.strategies.core.knowledge import Probe
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.merge import median_array, moved_array
from fedthorn.strategies.core.updates import Indices, Updates
from fedthorn.strategies.numerics.arrays import Vector


@dataclass(frozen=True)
class Training:
    """SGD with momentum 0.9 on the cross-entropy, in training mode, with a step for each batch.

    Attributes:
        batches: The numbers of each step's examples.
        parameters: The names of the arrays to train.
        rate: The learning rate. A negative one climbs the loss.
        largest_gradient: A gradient is cut to this norm.
        pull: The loss gains this times the distance from the starting weights.
        seed: For dropout.
    """

    batches: Sequence[Indices]
    parameters: Sequence[str]
    rate: float
    largest_gradient: float
    pull: float = 0.0
    seed: int = 0


@runtime_checkable
class Workbench(Probe, Protocol):
    """A probe that also gives features, makes up inputs, and trains."""

    def __len__(self) -> int:
        """How many examples it has."""

    def features(self, model: Model, limit: int) -> NDArray[Any]:
        """What the last layer is given: a row for each of the first `limit` examples."""

    def on_noise(self, count: int, seed: int, labels: Indices | None = None) -> "Workbench":
        """The same model, with random inputs in place of the examples."""

    def trained(self, model: Model, training: Training) -> tuple[Model, Vector]:
        """The model after the steps, and the loss before each."""


class RunsModel:
    """For a rule that is refused unless the server has clean examples and the model."""

    needs_examples: ClassVar[bool] = True
    runs_model: ClassVar[bool] = True


def workbench(round: Round) -> Workbench:
    return cast(Workbench, round.probe)


def batches(count: int, size: int, epochs: int, rng: np.random.Generator) -> list[Indices]:
    """Of nearly equal sizes, since BatchNorm cannot train on a last batch of one."""
    parts = min(-(-count // size), count // 2)
    return [part for _ in range(epochs) for part in np.array_split(rng.permutation(count), parts)]


def models_of(updates: Updates, own: float = 1.0, shift: Vector | None = None) -> Iterator[Model]:
    """Each row as a whole model: the base, plus `own` x the update, plus `shift`."""
    base, layout = updates.base, updates.layout
    # Once rows are no longer the replies one for one, nobody's own buffers belong to them.
    replies = updates.models
    if len(replies) != len(updates):
        medians = {name: median_array(updates, name) for name in layout.buffers}
        replies = (medians,) * len(updates)
    for row, reply in enumerate(replies):
        if own == 1 and shift is None and not updates.transforms:
            yield reply
            continue
        step = updates.take([row]).combine([own]) + (0 if shift is None else shift)
        yield {**reply, **{n: moved_array(base[n], step[at]) for n, at in layout.spans.items()}}


def tamed(values: NDArray[Any]) -> NDArray[np.float64]:
    """A broken model's outputs as finite numbers, far from any sound model's."""
    largest = float(np.finfo(np.float32).max)
    return np.asarray(np.nan_to_num(values.astype(float), nan=largest).clip(-largest, largest))
