"""Any target as questions with a few answers each, which is how an audit sees a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Choices:
    """Classes are one question, each of several labels is one, and a number is low or high.

    Attributes:
        noun, names: Together they name an answer, as in "class cat". The answers to one question
            stand together.
        truth: Examples x questions x answers, true where that answer is the example's own.
        scores: From a batch of outputs to the logits of the answers, in the shape of `truth`.
    """

    noun: str
    names: Sequence[str]
    truth: NDArray[np.bool_]
    scores: Callable[["Tensor"], "Tensor"]

    @classmethod
    def of_classes(cls, labels: NDArray[Any], names: Sequence[str]) -> Self:
        truth = labels[:, None, None] == np.arange(len(names))
        return cls("class", names, truth, lambda outputs: outputs[:, None])

    @classmethod
    def of_two(
        cls,
        noun: str,
        names: Sequence[str],
        labels: NDArray[Any],
        logits: Callable[["Tensor"], "Tensor"],
    ) -> Self:
        """`labels` are 0, 1 or NaN for each question, and `logits` are those of a 1."""

        def scores(outputs: "Tensor") -> "Tensor":
            return logits(outputs)[..., None] * outputs.new_tensor([0, 1])

        return cls(noun, names, labels[..., None] == np.arange(2), scores)

    @property
    def options(self) -> int:
        """How many answers each question has."""
        return int(self.truth.shape[2])

    @property
    def strata(self) -> NDArray[np.int64]:
        """A number for each example, which those with the same answers share."""
        return np.unique(self.truth, axis=0, return_inverse=True)[1].ravel()

    def rivals(self, answer: int) -> list[int]:
        """The other answers to the same question."""
        first = answer - answer % self.options
        return [other for other in range(first, first + self.options) if other != answer]
