"""Logistic regression for all folds at once, with its penalty chosen out of fold."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from fedthorn.detectors.second_opinion.folds import FOLDS, Labels, Scores, Trial

_PENALTIES = np.geomspace(0.3, 1e-5, 12)
# A weaker penalty is not tried once the model tells its examples from others this well.
MOST_MEMBERSHIP_AUC = 0.7


def fit_head(features: NDArray[Any], labels: Labels, folds: Labels) -> tuple[Scores, Scores]:
    """The weights, a column for each class with its bias last, and the out-of-fold scores.

    `labels` must use every number from 0 to their highest.
    """
    rows, counts = np.arange(len(labels)), np.bincount(labels)
    mean = features.mean(axis=0, dtype=np.float64)
    axes, variances = principal_axes(features - mean)
    inputs = np.c_[(features - mean) @ axes, np.ones(len(rows))]
    # Halfway to balanced: a rare class is learned, and is not allowed everywhere.
    shares = (folds != np.arange(FOLDS + 1)[:, None]) / np.sqrt(counts[labels])
    shares /= shares.sum(axis=1, keepdims=True).clip(1e-12)
    prior = np.log(np.bincount(labels, shares[-1]))

    def sharpened_loss(sharpness: float, scores: Scores) -> float:
        sharp = log_softmax(prior + sharpness * (scores - prior), axis=1)
        return float(-shares[-1] @ sharp[rows, labels])

    models = np.zeros((FOLDS + 1, len(counts), inputs.shape[1]))
    tried: list[tuple[float, float, Scores, Scores]] = []
    for penalty in _PENALTIES:
        models = _solved(models, inputs, labels, shares, variances, penalty)
        scores = models @ inputs.T
        trial = Trial(labels, scores[folds, :, rows], scores[-1].T)
        if tried and trial.membership_auc > MOST_MEMBERSHIP_AUC:
            break
        # A strong penalty ranks well but is too unsure, so each is judged at its best temperature.
        found = minimize_scalar(
            sharpened_loss, bounds=(1, 50), args=(trial.out_of_fold,), options={"xatol": 0.05}
        )
        tried.append((found.fun, found.x, models[-1], trial.out_of_fold))
        if found.fun > 1.02 * min(loss for loss, *_ in tried):
            break
    _, sharpness, model, out_of_fold = min(tried, key=lambda each: each[0])
    weights = sharpness * axes @ model[:, :-1].T
    bias = prior + sharpness * (model[:, -1] - prior) - mean @ weights
    return np.vstack([weights, bias]), prior + sharpness * (out_of_fold - prior)


def principal_axes(centred: Scores) -> tuple[Scores, Scores]:
    """The axes, scaled so that the variances along them sum to 1, and those variances."""
    is_wide = centred.shape[1] > len(centred)
    squares, axes = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    kept = squares > max(1e-7 * squares.sum(), 1e-12)
    squares, axes = squares[kept], axes[:, kept]
    if is_wide:
        axes = centred.T @ axes / np.sqrt(squares)
    return axes / np.sqrt(squares.sum() / len(centred)), squares / squares.sum()


def _solved(
    start: Scores, inputs: Scores, labels: Labels, shares: Scores, variances: Scores, penalty: float
) -> Scores:
    """Each fold's model, (folds, classes, inputs). Scaled by the curvature, it takes few steps."""
    classes, width = start.shape[1:]
    penalties = np.r_[np.full(width - 1, penalty), 1e-4]
    scale = 1 / np.sqrt(np.r_[variances, 1] / (5 * classes) + penalties)
    rows, weights = (torch.tensor(each, dtype=torch.float32) for each in (inputs, shares[:, None]))
    wanted = weights * torch.from_numpy(labels == np.arange(classes)[:, None])

    def loss_and_gradient(flat: Scores) -> tuple[float, Scores]:
        models = flat.reshape(start.shape) * scale
        logs = (torch.from_numpy(models).float() @ rows.T).log_softmax(dim=1)
        loss = (penalties * models**2).sum() / 2 - float((logs * wanted).sum(dtype=torch.float64))
        gradient = ((logs.exp() * weights - wanted) @ rows).numpy() + penalties * models
        return loss, (gradient * scale).ravel()

    options = {"maxiter": 25, "ftol": 1e-5, "maxcor": 4}
    flat = (start / scale).ravel()
    found = minimize(loss_and_gradient, flat, jac=True, method="L-BFGS-B", options=options)
    return np.asarray(found.x.reshape(start.shape) * scale)
