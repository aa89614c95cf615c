from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from fedthorn.errors import InputError
from fedthorn.strategies.core import Defense, Layout, Model, Outcome, Probe, Round, mean_of
from fedthorn.strategies.core.client_models import clip_to_finite, models_of, required_probe
from fedthorn.strategies.core.layers import Layer
from fedthorn.strategies.core.updates import BLOCK_VALUES, Updates
from fedthorn.strategies.numerics.arrays import Matrix
from fedthorn.strategies.numerics.clustering import density_clusters
from fedthorn.strategies.numerics.geometry import cosines, ratio, squared_distances, typical

_DRAWS = 3


@dataclass(frozen=True)
class DeepSight(Defense):
    """Cluster the clients by their output layers, and drop the clusters that hold many suspects.

    A client is a suspect if its update stirs at most half as many output rows as the median one,
    as training on few labels does. Clusters come from three views: the rows' shares of the
    update's energy, the cosines of the output biases, and how class probabilities change on three
    draws of `inputs` noise inputs (the paper has 20,000). Clusters with under a third suspects are
    clipped to the median norm and averaged. A client in no cluster is one of its own.

    With two classes nobody can be a suspect, so it only clips.

    Rieger et al., DeepSight: Mitigating Backdoor Attacks in Federated Learning Through Deep Model
    Inspection, 2022.
    """

    inputs: Annotated[int, Field(ge=1, le=20_000)] = 64
    needs_classes = True
    runs_model = True

    def check_model(self, model: Model, layout: Layout) -> None:
        if not Layer.all_in(layout):
            raise InputError("deepsight reads the output layer's matrix, and the model has none.")

    def __call__(self, updates: Updates, round: Round) -> Outcome:
        output = (Layer.all_in(updates.moved().layout) or Layer.all_in(updates.layout))[-1]
        biases = output.biases(updates, np.arange(output.outputs))
        energies = (np.abs(biases) + _row_sums(output, updates)) ** 2
        energies = ratio(energies, energies.sum(axis=1, keepdims=True))
        least = max(0.01, 1 / output.outputs) * energies.max(axis=1, keepdims=True)
        stirred = (energies > least).sum(axis=1)
        is_suspect = (2 * stirred <= np.median(stirred)) & (output.outputs > 2) & stirred.any()

        def apart(distances: Matrix) -> Matrix:
            labels = density_clusters(distances, updates.ids)
            return np.not_equal.outer(labels, labels).astype(float)

        noise = required_probe(round).on_noise(_DRAWS * self.inputs, int(round.rng.integers(2**63)))
        views = (
            np.mean([apart(_euclidean(draw)) for draw in _changes(updates, noise)], axis=0),
            apart(_euclidean(energies)),
            apart(1 - cosines(biases @ biases.T)),
        )
        together = 1 - apart(np.mean(views, axis=0))
        sizes, suspects = together.sum(axis=1), together @ is_suspect
        reasons = [
            f"it stirs {own} output rows, and the median client {np.median(stirred):g}; "
            f"{count:g} of the {size:g} in its cluster are suspects"
            for own, count, size in zip(stirred, suspects, sizes, strict=True)
        ]
        bound = typical(updates.norms)
        outcome = mean_of(updates, 3 * suspects < sizes, suspects / sizes, reasons, bound=bound)
        if output.outputs > 2:
            return outcome
        note = "Not every check could run: with two classes, DeepSight only clips."
        return replace(outcome, notes=[note], protected=False)


def _row_sums(layer: Layer, updates: Updates) -> Matrix:
    parts = -(-len(updates) * layer.outputs * layer.inputs // BLOCK_VALUES)
    chunks = np.array_split(np.arange(layer.outputs), min(parts, layer.outputs))
    inputs = np.arange(layer.inputs)
    return np.hstack([np.abs(layer.weights(updates, rows, inputs)).sum(axis=2) for rows in chunks])


def _changes(updates: Updates, noise: Probe) -> Matrix:
    """Draws x clients x classes: the mean of a client's probability over the global model's."""

    def log_probabilities(model: Model) -> Matrix:
        logits = clip_to_finite(noise.logits(model))
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return np.array([draw[: len(logits) // _DRAWS] for draw in np.array_split(logits, _DRAWS)])

    before = log_probabilities(updates.base)
    changes = (np.minimum(log_probabilities(m) - before, 100) for m in models_of(updates))
    return np.stack([np.exp(change).mean(axis=1) for change in changes], axis=1)


def _euclidean(points: Matrix) -> Matrix:
    return np.sqrt(squared_distances(points @ points.T))
