"""A torch module, with the way to feed it and to optimise it."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from fedthorn.config.schema import Config
from fedthorn.tasks.optimizers import Optimizer


class Network(ABC):
    module: nn.Module
    prediction_batch: int

    @abstractmethod
    def logits(self, inputs: Tensor) -> Tensor:
        """A row of class scores for each encoded input, whatever else is in the batch."""

    @abstractmethod
    def optimizer(self, parameters: list[nn.Parameter], config: Config) -> Optimizer: ...
