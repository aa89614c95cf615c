"""The small part of each update in which the signs are measured. It is drawn anew in each round."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedthorn.strategies.core import Updates
from fedthorn.strategies.core.layers import Layer
from fedthorn.strategies.exemptions import SIDE
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import ratio, typical

LAYERS = 4


class Sample(NamedTuple):
    """Of one layer.

    Attributes:
        units: Clients x outputs x inputs, with each client's matrix at norm 1.
        lengths: Each one's norm before that, over what its number of examples explains.
    """

    units: Matrix
    lengths: Vector


def draw_samples(updates: Updates, rng: np.random.Generator) -> list[Sample]:
    """Of the last two layers and of some others, in the model's order."""
    # Most rows of a vocabulary do not move, and each site moves others.
    layers = [layer for layer in Layer.all_in(updates.layout) if not layer.is_vocabulary]
    if not layers:
        values = updates.sampled(SIDE**2, rng).dense()
        rows = max(1, values.shape[1] // SIDE)
        return [_sample(values[:, : rows * SIDE].reshape(len(updates), rows, -1), updates.counts)]
    earlier = np.sort(rng.permutation(len(layers[:-2]))[: LAYERS - 2])
    samples = []
    for layer in [*(layers[at] for at in earlier), *layers[-2:]]:
        outputs, inputs = (_some_of(side, rng) for side in (layer.outputs, layer.inputs))
        weights = layer.weights(updates, outputs, inputs)
        if layer is not layers[-1]:
            # Another mix of classes, or an offset in a site's inputs, acts along the bias.
            biases = layer.biases(updates, outputs)[:, None]
            biases = ratio(biases, np.linalg.norm(biases, axis=2, keepdims=True))
            weights -= biases.mT * (biases @ weights)
        samples.append(_sample(weights, updates.counts))
    return samples


def hidden(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The output layer mostly shows a site's mix of classes, so it serves only if it is all."""
    return samples[:-1] or samples


def _some_of(count: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(count, min(count, SIDE), replace=False))


def _sample(weights: Matrix, counts: Vector) -> Sample:
    norms, sizes = np.sqrt(np.vecdot(weights, weights).sum(axis=1)), counts / typical(counts)
    units = np.multiply(weights, ratio(1, norms)[:, None, None], out=weights).astype(np.float32)
    return Sample(units, norms / np.maximum(sizes, np.sqrt(sizes)))
