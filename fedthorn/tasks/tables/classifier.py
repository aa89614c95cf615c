"""The models for tables."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedthorn.tasks.network import Network
from fedthorn.tasks.tables.schema import Schema

HIDDEN = {"mlp": (64, 32), "linear": ()}


class _OneHot(nn.Module):
    """Keeps the numbers, and gives each category an input. The code 0 has none."""

    starts: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        counts = torch.tensor([len(column.categories) for column in schema.coded], dtype=torch.long)
        self.numbers = len(schema.scaled)
        self.width = self.numbers + int(counts.sum())
        self.register_buffer("starts", counts.cumsum(0) - counts + self.numbers - 1, False)

    def forward(self, rows: Tensor) -> Tensor:
        if self.width == self.numbers:
            return rows
        codes = rows[:, self.numbers :].detach()
        wide = nn.functional.pad(rows[:, : self.numbers], (0, self.width - self.numbers))
        return wide.scatter_add_(1, (codes.long() + self.starts).clamp_(min=0), codes.sign())


class _Perceptron(nn.Module):
    def __init__(self, schema: Schema, hidden: tuple[int, ...], classes: int, dropout: float):
        super().__init__()
        self.one_hot, self.dropout = _OneHot(schema), dropout
        sizes = (self.one_hot.width, *hidden)
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.output = nn.Linear(sizes[-1], classes)
        # A column has one input set, however many categories it has.
        bound = 1 / math.sqrt(len(schema.columns))
        first = next(layer for layer in self.modules() if isinstance(layer, nn.Linear))
        nn.init.uniform_(first.weight, -bound, bound) if hidden else nn.init.zeros_(first.weight)

    def forward(self, rows: Tensor) -> Tensor:
        values: Tensor = self.one_hot(rows)
        for layer in self.hidden:
            values = layer(values).relu()
            if self.dropout:
                values = nn.functional.dropout(values, self.dropout, self.training)
        logits: Tensor = self.output(values)
        return logits


class TableClassifier(Network):
    def __init__(self, name: str, schema: Schema, classes: int, dropout: float) -> None:
        self.module = _Perceptron(schema, HIDDEN[name], classes, dropout)
        self.prediction_batch = max(16, min(4096, 4_000_000 // self.module.one_hot.width))

    def logits(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.module(inputs)
        return logits
