"""One layer's updates as matrices of outputs x inputs, however the framework stores them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedthorn.strategies.core.layout import Layout
from fedthorn.strategies.core.updates import Indices, Updates
from fedthorn.strategies.numerics.arrays import Matrix

SMALLEST_VOCABULARY = 1000


@dataclass(frozen=True)
class Layer:
    """PyTorch puts a weight's outputs first and Keras last. The length of the bias tells which."""

    weight: str
    bias: str | None
    outputs: int
    inputs: int
    outputs_last: bool

    @classmethod
    def all_in(cls, layout: Layout) -> list[Self]:
        found = []
        for weight, *vectors in layout.layers:
            shape = layout.parameters[weight]
            if len(shape) < 2 or not all(shape):
                continue
            length = layout.parameters[vectors[0]] if vectors else None
            last = length == shape[-1:] and length != shape[:1]
            outputs = shape[-1] if last else shape[0]
            bias = vectors[0] if length == (outputs,) else None
            found.append(cls(weight, bias, outputs, int(np.prod(shape)) // outputs, last))
        return found

    @property
    def is_vocabulary(self) -> bool:
        """Whether it is shaped like a table with a row for each word."""
        return self.bias is None and self.outputs >= max(SMALLEST_VOCABULARY, 4 * self.inputs)

    def positions(self, outputs: Indices, inputs: Indices) -> Indices:
        """Where these outputs x these inputs lie in the flattened weight."""
        down, across = (1, self.outputs) if self.outputs_last else (self.inputs, 1)
        return np.add.outer(down * outputs, across * inputs)

    def weights(self, updates: Updates, outputs: Indices, inputs: Indices) -> Matrix:
        """Clients x these outputs x these inputs."""
        positions = self.positions(outputs, inputs)
        values = updates.at({self.weight: positions.ravel()}).dense()
        return values.reshape(len(updates), *positions.shape)

    def biases(self, updates: Updates, outputs: Indices) -> Matrix:
        """Clients x these outputs; zeros if the layer has no bias."""
        if self.bias is None:
            return np.zeros((len(updates), len(outputs)))
        return updates.at({self.bias: outputs}).dense()
