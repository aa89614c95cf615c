"""Choosing each class's slack: as little as the cost in accuracy and in recall permits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax, stdtrit

from fedthorn.detectors.second_opinion.check import Answers, checked_answers
from fedthorn.detectors.second_opinion.folds import FEWEST, Labels, Scores, Trial, margins

RECALL_COST = 0.05
_ENOUGH_ROWS = 300
# A row right at its slack must not be decided by rounding.
_ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class Scored:
    """Labelled rows, with a model's scores and those of a trusted model not fitted on them.

    Its methods are for classes.
    """

    labels: NDArray[Any]
    model: NDArray[Any]
    trusted: Scores

    def answers(self, slack: Scores) -> Answers:
        return checked_answers(*map(torch.tensor, (self.model, self.trusted, slack)))

    @cached_property
    def unchecked(self) -> Answers:
        return self.answers(np.full(self.model.shape[1], np.inf))

    def before_and_after(self, slack: Scores) -> tuple[Labels, Labels]:
        return self.unchecked.labels.numpy(), self.answers(slack).labels.numpy()

    def losses(self, slack: Scores) -> Labels:
        """For each row, 1 where the check spoils the answer, and -1 where it mends it."""
        before, after = self.before_and_after(slack)
        return np.asarray((before == self.labels).astype(np.int64) - (after == self.labels))


def _widest_slack(trial: Trial, cost: float) -> Scores:
    """What trusted data alone caps each slack at: enough even for a model that is never wrong."""
    gaps, counts = _gaps(trial), trial.counts
    caps = np.maximum(_least_slack(trial), _conformal(gaps[counts[trial.labels] >= FEWEST], cost))
    return np.asarray(np.maximum(caps, slack_missing(trial, RECALL_COST)))


def slack_missing(trial: Trial, share: float) -> Scores:
    """For each class, the slack at which all but this share of its own rows allow it."""
    gaps = _gaps(trial)
    return np.array(
        [_conformal(gaps[trial.labels == at], share) for at in range(len(trial.counts))]
    )


def aimed_cost(cost: float, rows: int) -> float:
    """Few rows measure the cost roughly, so they aim lower."""
    return cost * rows / (rows + 100)


def choose_slack(trial: Trial, cost: float, unseen: Scored | None) -> Scores:
    """Rows that the model never saw decide as far as there are enough. A stand-in does the rest."""
    slack = _for_accuracy(trial, cost, _stand_in(trial, balanced=False), None)
    widest, uncounted = _widest_slack(trial, cost), np.ones(len(slack), bool)
    if unseen:
        weight, closed = min(1, len(unseen.labels) / _ENOUGH_ROWS), np.isfinite(slack)
        measured = _for_accuracy(trial, cost, unseen, _chances(unseen))
        slack[closed] += weight * (measured[closed] - slack[closed])
        slack = _for_recall(trial, unseen, slack, widest)
        uncounted = np.bincount(unseen.labels, minlength=len(slack)) < 1 / RECALL_COST
    stand_in = _stand_in(trial, balanced=True)
    return _for_recall(trial, stand_in, slack, np.where(uncounted, widest, slack))


def _for_recall(trial: Trial, rows: Scored, slack: Scores, widest: Scores) -> Scores:
    """Widens the slack of each class that loses too much, up to `widest`."""
    gaps, slack = _gaps(trial), slack.copy()
    # Half a row stands for the losses that so few rows may have missed.
    permitted = RECALL_COST * (np.bincount(rows.labels, minlength=len(slack)) + 1) - 0.5
    while True:
        lost = np.bincount(rows.labels, rows.losses(slack), len(slack))
        if not len(short := np.flatnonzero((lost > permitted) & (slack < widest))):
            return slack
        for label in short:
            wider = gaps[(trial.labels == label) & (gaps > slack[label])]
            slack[label] = wider.min(initial=widest[label])


def _for_accuracy(trial: Trial, cost: float, rows: Scored, chances: Scores | None) -> Scores:
    """Narrows one slack for all classes from its cap, until the next step would cost too much."""
    gaps = _gaps(trial)[trial.counts[trial.labels] >= FEWEST]
    cap, least, count = _conformal(gaps, cost), _least_slack(trial), len(rows.labels)
    steps = np.unique(np.r_[_ROUNDING, gaps[gaps < cap]])[::-1]
    aim, slack = aimed_cost(cost, count), np.maximum(least, cap)
    for step in steps[np.linspace(0, len(steps) - 1, min(len(steps), 100)).astype(int)]:
        narrower = np.maximum(least, step)
        losses = rows.losses(narrower)
        expected = losses.mean()
        if chances is not None:
            before, after = rows.before_and_after(narrower)
            expected = (chances[np.arange(count), before] - chances[np.arange(count), after]).mean()
        if expected > aim or losses.mean() - losses.std() / math.sqrt(count) > cost:
            break
        slack = narrower
    return slack


def _chances(rows: Scored) -> Scores:
    """Each label's chance, given both models. It measures a cost with less noise than counts do."""
    own = rows.unchecked.scores.double().log_softmax(dim=1)
    logs = np.stack([log_softmax(rows.trusted, axis=1), own.numpy()], axis=-1).clip(-12)
    usual = np.array([0.3, 0.7])

    def loss(weights: Scores) -> float:
        right = log_softmax(logs @ weights, axis=1)[np.arange(len(logs)), rows.labels]
        return float(((weights - usual) ** 2).sum() - right.sum())

    return np.asarray(softmax(logs @ minimize(loss, usual, method="L-BFGS-B").x, axis=1))


def _stand_in(trial: Trial, *, balanced: bool) -> Scored:
    """A model that knows more than the trusted one: what seeing each row taught that, and more.

    The real one may have been trained with balanced classes, so recall is guarded for such a one.
    """
    scores = trial.out_of_fold + 1.5 * (trial.in_sample - trial.out_of_fold)
    return Scored(trial.labels, scores - balanced * np.log1p(trial.counts) / 2, trial.out_of_fold)


def _least_slack(trial: Trial) -> Scores:
    """Infinite for an open class. A rare one has too few rows to count, so it takes a t bound."""
    counts, behind = trial.counts, -margins(trial.out_of_fold, trial.labels)
    least = np.where(counts < FEWEST, np.inf, 0.0)
    is_rare = (counts >= FEWEST) & (counts < 1 / RECALL_COST) & (counts < counts.mean() / 3)
    for label in np.flatnonzero(is_rare):
        own = behind[trial.labels == label]
        spread = own.std(ddof=1) * math.sqrt(1 + 1 / len(own))
        least[label] = max(0, own.mean() + stdtrit(len(own) - 1, 0.9) * spread)
    return least


def _gaps(trial: Trial) -> Scores:
    """The slack at which each row's own label is allowed."""
    return np.asarray((-margins(trial.out_of_fold, trial.labels)).clip(0) + _ROUNDING)


def _conformal(gaps: Scores, missed: float) -> float:
    """The gap that a new row passes with a chance of `missed`, or the widest where rows are few."""
    rank = min(len(gaps), math.ceil((len(gaps) + 1) * (1 - missed)))
    return float(np.sort(gaps)[rank - 1]) if rank else 0.0
