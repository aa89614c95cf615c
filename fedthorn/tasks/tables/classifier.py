"""The models for tables."""

import math
from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedthorn.data.readers.tables.schema import Schema
from fedthorn.models.learner import Learner
from fedthorn.models.user_modules import checked_module

HIDDEN = {"mlp": (64, 32), "binned-mlp": (64, 32), "linear": ()}
# The inputs of more columns than this are scaled down, so that one learning rate suits any table.
_WIDE = 32
# Bins cover so many spreads on each side of a column's centre. Many columns get fewer each.
_REACH, _MOST_BINS, _ALL_BINS = 3, 61, 1280


class _OneHot(nn.Module):
    """Keeps the numbers, and gives each category an input. The code 0 has none."""

    starts: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        counts = torch.tensor([len(column.categories) for column in schema.coded], dtype=torch.long)
        self.columns, self.numbers = len(schema.columns), len(schema.scaled)
        self.width = self.numbers + int(counts.sum())
        self.register_buffer("starts", counts.cumsum(0) - counts + self.numbers - 1, False)

    def forward(self, rows: Tensor) -> Tensor:
        if self.width == self.numbers:
            return rows
        codes = rows[:, self.numbers :].detach()
        wide = nn.functional.pad(rows[:, : self.numbers], (0, self.width - self.numbers))
        return wide.scatter_add_(1, (codes.long() + self.starts).clamp_(min=0), codes.sign())


class _Binned(nn.Module):
    """Adds an input for each narrow range of a measurement, which makes steps quick to learn.

    A value is shared between the two nearest, as in a linear spline.
    """

    measured: Tensor

    def __init__(self, one_hot: _OneHot, schema: Schema) -> None:
        super().__init__()
        slots = [at for at, column in enumerate(schema.scaled) if column.is_measured]
        self.one_hot, self.bins = one_hot, min(_MOST_BINS, _ALL_BINS // max(1, len(slots)))
        slots = slots if self.bins > 2 else []
        self.width = one_hot.width + self.bins * len(slots)
        self.register_buffer("measured", torch.tensor(slots, dtype=torch.long), False)

    def forward(self, rows: Tensor) -> Tensor:
        values = rows.index_select(1, self.measured).clamp(-_REACH, _REACH)
        places = (values + _REACH) * ((self.bins - 1) / (2 * _REACH))
        distances = places[:, :, None] - torch.arange(self.bins, device=rows.device)
        return torch.cat([self.one_hot(rows), (1 - distances.abs()).relu().flatten(1)], dim=1)


class Perceptron(nn.Module):
    """`one_hot` turns the `columns` of a row into `width` inputs."""

    def __init__(
        self,
        one_hot: nn.Module,
        columns: int,
        width: int,
        hidden: tuple[int, ...],
        classes: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.one_hot, self.dropout = one_hot, dropout
        sizes = (width, *hidden)
        layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
        self.hidden = nn.ModuleList(layers)
        self.output = nn.Linear(sizes[-1], classes)
        self.damping = min(1.0, math.sqrt(_WIDE / columns))
        # He's scale. A column sets one input, however many categories it has.
        fans = (min(columns, _WIDE), *hidden)
        for layer, fan in zip(layers, fans, strict=False):
            nn.init.uniform_(layer.weight, -math.sqrt(6 / fan), math.sqrt(6 / fan))

    def forward(self, rows: Tensor) -> Tensor:
        values: Tensor = self.one_hot(rows)
        if self.damping < 1:
            values = values * self.damping
        for layer in self.hidden:
            values = layer(values).relu()
            if self.dropout:
                values = nn.functional.dropout(values, self.dropout, self.training)
        logits: Tensor = self.output(values)
        return logits


class TableClassifier(Learner):
    def __init__(self, name: str, schema: Schema, classes: int, dropout: float) -> None:
        one_hot = _OneHot(schema)
        inputs = _Binned(one_hot, schema) if name == "binned-mlp" else one_hot
        self.prediction_batch = max(16, min(4096, 4_000_000 // inputs.width))
        self.is_replayable = name in HIDDEN
        if name in HIDDEN:
            sizes = one_hot.columns, inputs.width
            self.model = model = Perceptron(inputs, *sizes, HIDDEN[name], classes, dropout)
            if inputs is not one_hot:  # a bin that no row falls in must add no noise
                model.get_parameter("hidden.0.weight").detach()[:, one_hot.width :] = 0
        else:
            own = checked_module(name, (one_hot.width,), classes)
            self.model = nn.Sequential(OrderedDict(one_hot=one_hot, own=own))
