"""What forgetting would cost, on the reference examples and on the clients' own data."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.core import Model, Probe, Updates
from fedthorn.strategies.core.knowledge import answers, has_loss, moved
from fedthorn.strategies.exemptions import SIDE
from fedthorn.strategies.lora.adapter_layers import AdapterLayers
from fedthorn.strategies.numerics.geometry import ratio
from fedthorn.strategies.stages.unused_directions import UnusedDirections

MIXES = 4  # for each client
# Fewer examples than so many for each input, or for each class, miss some of the clients' data.
ENOUGH_ROWS = 5


def shift_of_answers(probe: Probe, model: Model) -> Callable[[Model], float]:
    """How far another model moves the answers, on average over the class that it moves most.

    Without labels, an example's class is its highest output, or none if all are negative.
    """
    limit = None if has_loss(probe) else 2 * SIDE  # a language model's answers are very wide
    before, classes = answers(probe, model, limit), probe.labels
    if classes is None:
        classes = (before.argmax(axis=1) + 1) * (before.max(axis=1) > 0)

    def shift_of(other: Model) -> float:
        shifts = moved(probe, before, answers(probe, other, limit))
        return float(ratio(np.bincount(classes, shifts), np.bincount(classes)).max())

    return shift_of


def too_rare(probe: Probe) -> list[int]:
    """The classes of which it has few examples, and far fewer than of the others."""
    counts = np.ones(1) if probe.labels is None else np.bincount(probe.labels)
    return np.flatnonzero(counts < min(ENOUGH_ROWS, counts.mean() / ENOUGH_ROWS)).tolist()


@np.errstate(all="ignore")
def clients_loss(
    unused: UnusedDirections, plain: AdapterLayers, changed: Model, updates: Updates
) -> float:
    """The share of what a layer has learned to do with their inputs that most clients would lose.

    Examples cannot show what they lack, so the updates are the evidence: each row of a layer's
    update is a mix of the inputs that the layer was given. It takes over half of the clients to
    raise the share, so attackers cannot.
    """
    weight, bias, rows, _ = unused.layer
    if not np.isfinite(rows).all():
        return 1.0
    # Each site has words of its own, and one client is no majority.
    if not changed or rows.ndim == 1 or len(updates) == 1:
        return 0.0

    def less(one: Model, other: Model) -> NDArray[Any]:
        matrix = unused.as_matrix(np.subtract(one[weight], other[weight], dtype=np.float32))
        if bias and bias in changed:  # it is the weight of an input that is always 1
            return np.column_stack([matrix, one[bias] - other[bias]])
        return matrix

    lost, learned = less(plain.model, changed), less(plain.model, plain.start)
    shares = []
    for update in (less(model, updates.base) for model in updates.models):
        rng = np.random.default_rng(0)  # anew for each client, so that their order changes nothing
        mixes = update.T @ rng.standard_normal((len(update), MIXES), np.float32)
        mixes /= np.abs(mixes).max()
        shares.append(np.linalg.norm(lost @ mixes) / np.linalg.norm(learned @ mixes))
    of_most = np.sort(np.nan_to_num(shares))[(len(shares) - 1) // 2]
    return float(of_most * min(1, len(rows) / (ENOUGH_ROWS * rows.shape[1])))
