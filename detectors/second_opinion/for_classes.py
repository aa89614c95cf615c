"""Checking one of several classes: the model chooses among those that are allowed."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.detectors.second_opinion.calibration import Calibration, share_at_most
from fedthorn.detectors.second_opinion.check import Answers, allowed_labels, checked_answers
from fedthorn.detectors.second_opinion.folds import (
    FEWEST,
    Fit,
    Labels,
    Scores,
    Trial,
    fold_numbers,
    widened,
)
from fedthorn.detectors.second_opinion.head import fit_head
from fedthorn.detectors.second_opinion.rule import Rule
from fedthorn.detectors.second_opinion.slack import Scored, choose_slack


class ForClasses(Rule):
    """The slack is how far each class's trusted score may lie below the best.

    The cost is in accuracy. The exposure at [source, target] is the share of the source's examples
    on which the target is allowed. It is NaN on the diagonal, and for a source with too few.
    """

    name = "class"
    needs = f"{FEWEST} examples each of two classes or more"

    def answers(self, outputs: Tensor, trusted: Tensor, slack: Tensor) -> Answers:
        return checked_answers(outputs, trusted, slack)

    def is_enough(self, labels: Labels, groups: Labels) -> bool:
        unrelated = np.unique(np.c_[labels, groups], axis=0)[:, 0]
        return bool((np.bincount(unrelated) >= FEWEST).sum() >= 2)

    def fit(self, features: Scores, labels: Labels, outputs: int, seed: int, groups: Labels) -> Fit:
        head = np.zeros((features.shape[1] + 1, outputs))
        if not len(fitted := np.flatnonzero(np.bincount(labels, minlength=outputs) >= FEWEST)):
            return Fit(head, np.zeros((len(labels), outputs)))
        rows = np.isin(labels, fitted)
        folds = fold_numbers(labels[rows], seed, groups[rows])
        weights, out_of_fold = fit_head(features[rows], fitted.searchsorted(labels[rows]), folds)
        head[:-1, fitted], head[-1:] = weights[:-1], widened(weights[-1:], fitted, outputs)
        unseen = features @ head[:-1] + head[-1]
        unseen[rows] = widened(out_of_fold, fitted, outputs)
        return Fit(head, unseen)

    def _calibrate(
        self, trial: Trial, own: Scored, unseen: Scored | None, cost: float
    ) -> Calibration:
        slack, count = choose_slack(trial, cost, unseen), len(trial.labels)
        missed = count - allowed_in(trial, slack)[np.arange(count), trial.labels].sum()
        measured, at_most = None, share_at_most(missed, count, 0.95)
        if unseen:
            losses = unseen.losses(slack)
            measured = float(losses.mean())
            error = math.sqrt(np.abs(losses).sum() + 2) / len(losses)
            # These rows chose the slack, so a cost below the permitted one may be luck.
            at_most = max(measured, min(at_most, max(measured, cost) + 2 * error))
        return Calibration(
            slack=slack,
            exposure=exposure_of(trial, slack),
            cost=measured,
            cost_at_most=at_most,
            overruled=int((unseen or own).answers(slack).overruled.sum()),
            rows=len((unseen or own).labels),
            trusted_accuracy=trial.accuracy,
            membership_auc=trial.membership_auc,
        )

    def insisting(self, rows: Scored) -> Scores:
        return _one_hot(rows.labels, rows.trusted.shape[1])

    def worst(self, rows: Scored, slack: Scores) -> Scores:
        return -self.insisting(rows)

    def measurable(self, answers: Answers) -> NDArray[Any]:
        return _one_hot(answers.labels.numpy(), answers.scores.shape[1])


def allowed_in(trial: Trial, slack: Scores) -> NDArray[np.bool_]:
    return allowed_labels(torch.tensor(trial.out_of_fold), torch.tensor(slack)).numpy()


def exposure_of(trial: Trial, slack: Scores) -> Scores:
    allowed, exposure = allowed_in(trial, slack), np.full((len(slack),) * 2, np.nan)
    for source in np.flatnonzero(trial.counts >= FEWEST):
        exposure[source] = allowed[trial.labels == source].mean(axis=0)
    np.fill_diagonal(exposure, np.nan)
    return exposure


def _one_hot(labels: Labels, classes: int) -> Scores:
    return np.asarray(labels[:, None] == np.arange(classes), np.float64)
