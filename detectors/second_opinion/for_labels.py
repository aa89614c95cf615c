"""Checking several labels: each by itself, as the two classes no and yes."""

from itertools import product
from math import inf
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from torch import Tensor

from fedthorn.data.targets.precision import average_precision
from fedthorn.detectors.second_opinion.calibration import Calibration
from fedthorn.detectors.second_opinion.check import Answers
from fedthorn.detectors.second_opinion.folds import FEWEST, Fit, Labels, Scores, Trial
from fedthorn.detectors.second_opinion.for_classes import ForClasses, exposure_of
from fedthorn.detectors.second_opinion.rule import Rule
from fedthorn.detectors.second_opinion.slack import Scored, aimed_cost, choose_slack, slack_missing

_SUREST = 30.0
_STEPS, _RESAMPLES = 7, 20


class ForLabels(Rule):
    """For each label, the slack is how far the trusted score of no, and of yes, may lie behind.

    The cost is in the mean of the labels' average precisions. A label's exposure is the share of
    its examples on which it could be switched off, and of the others on which it could be on.
    """

    name = "labels"
    needs = f"{FEWEST} examples with some label, and {FEWEST} without it"
    figures = ("average_precision", "average_precisions", "f1")

    def answers(self, outputs: Tensor, trusted: Tensor, slack: Tensor) -> Answers:
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        trusted, is_mute = trusted.to(outputs.dtype).nan_to_num(), outputs.isnan()
        least, most = (
            trusted - slack[:, 0].to(outputs.dtype),
            trusted + slack[:, 1].to(outputs.dtype),
        )
        scores = torch.where(is_mute, trusted, outputs)
        # A score that is held at its bound keeps some rank, which one of infinity would lose.
        scores = scores.clamp(least.where(least > 0, -inf), most.where(most < 0, inf))
        given = scores > 0
        return Answers(scores.nan_to_num(), given, ((given != (outputs > 0)) | is_mute).any(dim=1))

    def is_enough(self, labels: NDArray[Any], groups: Labels) -> bool:
        return any(
            ForClasses().is_enough(labels[known, at].astype(np.int64), groups[known])
            for at, known in enumerate(~np.isnan(labels.T))
        )

    def fit(
        self, features: Scores, labels: NDArray[Any], outputs: int, seed: int, groups: Labels
    ) -> Fit:
        head, out_of_fold = np.zeros((features.shape[1] + 1, outputs)), np.zeros(labels.shape)
        for at in closed_labels(labels):
            known = ~np.isnan(labels[:, at])
            own = labels[known, at].astype(np.int64)
            fitted = ForClasses().fit(features[known], own, 2, seed, groups[known])
            head[:, at], out_of_fold[known, at] = (pair[:, 1] - pair[:, 0] for pair in fitted[:2])
        return Fit(head, out_of_fold)

    def _calibrate(
        self, trial: Trial, own: Scored, unseen: Scored | None, cost: float
    ) -> Calibration:
        rows, count = unseen or own, trial.labels.shape[1]
        slack, exposure, memberships = np.full((count, 2), inf), np.ones((count, 2)), []
        for at in closed_labels(trial.labels):
            one = Trial(*_as_two_classes(at, trial.labels, trial.out_of_fold, trial.in_sample))
            tried = Scored(*_as_two_classes(at, rows.labels, rows.model, rows.trusted))
            if not len(tried.labels):
                continue
            for_answers = choose_slack(one, cost, tried if unseen else None)
            slack[at] = self._for_ranking(one, tried, for_answers, cost)
            exposure[at] = exposure_of(one, slack[at])[[1, 0], [0, 1]]
            memberships.append(one.membership_auc)
        answers, rng = self.checked(rows.model, rows.trusted, slack), np.random.default_rng(0)
        before, after = np.nan_to_num(rows.model), answers.scores.numpy()

        def lost(some: Labels) -> float:
            labels = rows.labels[some]
            return _mean_precision(before[some], labels) - _mean_precision(after[some], labels)

        measured = lost(np.arange(size := len(before)))
        error = float(np.std([lost(rng.integers(size, size=size)) for _ in range(_RESAMPLES)]))
        return Calibration(
            slack=slack,
            exposure=exposure,
            cost=measured if unseen else None,
            cost_at_most=max(measured, cost) + 2 * error,
            overruled=int(answers.overruled.sum()),
            rows=size,
            trusted_accuracy=_mean_precision(trial.out_of_fold, trial.labels),
            membership_auc=max(memberships, default=0.5),
        )

    def _for_ranking(self, trial: Trial, rows: Scored, least: Scores, cost: float) -> Scores:
        """Widens a slack that keeps one label's answers, until it keeps their order too.

        Trusted data alone caps it, at what suffices for a model that is never wrong.
        """
        widest, chances = np.maximum(least, slack_missing(trial, cost)), _chances(rows)
        model, trusted = rows.model[:, 1:], rows.trusted[:, 1:]
        enough = _expected_precision(model[:, 0], chances) - aimed_cost(cost, len(chances))

        def is_enough(slack: Scores) -> bool:
            scores = self.checked(model, trusted, slack[None]).scores[:, 0].numpy()
            return _expected_precision(scores, chances) >= enough

        tried = map(np.array, product(*np.linspace(least, widest, _STEPS).T))
        return min(
            filter(is_enough, tried), key=lambda s: np.nansum(exposure_of(trial, s)), default=widest
        )

    def insisting(self, rows: Scored) -> Scores:
        return np.asarray(np.nan_to_num(2.0 * rows.labels - 1))

    def worst(self, rows: Scored, slack: Scores) -> Scores:
        return -self.insisting(rows)


