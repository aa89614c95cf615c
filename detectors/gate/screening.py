"""A detector's judgement of one round, before any aggregation."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from fedthorn.detectors.gate import confidence
from fedthorn.detectors.gate.features import peer
from fedthorn.detectors.gate.features.sketch import Sketch
from fedthorn.detectors.gate.features.statistics import layer_statistics
from fedthorn.detectors.gate.node_score import NodeScore
from fedthorn.detectors.gate.storage import Detector
from fedthorn.strategies.core import Probe, State, Updates
from fedthorn.strategies.core.verdicts import GateReport
from fedthorn.strategies.numerics.running_means import Sums
from fedthorn.strategies.stages.cap import Cap


@dataclass(frozen=True)
class Evidence:
    """What the gate has seen of each node. `scores` holds the fields of a `NodeScore`."""

    features: peer.History = field(default_factory=peer.History)
    confidence: Sums = field(default_factory=dict)
    scores: State = field(default_factory=dict)


def screen(
    detector: Detector,
    updates: Updates,
    evidence: Evidence,
    exempt: Collection[str],
    probe: Probe | None,
) -> tuple[GateReport, Evidence]:
    """The report, and the evidence to carry into the next round.

    The `exempt` nodes are scored, but raise no alarm.
    """
    started, threshold = time.perf_counter(), detector.threshold
    needed = peer.MIN_NODES if detector.names_nodes else 1
    if len(updates) < needed:
        reason = (
            f"The gate did not judge this round: too few nodes to compare. It needs {needed} "
            f"valid replies, and had {len(updates)}."
        )
        return GateReport(None, False, threshold, reason), evidence

    node_scores: dict[str, float] = {}
    if detector.names_nodes:
        sketch = Sketch.of(updates.moved(), probe)
        rows, history = peer.features(sketch, evidence.features)
        scores = detector.scores(rows[:, [peer.NAMES.index(name) for name in detector.names]])
        found, sums = confidence.evidence(sketch, evidence.confidence)
        scores = confidence.adjusted(scores, found, threshold)
        running = dict(evidence.scores)
        for client, own in zip(updates.ids, scores.tolist(), strict=True):
            node = NodeScore(*running.get(client, ())).after(own, threshold)
            running[client] = np.array(node)
            node_scores[client] = float(node.score)
        evidence = Evidence(history, sums, running)
        score = max((own for node, own in node_scores.items() if node not in exempt), default=0.0)
    else:
        statistics = layer_statistics(Cap().apply(updates))
        score = float(detector.scores(np.array([[statistics[n] for n in detector.names]]))[0])
    reason = f"The gate's score of {score:.3f} is {'above' if score > threshold else 'within'}"
    reason += f" its threshold of {threshold:.3f}."
    suspects = tuple(n for n, own in node_scores.items() if own > threshold and n not in exempt)
    seconds = round(time.perf_counter() - started, 4)
    report = GateReport(score, score > threshold, threshold, reason, suspects, node_scores, seconds)
    return report, evidence
