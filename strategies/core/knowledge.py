"""What a server may know beyond its clients' replies."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol, Self, TypeGuard

import numpy as np
from numpy.typing import NDArray

from fedthorn.errors import InputError, printable
from fedthorn.strategies.core.layout import LARGEST_VALUE, Model
from fedthorn.strategies.core.updates import Indices
from fedthorn.strategies.numerics.arrays import Vector

ServerUpdate = Callable[[Model], Model]


class LayerInputs(NamedTuple):
    """What one layer was given on clean examples.

    Attributes:
        weight, bias: The names of its arrays in the model.
        rows: One row for each input. For a convolution these are patches, and for an embedding
            the numbers of the entries that were looked up.
        transposed: Whether the weight is stored as inputs x outputs.
    """

    weight: str
    bias: str | None
    rows: NDArray[Any]
    transposed: bool = False


@dataclass(frozen=True)
class Training:
    """SGD with momentum 0.9 on the probe's loss, in training mode, with a step for each batch.

    Attributes:
        batches: The numbers of each step's examples.
        parameters: The names of the arrays to train.
        rate: The learning rate. A negative one climbs the loss.
        largest_gradient: A gradient is cut to this norm.
        pull: The loss gains this times the distance from the starting weights.
        seed: For dropout.

    Example:
        >>> import torch
        >>> probe = fedthorn.Reference(torch.nn.Linear(2, 2, bias=False), torch.eye(2), [0, 1])
        >>> training = fedthorn.Training([np.arange(2)] * 3, ["weight"], 0.1, largest_gradient=5)
        >>> model, losses = probe.trained({"weight": np.zeros((2, 2), np.float32)}, training)
        >>> bool(losses[-1] < losses[0])
        True
    """

    batches: Sequence[Indices]
    parameters: Sequence[str]
    rate: float
    largest_gradient: float
    pull: float = 0.0
    seed: int = 0


class Probe(Protocol):
    """Runs given weights on clean examples. `fedthorn.Reference` does so with torch."""

    @property
    def labels(self) -> NDArray[Any] | None:
        """Each example's class, if it has one and that is known."""

    @property
    def has_own_loss(self) -> bool:
        """Whether the outputs are something else than class scores, with a loss of their own."""

    def __len__(self) -> int:
        """How many examples it has."""

    def logits(self, model: Model, limit: int | None = None) -> NDArray[Any]:
        """A row of class scores, or of other outputs, for each example or the first `limit`."""

    def own_losses(self, model: Model) -> NDArray[np.float64]:
        """Only if it `has_own_loss`. The function `losses` serves for any probe."""

    def layer_inputs(self, model: Model) -> list[LayerInputs]:
        """What each linear, convolutional and embedding layer is given."""

    def features(self, model: Model, limit: int) -> NDArray[Any]:
        """What the last layer is given: a row for each of the first `limit` examples."""

    def on_noise(self, count: int, seed: int, labels: Indices | None = None) -> "Probe":
        """The same module, with random inputs in place of the examples."""

    def trained(self, model: Model, training: Training) -> tuple[Model, Vector]:
        """The model after the steps, and the loss before each."""


def has_loss(probe: Probe | None) -> TypeGuard[Probe]:
    """Whether `losses` can tell a good model from a bad one."""
    return probe is not None and (probe.has_own_loss or probe.labels is not None)


def losses(probe: Probe, model: Model) -> NDArray[np.float64]:
    """The loss on each example, which for classes is the cross-entropy. Infinite if it is broken.

    A probe's own loss may be negative or on any scale. One that couples the rows is the same for
    all.
    """
    if probe.has_own_loss:
        own = probe.own_losses(model)
        return own if np.isfinite(own).all() else np.full(len(own), np.inf)
    logits = probe.logits(model).astype(float)
    if probe.labels is None or not np.isfinite(logits).all():
        return np.full(len(logits), np.inf)
    true = logits[np.arange(len(logits)), probe.labels]
    return np.asarray(np.logaddexp.reduce(logits, axis=1) - true)


@np.errstate(invalid="ignore")
def answers(probe: Probe, model: Model, limit: int | None = None) -> NDArray[Any]:
    """The probabilities of the classes, or other outputs as they are."""
    logits = probe.logits(model, limit)
    if probe.has_own_loss:
        return logits
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))


@np.errstate(invalid="ignore", over="ignore")
def moved(probe: Probe, before: NDArray[Any], after: NDArray[Any]) -> Vector:
    """How far each of the `answers` has moved, from 0 to 1, or NaN for a broken model.

    That is the total variation of probabilities. For other outputs, it is that of two normal
    distributions around them, which are as wide as the outputs vary among the examples.
    """
    if not probe.has_own_loss:
        return np.asarray(np.abs(after - before).sum(axis=1) / 2, float)
    spread = np.sqrt(before.var(axis=0, dtype=np.float64).sum()) + 1e-12
    distances = np.linalg.norm(after - before, axis=1) / spread
    return np.array([math.erf(distance / math.sqrt(8)) for distance in distances])


class Source(StrEnum):
    """Where a defense got clean examples from."""

    REFERENCE = "reference"
    CLIENTS = "clients"
    NONE = "none"


@dataclass(frozen=True)
class Knowledge:
    """
    Attributes:
        server_update: Trains a copy of a model on the server's data, and returns it.
        probe: The server's own clean examples.
        asks_clients: Whether clients take the steps that a stage asks of them, on their own data.
        sizes: The example counts that the operator stated. They replace the clients' claims.
        vouched: The clients that the operator knows to be honest.
        ranks: How many rows of its adapters each client uses in this round. Some pad with zeros.
    """

    server_update: ServerUpdate | None = None
    probe: Probe | None = None
    asks_clients: bool = False
    sizes: Mapping[str, float] = field(default_factory=dict)
    vouched: frozenset[str] = frozenset()
    ranks: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        server_update: ServerUpdate | None,
        reference: Probe | None,
        sizes: Mapping[Any, float] | None,
        vouch: Collection[str | int] | str | int,
    ) -> Self:
        """From a user's arguments."""
        if reference is not None and not hasattr(reference, "layer_inputs"):
            raise InputError("reference must be a fedthorn.Reference(model, inputs, labels).")
        if not (sizes is None or isinstance(sizes, Mapping)):
            raise InputError("sizes must map clients' names to their numbers of examples.")
        for client, size in (sizes or {}).items():
            if not isinstance(size, Real) or not 0 < float(size) < LARGEST_VALUE:
                raise InputError(f"The size of '{printable(client)}' must be a positive number.")
        stated = {str(client): float(size) for client, size in (sizes or {}).items()}
        names = (
            list(vouch) if isinstance(vouch, Iterable) and not isinstance(vouch, str) else [vouch]
        )
        if not all(isinstance(name, str | Integral) for name in names):
            raise InputError("vouch must be a list of clients' names.")
        return cls(server_update, reference, False, stated, frozenset(map(str, names)))

    def check_fits(self, model: Model) -> None:
        """Refuse a `Reference` whose module is of another architecture."""
        if check := getattr(self.probe, "check_fits", None):
            check(model)

    def arguments(self) -> dict[str, Any]:
        """The reverse of `of`."""
        given = {"server_update": self.server_update, "reference": self.probe}
        return given | {"sizes": self.sizes, "vouch": self.vouched}

    @property
    def source(self) -> Source:
        if self.probe is not None:
            return Source.REFERENCE
        return Source.CLIENTS if self.asks_clients else Source.NONE