def closed_labels(labels: NDArray[Any]) -> Labels:
    """Those with enough examples of both answers. The others stay open: either is allowed."""
    return np.flatnonzero(np.minimum((labels == 0).sum(0), (labels == 1).sum(0)) >= FEWEST)


def _as_two_classes(
    at: int, labels: NDArray[Any], first: NDArray[Any], second: Scores
) -> tuple[Labels, Scores, Scores]:
    """One label on the rows where it is known, with two models' scores for no and yes."""
    known = ~np.isnan(labels[:, at])

    def paired(scores: NDArray[Any]) -> Scores:
        yes = np.nan_to_num(scores[known, at]).clip(-_SUREST, _SUREST)
        return np.column_stack([np.zeros(len(yes)), yes])

    return labels[known, at].astype(np.int64), paired(first), paired(second)


def _chances(rows: Scored) -> Scores:
    """The chance of a yes, given both models. It measures a cost with less noise than labels do."""
    logits = np.c_[rows.trusted[:, 1], rows.model[:, 1], np.ones(len(rows.labels))].clip(-12, 12)
    usual, firmness, signs = np.array([0.3, 0.7, 0]), np.array([1, 1, 0.01]), 2 * rows.labels - 1

    def loss(weights: Scores) -> float:
        return float(
            firmness @ (weights - usual) ** 2 - log_expit(signs * (logits @ weights)).sum()
        )

    return np.asarray(expit(logits @ minimize(loss, usual, method="L-BFGS-B").x))


def _expected_precision(scores: Scores, chances: Scores) -> float:
    """The average precision of this order, if each row is a yes with its chance."""
    ranked = chances[np.argsort(-scores, kind="stable")]
    precisions = (1 + ranked.cumsum() - ranked) / np.arange(1, len(ranked) + 1)
    return float(ranked @ precisions / ranked.sum())


def _mean_precision(scores: NDArray[Any], labels: NDArray[Any]) -> float:
    each = (
        average_precision(scores[known, at], labels[known, at] == 1)
        for at, known in enumerate(~np.isnan(labels.T))
    )
    return fmean([own for own in each if own is not None] or [0])
