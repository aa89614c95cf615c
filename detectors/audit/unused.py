"""The directions in each layer that clean inputs do not use, which is where a backdoor lives."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.strategies.core.knowledge import LayerInputs
from fedthorn.strategies.core.layout import Model

MOST_DIRECTIONS = 1000


@dataclass(frozen=True)
class _Layer:
    """`shares` holds each direction's share of the inputs' variance, or each entry's of the uses.

    Attributes:
        directions: One in each column. None for an embedding.
    """

    shares: Tensor
    directions: Tensor | None = None
    transposed: bool = False

    def unused(self, change: Tensor, strength: float) -> Tensor:
        used = self.shares / (self.shares + strength)
        if self.directions is None:
            return change * (1 - used[:, None])
        rows = change.T if self.transposed else change.flatten(1)
        rest = rows - ((rows @ self.directions) * used) @ self.directions.T
        return rest.T if self.transposed else rest.reshape(change.shape)


class Unused:
    """As the stage `forget` sees a model, but for any strength, and for gradients too.

    A direction counts as unused if it holds less than the share `strength` of the variance.
    """

    def __init__(self, layers: Iterable[LayerInputs], model: Model) -> None:
        self.layers = {
            layer.weight: _decomposed(layer, len(model[layer.weight]))
            for layer in layers
            if np.isfinite(layer.rows).all()
        }

    def part(self, name: str, change: Tensor, strength: float) -> Tensor:
        return self.layers[name].unused(change.float().cpu(), strength)

    def forgotten(
        self, model: Model, start: Model, strength: float, share: float = 1
    ) -> dict[str, NDArray[Any]]:
        """The model, less a `share` of what it has learned about the unused directions."""
        twin = dict(model)
        for name in self.layers:
            learned = torch.from_numpy(np.subtract(model[name], start[name], dtype=np.float32))
            lost = self.part(name, learned, strength).numpy()
            twin[name] = (model[name] - share * lost).astype(model[name].dtype)
        return twin


def _decomposed(layer: LayerInputs, entries: int) -> _Layer:
    rows = torch.from_numpy(layer.rows)
    if rows.ndim == 1:
        return _Layer(torch.bincount(rows.long(), minlength=entries) / len(rows))
    if min(rows.shape) > MOST_DIRECTIONS:
        rows = rows[torch.linspace(0, len(rows) - 1, MOST_DIRECTIONS).long()]
    rows = rows / rows.abs().max().clamp(min=1e-30)
    variance = (rows - rows.mean(dim=0)).square().sum().clamp(min=1e-30)
    # The mean counts as used: sites with unlike classes differ most of all along it.
    is_wide = len(rows) < rows.shape[1]
    energies, vectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    present = energies > 1e-7 * energies.max()
    energies, vectors = energies[present], vectors[:, present]
    directions = rows.T @ vectors / energies.sqrt() if is_wide else vectors
    return _Layer(energies / variance, directions, layer.transposed)
