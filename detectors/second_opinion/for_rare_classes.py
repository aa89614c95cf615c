"""Checking classes of which some are rare, where one point of accuracy could hide them all."""

import math
from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor

from fedthorn.detectors.second_opinion.calibration import Calibration, share_at_most
from fedthorn.detectors.second_opinion.check import Answers, allowed_labels, checked_answers
from fedthorn.detectors.second_opinion.folds import (
    FEWEST,
    UNFITTED,
    Fit,
    Labels,
    Scores,
    Trial,
    margins,
)
from fedthorn.detectors.second_opinion.for_classes import ForClasses, exposure_of
from fedthorn.detectors.second_opinion.slack import RECALL_COST, Scored, aimed_cost, slack_missing

_LEAST_LEAD = 1e-4
# A trusted model of a few dozen cases can be far too sure, so it raises the odds only e^4 times.
_MOST_LEAD = 4.0


class ForRareClasses(ForClasses):
    """Each class may lose the cost in recall, so the cost is in balanced accuracy.

    Both models score the classes as if they were equally common.
    """

    name = "rare-class"
    figures = ("average_precision",)

    def answers(self, outputs: Tensor, trusted: Tensor, slack: Tensor) -> Answers:
        """A label that is not allowed lies behind by about as much as it is beyond its slack.

        At minus infinity, every row on which the rare class is the only one allowed would have the
        probability 1, and no threshold could tell them apart.
        """
        found = checked_answers(outputs, trusted, slack)
        best, trusted = found.scores.amax(dim=1, keepdim=True), trusted.nan_to_num(-inf, inf, -inf)
        beyond = (trusted.amax(dim=1, keepdim=True) - trusted - slack).nan_to_num(inf, inf)
        own = (outputs.to(best.dtype) - best).nan_to_num(-inf, inf, -inf)
        lead = _MOST_LEAD * (beyond.to(best.dtype) / _MOST_LEAD).tanh()
        behind = torch.minimum(own, -lead.clamp(min=_LEAST_LEAD))
        scores = torch.where(allowed_labels(trusted, slack), found.scores - best, behind)
        return Answers(scores, found.labels, found.overruled)

    def fit(self, features: Scores, labels: Labels, outputs: int, seed: int, groups: Labels) -> Fit:
        fit = super().fit(features, labels, outputs, seed, groups)
        halfway = np.log(np.bincount(labels, minlength=outputs).clip(1)) / 2  # as it is fitted
        return Fit(np.vstack([fit.head[:-1], fit.head[-1] - halfway]), fit.out_of_fold - halfway)

    def _calibrate(
        self, trial: Trial, own: Scored, unseen: Scored | None, cost: float
    ) -> Calibration:
        rows = unseen or own
        widest = slack_missing(trial, cost)
        slack = np.array([_slack_of(at, trial, rows, cost, cap) for at, cap in enumerate(widest)])
        counts = np.bincount(rows.labels)
        losses = rows.losses(slack)
        measured = float(np.mean(np.bincount(rows.labels, losses)[counts > 0] / counts[counts > 0]))
        spoiled = zip(np.bincount(rows.labels, losses > 0), counts, strict=True)
        at_most = np.mean([share_at_most(int(hits), n, 0.95) for hits, n in spoiled if n])
        overruled = rows.answers(slack).overruled.numpy()
        hits = np.bincount(trial.labels, trial.out_of_fold.argmax(axis=1) == trial.labels)
        sizes = np.bincount(trial.labels)
        return Calibration(
            slack=slack,
            exposure=exposure_of(trial, slack),
            cost=measured if unseen else None,
            cost_at_most=float(at_most),
            # Each slack was set just wide enough for one of these rows.
            overruled=min(len(overruled), int(overruled.sum() + np.isfinite(slack).sum())),
            rows=len(overruled),
            trusted_accuracy=float(np.mean(hits[sizes > 0] / sizes[sizes > 0])),
            membership_auc=trial.membership_auc,
        )

    def measurable(self, answers: Answers) -> NDArray[Any]:
        return answers.scores.clamp(min=UNFITTED).numpy()


def _slack_of(label: int, trial: Trial, rows: Scored, cost: float, widest: float) -> float:
    """The least that spoils no more of this class's right answers than the cost permits.

    Too few rows cannot show so small a cost, so their class is allowed for all its trusted
    examples, and up to a t bound on their margins.
    """
    behind = -margins(trial.out_of_fold, trial.labels)[trial.labels == label]
    if len(behind) < FEWEST:
        return inf
    is_own = rows.labels == label
    if (count := int(is_own.sum())) * cost < 1:
        spread = behind.std(ddof=1) * math.sqrt(1 + 1 / len(behind))
        bound = behind.mean() + stdtrit(len(behind) - 1, 1 - RECALL_COST) * spread
        return float(max(widest, bound))
    is_right = is_own & (rows.unchecked.labels.numpy() == label)
    needed = np.sort(np.r_[0, -margins(rows.trusted, rows.labels)[is_right]].clip(0))[::-1]
    spoiled = min(len(needed) - 1, max(0, int(aimed_cost(cost, count) * (count + 1)) - 1))
    return float(min(widest, needed[spoiled] + _LEAST_LEAD))
