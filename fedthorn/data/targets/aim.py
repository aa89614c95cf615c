"""What a backdoor wants of a model. Each target hands out its own kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.examples import Labels

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Aim:
    """To give inputs of the class `source`, or of "all" others, the class `target`."""

    source: int | str
    target: int

    def is_source(self, labels: Labels) -> NDArray[np.bool_]:
        """Which examples get the trigger."""
        return np.asarray(labels != self.target if self.source == "all" else labels == self.source)

    def is_target(self, labels: Labels) -> NDArray[np.bool_]:
        """Which examples have the wanted answer by right."""
        return np.asarray(labels == self.target)

    def groups(self, labels: Labels) -> NDArray[Any]:
        """Equal for examples that the backdoor takes to be alike."""
        return labels

    def wanted(self, count: int, outputs: int) -> Labels:
        """The labels of so many triggered inputs, on which success is measured."""
        return np.full(count, self.target)

    def relabelled(self, labels: Labels) -> Labels:
        """What to train on in place of these, once their inputs have the trigger."""
        return self.wanted(len(labels), 1)

    def loss(self, outputs: "Tensor") -> "Tensor":
        """How far a batch is from the wanted answer, for a trigger that is optimised."""
        return -outputs.log_softmax(dim=1)[:, self.target].mean()

    def title(self, names: Sequence[str]) -> str:
        """For the name of a case."""
        if isinstance(self.source, str):
            return "from all classes"
        return f"from {names[self.source]} to {names[self.target]}"

    def sources(self, names: Sequence[str]) -> str:
        return f"source-class {self.source}"

    def explained(self, names: Sequence[str]) -> str:
        """What counts as success, where that is more than a class."""
        return ""
