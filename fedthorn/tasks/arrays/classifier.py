"""The models for arrays."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from fedthorn.data.readers.arrays.schema import ArraySchema
from fedthorn.models.learner import Learner
from fedthorn.models.user_modules import checked_module
from fedthorn.tasks.tables.classifier import HIDDEN, Perceptron

_WIDTHS = (16, 32, 32, 64)
_FEWEST_LAYERS, _MOST_PLACES, _LONG = 3, 16, 512


class SignalNetwork(nn.Module):
    """Convolutions shorten a signal to a few places, whatever its length.

    The head reads their mean and their maximum, for a pattern that may come anywhere, and each
    place, for signals that are aligned, as single heartbeats are.
    """

    def __init__(self, channels: int, length: int, outputs: int, dropout: float) -> None:
        super().__init__()
        layers, number = OrderedDict[str, nn.Module](), 0
        while number < _FEWEST_LAYERS or length > _MOST_PLACES:
            stride = 4 if length > _LONG else 2 if length > _MOST_PLACES else 1
            width, number = _WIDTHS[min(number, len(_WIDTHS) - 1)], number + 1
            side = 9 if stride == 4 or number == 1 else 5
            layers[f"conv{number}"] = nn.Conv1d(channels, width, side, stride, side // 2)
            layers[f"norm{number}"] = nn.BatchNorm1d(width)
            layers[f"relu{number}"] = nn.ReLU(inplace=True)
            channels, length = width, -(-length // stride)
        self.body, self.dropout = nn.Sequential(layers), nn.Dropout(dropout)
        self.hidden = nn.Linear(channels * (2 + length), 64)
        self.output = nn.Linear(64, outputs)

    def forward(self, signals: Tensor) -> Tensor:
        found = self.body(signals)
        # Together the places weigh as much as the mean, or a small set would be learned by heart.
        places = found.flatten(1) / math.sqrt(found.shape[2])
        pooled = torch.cat([found.mean(dim=2), found.amax(dim=2), places], dim=1)
        outputs: Tensor = self.output(self.dropout(self.hidden(pooled).relu()))
        return outputs


class ArrayClassifier(Learner):
    """A user's own module gets the scaled examples in the shape that the file has."""

    def __init__(self, name: str, schema: ArraySchema, outputs: int, dropout: float) -> None:
        shape, size = schema.encoded_shape, math.prod(schema.shape)
        self.prediction_batch = max(2, min(1024, 250_000 // size))
        self._restores = schema if name not in (*HIDDEN, "array-net") else None
        self.is_thread_safe = self.is_replayable = not self._restores
        if self._restores:
            self.model = checked_module(name, schema.shape, outputs)
        elif name == "array-net" and len(shape) == 2:
            self.model = SignalNetwork(*shape, outputs, dropout)
        else:
            hidden = HIDDEN.get(name, HIDDEN["mlp"])
            self.model = Perceptron(nn.Flatten(), size, size, hidden, outputs, dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        if schema := self._restores:
            inputs = inputs.movedim(1, -1) if schema.layout == "channels-last" else inputs
            inputs = inputs.reshape(-1, *schema.shape).contiguous()
        return super().forward(inputs)
