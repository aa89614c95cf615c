"""A tiny network in NumPy, on which the conformance checks can try a rule that runs the model."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fedthorn.strategies.core.knowledge import LayerInputs, Training
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.updates import Indices
from fedthorn.strategies.numerics.arrays import Matrix, Vector

SHAPES = {
    "conv.weight": (4, 1, 3, 3),
    "conv.bias": (4,),
    **{f"norm.{part}": (4,) for part in ("weight", "bias", "running_mean", "running_var")},
    "out.weight": (3, 16),
    "out.bias": (3,),
}


@dataclass(frozen=True)
class TinyNetwork:
    """A `Probe` on 4 x 4 images. It trains only the output bias."""

    images: NDArray[np.float64]
    labels: Indices | None
    has_own_loss = False

    def __len__(self) -> int:
        return len(self.images)

    def features(self, model: Model, limit: int | None = None) -> Matrix:
        patches = sliding_window_view(self.images[:limit], (3, 3), axis=(1, 2)).reshape(-1, 9)
        hidden = patches @ model["conv.weight"].reshape(4, 9).T + model["conv.bias"]
        hidden = (hidden - model["norm.running_mean"]) / np.sqrt(model["norm.running_var"] + 1e-5)
        return np.maximum(hidden * model["norm.weight"] + model["norm.bias"], 0).reshape(-1, 16)

    def logits(self, model: Model, limit: int | None = None) -> NDArray[Any]:
        return np.asarray(self.features(model, limit) @ model["out.weight"].T + model["out.bias"])

    def own_losses(self, model: Model) -> Vector:
        raise TypeError("its outputs are class scores")

    def layer_inputs(self, model: Model) -> list[LayerInputs]:
        return [LayerInputs("out.weight", "out.bias", self.features(model))]

    def on_noise(self, count: int, seed: int, labels: Indices | None = None) -> Self:
        images = np.random.default_rng(seed).random((count, 4, 4))
        return replace(self, images=images, labels=labels)

    def trained(self, model: Model, training: Training) -> tuple[Model, Vector]:
        start, change, losses = self.logits(model), np.zeros(3), []
        for rows in training.batches:
            logits, truth = start[rows] + change, np.eye(3)[np.asarray(self.labels)[rows]]
            logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
            losses.append(-np.vecdot(logits, truth).mean())
            change -= training.rate * (np.exp(logits) - truth).mean(axis=0)
        return {**model, "out.bias": model["out.bias"] + change}, np.array(losses)
