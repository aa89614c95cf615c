"""The directions of a layer's inputs that clean examples do not use, where a backdoor lives.

With C the covariance of those inputs, the unused part of a change L to the layer's weights is
L - L C (C + strength x trace(C) I)^-1. The stage `forget`, the audit and repair all take it here.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.core.knowledge import LayerInputs, Probe
from fedthorn.strategies.core.layout import Model

Array = NDArray[Any]

# The share of a new input that the examples may leave unexplained before forgetting slows down.
UNEXPLAINED = 0.25
# An audit uses each layer's inverse many times, so it takes no more directions than this.
MOST_AUDITED = 1000


class UnusedDirections:
    """Of one layer. A direction is unused if it has under the share `strength` of the variance.

    If `centred`, the inputs' mean is taken out, the bias keeps the mean output as it was, and less
    counts as unused where the examples are too few to tell. Otherwise the mean is a used direction.
    """

    def __init__(self, layer: LayerInputs, strength: float, *, centred: bool = True) -> None:
        self.layer, self.strength, self.centred = layer, strength, centred
        self._projection = cache(partial(_projection, layer.rows, strength, centred))

    def part(self, change: Array, share: float = 1) -> Array:
        """A `share` of the unused part of a change to the weight, in the weight's shape."""
        rows = self.layer.rows
        if rows.ndim == 1:
            uses = np.bincount(rows, minlength=len(change)) / len(rows)
            fading = (share * self.strength / (uses + self.strength)).astype(np.float32)
            return np.asarray(fading[:, None] * change)
        lost = share * self._projection()(self.as_matrix(change))
        return lost.T if self.layer.transposed else lost.reshape(change.shape)

    @np.errstate(over="ignore", invalid="ignore")
    def forget(self, model: Model, start: Model, share: float = 1) -> Model:
        """The arrays that change when the layer loses a `share` of what it has learned there."""
        weight, bias, rows, _ = self.layer
        learned = np.subtract(model[weight], start[weight], dtype=np.float32)
        if not (learned.any() and np.isfinite(rows).all()):
            return {}
        lost = self.part(learned, share)
        changed = {weight: model[weight] - lost}
        if self.centred and bias and bias in start:
            changed[bias] = model[bias] + self.as_matrix(lost) @ rows.mean(axis=0)
        # A model that is diverging is left as it is, so that the run can name that cause.
        return changed if all(np.isfinite(array).all() for array in changed.values()) else {}

    def as_matrix(self, weight: Array) -> Array:
        """Outputs x inputs."""
        return weight.T if self.layer.transposed else weight.reshape(len(weight), -1)


def audited_layers(probe: Probe, model: Model, strength: float) -> dict[str, UnusedDirections]:
    """By the weight's name. The mean counts as used: sites with unlike classes differ along it."""
    found = {}
    for layer in probe.layer_inputs(model):
        if np.isfinite(rows := layer.rows).all():
            if rows.ndim > 1 and min(rows.shape) > MOST_AUDITED:
                rows = rows[np.linspace(0, len(rows) - 1, MOST_AUDITED).astype(int)]
            fewer = layer._replace(rows=rows)
            found[layer.weight] = UnusedDirections(fewer, strength, centred=False)
    return found


def forget_all(
    layers: Iterable[UnusedDirections], model: Model, start: Model, share: float = 1
) -> dict[str, Array]:
    """The whole model, in its own dtypes."""
    changed = {n: a for layer in layers for n, a in layer.forget(model, start, share).items()}
    return {**model, **{name: array.astype(model[name].dtype) for name, array in changed.items()}}


def _projection(rows: Array, strength: float, centred: bool) -> Callable[[Array], Array]:
    """From a matrix of outputs x inputs to its unused part."""
    count, width = rows.shape
    rows = rows - rows.mean(axis=0) if centred else rows
    if not (largest := np.abs(rows).max()):
        return np.zeros_like if centred else np.copy
    rows = rows / largest
    gram = (rows @ rows.T if count <= width else rows.T @ rows).astype(float)
    total = np.trace(gram)
    ridge = strength * total
    if not centred:  # the floor is what float32 can resolve
        ridge = max(strength * count * rows.var(axis=0, dtype=float).sum(), 1e-7 * total)
    gram[np.diag_indices_from(gram)] += ridge
    inverse = np.linalg.inv(gram)
    if count > width:
        inverse *= ridge
        return lambda change: np.asarray(change @ inverse, np.float32)
    # Too few examples leave much of a clean input outside their span, and that must not fade fast.
    # The diagonal gives each example's distance from the span of the others.
    distances = 1 / np.maximum(np.diag(inverse) - 1 / (count * ridge), 1 / total)
    caution = min(1, float(UNEXPLAINED * total / distances.sum()) ** 2) if centred else 1
    return lambda change: caution * (change - (change @ rows.T @ inverse).astype("f4") @ rows)
