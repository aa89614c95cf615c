"""What the server's reference examples say about each node's model.

A node that trains on some wrong labels learns to hedge: its class scores are its peers', shrunk by
one factor, turn after turn. An honest site with other equipment sends an unusual update too, but
its scores do not shrink. So this evidence can both raise a node's score and clear it.
"""

import numpy as np

from fedthorn.detectors.gate.exemptions import REVERSED
from fedthorn.detectors.gate.features.sketch import Answers, Sketch
from fedthorn.detectors.gate.node_score import CLEARED
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import ratio, typical
from fedthorn.strategies.numerics.running_means import Sums, add_turn, means, total_weights
from fedthorn.strategies.stages.cap import agreements

# The log-odds to add to a node's score, and whether the node is cleared.
NAMES = ("reference:log-odds", "reference:cleared")

# The weight that a node's earlier turns keep with each new one.
MEMORY = 0.85
# Unbalanced labels shrink the scores too, but also keep favouring some classes.
SKEW_ALLOWANCE = 0.3
# Honest nodes shrink the scores by up to this share. Each standard error beyond it adds log-odds.
HONEST_SHRINKAGE, LEAST_ERROR, LOG_ODDS_RATE, MOST_ADDED = 0.1, 0.01, 1.5, 12.0
# The most that a cleared node has of distance from its peers' scores in their own spread, and of
# length in typical updates.
CLEAR_DISTANCE, CLEAR_LENGTH = 0.75, 5.0
# A few local steps shrink little, so its shortfall must also be less than its other differences.
CLEAR_SHORTFALL = 0.7


def evidence(sketch: Sketch, past: Sums) -> tuple[Matrix, Sums]:
    """A row of `NAMES` for each node, and the sums to pass in with the next round."""
    if (answers := sketch.answers) is None:
        return np.zeros((len(sketch.ids), len(NAMES))), past
    lengths = ratio(sketch.samples.norms, typical(sketch.samples.norms))
    rows, distances = _measure(answers, lengths)
    sums = add_turn(past, sketch.ids, rows, MEMORY)
    # Dividing after pooling lets the noisy rounds of an untrained model count little.
    pooled = means(sums, sketch.ids, rows.shape[1])
    shares = ratio(pooled[:, 1:], pooled[:, :1])
    shortfall, spread, uneven = shares[:, :3].T
    skew = np.sqrt(np.mean(shares[:, 3:] ** 2, axis=1))
    # Among small sites, one may hold a few more hard examples than the others.
    luck = np.clip(typical(answers.counts) ** -0.5 - 0.05, 0, 0.1)
    shrinkage = shortfall - SKEW_ALLOWANCE * skew - luck
    error = spread / np.sqrt(total_weights(sums, sketch.ids))
    excess = (shrinkage - HONEST_SHRINKAGE) / np.maximum(error, LEAST_ERROR)
    added = np.clip(LOG_ODDS_RATE * excess, 0, MOST_ADDED)
    cleared = (
        (shrinkage + error < HONEST_SHRINKAGE)
        & (shortfall < CLEAR_SHORTFALL * uneven)
        & (distances < CLEAR_DISTANCE)
        & (lengths < CLEAR_LENGTH)
        & (agreements(sketch.samples) > REVERSED)
    )
    return np.column_stack([added, cleared]), sums


def adjusted(scores: Vector, rows: Matrix, threshold: float) -> Vector:
    """A classifier's scores, given each node's row of `NAMES`. Cleared nodes keep their order."""
    odds, cleared = np.exp(rows[:, 0]), rows[:, 1] > 0
    raised = np.minimum(scores * odds / (1 + scores * (odds - 1)), 1)
    return np.asarray(np.where(cleared, min(CLEARED, threshold) * raised, raised))


def _measure(answers: Answers, lengths: Vector) -> tuple[Matrix, Vector]:
    """This round's measures, and how far each node's scores are from the median ones.

    A node's row holds the typical confidence, its own shortfall from that, the nodes' spread in
    their shortfalls, what of its scores no factor explains, and how much more than its peers it
    favours each class. Confidence is the length of a model's scores along the median scores.
    """
    logits = np.concatenate([answers.logits, answers.before[None]], dtype=float)
    logits[~np.isfinite(logits).all(axis=(1, 2))] = 0  # a broken model is sure of nothing
    logits -= logits.mean(axis=2, keepdims=True)
    offsets = logits.mean(axis=1)
    varying = logits - offsets[:, None]
    usual = np.median(varying[:-1], axis=0)
    spread = np.sqrt(np.mean(usual**2))
    along = ratio(np.mean(varying * usual, axis=(1, 2)), spread)
    own, before, level = along[:-1], along[-1], abs(np.median(along[:-1]))
    uneven = np.sqrt(np.maximum(np.mean(varying[:-1] ** 2, axis=(1, 2)) - own**2, 0))
    # A node with less data takes fewer steps, and so gains less on the round's starting model.
    # Its update must bear that out, or any node could claim to be small.
    smallness = 1 - np.minimum(np.maximum(answers.counts / typical(answers.counts), lengths**2), 1)
    shortfalls = level - max(level - before, 0) * smallness - own
    rows = np.column_stack(
        [
            np.full(len(own), level),
            # Bounded, so that one wild round does not stay in a node's memory for long.
            np.clip(shortfalls, -level, level),
            np.full(len(own), 1.4826 * np.median(np.abs(shortfalls - np.median(shortfalls)))),
            np.minimum(uneven, level),
            np.clip(offsets[:-1] - np.median(offsets[:-1], axis=0), -10 * level, 10 * level),
        ]
    )
    apart = logits[:-1] - np.median(logits[:-1], axis=0)
    return rows, ratio(np.sqrt(np.mean(apart**2, axis=(1, 2))), spread, otherwise=np.inf)
