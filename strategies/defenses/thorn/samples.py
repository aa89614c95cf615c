"""The small part of each update in which the signs are measured. It is drawn anew in each round."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fedthorn.strategies.core.layers import Layer
from fedthorn.strategies.core.updates import Indices, Updates
from fedthorn.strategies.exemptions import LARGE, SIDE
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import ratio, typical

LAYERS, INPUTS = 3, 256
# A share of the mean energy, which is added to every input so that none counts as unused.
FLOOR = 0.1


class Sample(NamedTuple):
    """Of one layer. Each field has a row for each client.

    Attributes:
        peaks: The most energy that it gives to one input, over what the median client gives to it.
        units: Its matrix of outputs x the inputs with the highest such peaks, at norm 1.
        lengths: The `relative_lengths` of that matrix.
    """

    peaks: Vector
    units: Matrix
    lengths: Vector


def draw_samples(updates: Updates, forgiven: Vector, rng: np.random.Generator) -> list[Sample]:
    """Of some hidden layers, and then of the last hidden one."""
    sample = partial(_sample, counts=updates.counts, forgiven=forgiven)
    # Most rows of a vocabulary do not move, and each site moves others.
    layers = [layer for layer in Layer.all_in(updates.layout) if not layer.is_vocabulary]
    if not layers:
        values = updates.sampled(SIDE**2, rng).dense()
        rows = max(1, values.shape[1] // SIDE)
        return [sample(values[:, : rows * SIDE].reshape(len(updates), rows, -1))]
    # The output layer mostly shows a site's mix of classes, so it serves only if it is all.
    *earlier, last = layers[:-1] or layers
    samples = []
    for layer in [*(earlier[at] for at in _some(len(earlier), LAYERS - 1, rng)), last]:
        outputs = _some(layer.outputs, SIDE, rng)
        weights = layer.weights(updates, outputs, _some(layer.inputs, INPUTS, rng))
        # Another mix of classes, or an offset in a site's inputs, acts along the bias. With two
        # outputs or one, that is all there is.
        biases = layer.biases(updates, outputs)[:, None] * (layer.outputs > 2)
        biases = ratio(biases, np.linalg.norm(biases, axis=2, keepdims=True))
        for own, bias in zip(weights, biases, strict=True):
            own -= bias.T * (bias @ own)
        samples.append(sample(weights))
    return samples


def relative_lengths(norms: Vector, counts: Vector, forgiven: Vector) -> Vector:
    """Each norm over what its examples explain, in medians. Up to `forgiven` counts as 1."""
    sizes = counts / typical(counts)
    lengths = norms / np.maximum(sizes, np.sqrt(sizes))
    lengths = ratio(lengths, np.median(lengths), otherwise=1)
    # A large site earns its count over several turns, so at first its length says nothing.
    allowed = np.where(sizes > LARGE, np.inf, forgiven)
    return np.asarray(np.minimum(lengths, np.maximum(1, lengths / allowed)))


def _some(count: int, most: int, rng: np.random.Generator) -> Indices:
    return np.sort(rng.choice(count, min(count, most), replace=False))


def _sample(weights: Matrix, counts: Vector, forgiven: Vector) -> Sample:
    energies = np.einsum("koi,koi->ki", weights, weights)
    shares = ratio(energies, energies.mean(axis=1, keepdims=True))
    times = shares / (np.median(shares, axis=0) + FLOOR)
    inputs = np.argsort(-times.max(axis=0), kind="stable")[:SIDE]
    norms = np.sqrt(energies[:, inputs].sum(axis=1))
    units = np.take(weights, inputs, axis=2) * ratio(1, norms)[:, None, None]
    return Sample(times.max(axis=1), units.astype("f4"), relative_lengths(norms, counts, forgiven))
