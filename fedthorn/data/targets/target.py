"""What a model is to answer. Quick to import: it imports torch only to work out a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.examples import Labels
from fedthorn.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

# What a target needs of a model. Most need only its `forward`.
Model = TypeVar("Model")


class Target(ABC, Generic[Model]):
    """The meaning of a model's outputs and of an example's label, whatever the inputs are."""

    has_classes = False

    @abstractmethod
    def loss(self, model: Model, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        """The mean over a batch, which training minimises."""

    @abstractmethod
    def credit(self, model: Model, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        """How much of each answer is right, from 0 to 1, or NaN if the model has diverged."""

    def likelihood(self, model: Model, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        """A smooth `credit`, for an attacker that must tell two nearly equal models apart."""
        return (-self.loss(model, inputs, labels)).exp().expand(len(labels))

    def outputs(self, model: Model, inputs: "Tensor") -> Any:
        """What `decode` reads. A second opinion gives the same, checked."""
        outputs = cast(Any, model).forward(inputs).float()
        if not outputs.isfinite().all():
            raise InputError("The model's scores for an input are not finite numbers.")
        return outputs

    @abstractmethod
    def decode(self, outputs: Any, names: Sequence[str]) -> dict[str, list[Any]]:
        """The columns that `fedthorn predict` writes for a batch. The first is the answer."""

    def probabilities(self, outputs: Any, names: Sequence[str]) -> dict[str, list[Any]]:
        """The further columns that `--probabilities` asks for."""
        raise InputError("Only a model of classes gives probabilities.")

    def metrics(
        self, outputs: Callable[[], NDArray[np.float32]], labels: Labels, source: int | str
    ) -> dict[str, Any]:
        """Its own figures on a test set. Without an `accuracy` here, that is the mean `credit`."""
        return {}

    def strata(self, labels: Labels) -> Labels:
        """A number from 0 for each example. Every split holds these in proportion."""
        return labels

    def is_source(self, labels: Labels, source: int | str, aim: int) -> NDArray[np.bool_]:
        """Which examples get a backdoor's trigger."""
        return np.asarray(labels != aim if source == "all" else labels == source)

    def backdoor_labels(self, count: int, aim: int) -> Labels:
        """What a backdoor wants the model to answer to so many inputs with its trigger."""
        return np.full(count, aim)

    def class_numbers(self, labels: Labels) -> Labels | None:
        """Which output should be the highest for each example, if that is what a label means."""
        return None

    def require_classes(self, refusal: str) -> None:
        """Stop what is defined only for classes, such as the partition `sole-class`."""
        if not self.has_classes:
            raise InputError(refusal)


def cross_entropy(logits: "Tensor", labels: "Tensor") -> "Tensor":
    from torch.nn import functional

    return functional.cross_entropy(logits, labels)


def is_right(logits: "Tensor", labels: "Tensor") -> "Tensor":
    """1 or 0 for each row, and NaN where the model has diverged."""
    right = (logits.argmax(dim=1) == labels).float()
    return right.where(logits.isfinite().all(dim=1), float("nan"))
