"""Checking a number: the answer is held inside an interval around the trusted model's."""

from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.detectors.second_opinion.calibration import Calibration
from fedthorn.detectors.second_opinion.check import Answers
from fedthorn.detectors.second_opinion.folds import (
    FOLDS,
    Fit,
    Labels,
    Scores,
    Trial,
    auc,
    fold_numbers,
)
from fedthorn.detectors.second_opinion.regression import fit_number
from fedthorn.detectors.second_opinion.rule import Rule
from fedthorn.detectors.second_opinion.slack import Scored, aimed_cost

_FEWEST_ROWS = 20
# As a share of the trusted model's usual error. Any narrower, and most answers would be its own.
_NARROWEST = 0.5
_WIDTHS_TRIED, _LEAST_SCALE = 100, 0.5


class ForNumber(Rule):
    """The slack is how far below, and how far above, the trusted number an answer may lie.

    It is multiplied by the trusted model's second output, since errors often grow with the number.

    The cost is in R². The exposure is how far below, and how far above, the true number an answer
    could be put, on average.
    """

    name = "number"
    needs = f"{FOLDS} examples, in {_FEWEST_ROWS} rows or more whose numbers differ"
    figures = ("r2", "mae")

    def answers(self, outputs: Tensor, trusted: Tensor, slack: Tensor) -> Answers:
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        trusted, slack = trusted.to(outputs.dtype).nan_to_num(), slack.to(outputs.dtype)
        centre, scale = trusted[:, :1], trusted[:, -1:].clamp(min=_LEAST_SCALE)
        held = outputs.clamp(centre - scale * slack[:, 0], centre + scale * slack[:, 1])
        held = torch.where(outputs.isnan(), centre, held)
        return Answers(held, held[:, 0], (held != outputs)[:, 0])

    def is_enough(self, labels: NDArray[Any], groups: Labels) -> bool:
        has_rows = len(labels) >= _FEWEST_ROWS and len(np.unique(groups)) >= FOLDS
        return bool(has_rows and np.ptp(labels))

    def fit(
        self, features: Scores, labels: NDArray[Any], outputs: int, seed: int, groups: Labels
    ) -> Fit:
        folds = fold_numbers(np.zeros(len(labels), np.int64), seed, groups)
        fit = fit_number(features, labels.astype(np.float64), folds)
        guesses = fit.out_of_fold[:, 0]
        slope, bias = _scale_line(guesses, np.abs(labels - guesses))
        head = np.c_[fit.head, slope * fit.head]
        head[-1, 1] += bias
        return Fit(head, np.c_[guesses, slope * guesses + bias], fit.hidden)

    def _calibrate(
        self, trial: Trial, own: Scored, unseen: Scored | None, cost: float
    ) -> Calibration:
        rows, variance = unseen or own, float(trial.labels.var(dtype=np.float64))
        errors, own_scales = trial.labels - trial.out_of_fold[:, 0], _scales(own)
        needed, farthest = rows.labels - rows.trusted[:, 0], 100 * np.sqrt(variance)
        departures = np.nan_to_num(rows.model[:, 0] - rows.trusted[:, 0]).clip(-farthest, farthest)
        alike, scales = _rows_alike(errors, trial.groups), _scales(rows)
        # On rows that it trained on, the model is taken to be right wherever it departs.
        borne_out = _borne_out(departures, needed, alike) if unseen else 1.0
        least = _NARROWEST * np.sqrt(np.mean((errors / own_scales) ** 2))
        permitted, slack = cost * variance / 2, np.zeros((1, 2))
        aim = aimed_cost(permitted, round(len(needed) / alike))
        for side, sign in enumerate((-1, 1)):
            # Trusted data alone caps the width, at what suffices for a model that is never wrong.
            cap = _narrowest(sign * errors, own_scales, 1.0, permitted, least, inf)
            slack[0, side] = _narrowest(sign * departures, scales, borne_out, aim, least, cap)
        held = departures.clip(-slack[0, 0] * scales, slack[0, 1] * scales)
        losses = ((held - needed) ** 2 - (departures - needed) ** 2) / variance
        measured, error = float(losses.mean()), float(losses.std() / np.sqrt(len(losses) / alike))
        fitted_errors = trial.labels - trial.in_sample[:, 0]
        return Calibration(
            slack=slack,
            exposure=slack * own_scales.mean() + errors.mean() * np.array([1, -1]),
            cost=measured if unseen else None,
            cost_at_most=max(measured, cost) + 2 * error,
            overruled=int(self.checked(rows.model, rows.trusted, slack).overruled.sum()),
            rows=len(losses),
            trusted_accuracy=float(1 - np.mean(errors**2) / variance),
            membership_auc=auc(np.abs(errors), np.abs(fitted_errors)),
        )

    def insisting(self, rows: Scored) -> Scores:
        return rows.labels[:, None].astype(np.float64)

    def worst(self, rows: Scored, slack: Scores) -> Scores:
        middle = (rows.trusted[:, 0] + _scales(rows) * np.diff(slack)[0] / 2)[:, None]
        return np.where(rows.labels[:, None] > middle, -inf, inf)


def _scales(rows: Scored) -> Scores:
    return rows.trusted[:, 1].clip(_LEAST_SCALE)


def _scale_line(guesses: Scores, errors: Scores) -> tuple[float, float]:
    """The slope and bias of an error's size, as a multiple of the usual one, over the guess."""
    centred, sizes = guesses - guesses.mean(), errors / (errors.mean() or 1) - 1
    if not (squares := centred @ centred) or not errors.any():
        return 0.0, 1.0
    slope = centred @ sizes / squares
    # A slope that may be chance shrinks to nothing.
    slope *= slope**2 / (slope**2 + sizes.var() / squares or 1)
    return float(slope), float(1 - slope * guesses.mean())


def _rows_alike(errors: Scores, groups: Labels | None) -> float:
    """How many rows say as much as one, where the errors on a patient's rows go together."""
    if groups is None or not (centred := errors - errors.mean()).any():
        return 1.0
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], centred)
    return float(max(1, sums @ sums / (centred @ centred)))


def _borne_out(departures: Scores, needed: Scores, alike: float) -> float:
    """The share of a departure from the trusted number that the labels confirm, at its highest."""
    if not (squares := departures @ departures):
        return 1.0
    slope = departures @ needed / squares
    error = np.linalg.norm(departures * (needed - slope * departures)) / squares
    return float(max(0, slope + error * np.sqrt(alike)))


def _narrowest(
    departures: Scores,
    scales: Scores,
    borne_out: float,
    permitted: float,
    least: float,
    most: float,
) -> float:
    """Narrows the upper end until the next step would add more squared error than is permitted.

    The truth is expected at `borne_out` times each departure, which is less noisy than a label.
    """
    # Few rows tend to miss the far tail, so the furthest counts twice.
    rows = np.r_[np.arange(len(scales)), (departures / scales).argmax()]
    departures, scales = departures[rows], scales[rows]
    most, expected = min(most, departures[-1] / scales[-1]), borne_out * departures
    widths = np.linspace(max(least, most), least, _WIDTHS_TRIED)
    held = np.minimum(departures, widths[:, None] * scales)
    added = ((held - expected) ** 2 - (departures - expected) ** 2).mean(axis=1)
    return float(widths[np.cumprod(added[1:] <= permitted).sum()])
