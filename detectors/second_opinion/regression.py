"""Trusted models of a number: ridge regression, or a small network if that is clearly better."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from fedthorn.detectors.second_opinion.folds import FOLDS, Fit, Labels, Scores, auc
from fedthorn.detectors.second_opinion.head import MOST_MEMBERSHIP_AUC, principal_axes

_PENALTIES = np.geomspace(30, 1e-5, 16)
# The network must leave at most this share of the squared error, since its stop was chosen on it.
_CLEARLY_BETTER = 0.9
# With more features a few hundred rows teach it nothing more, and it is slow.
_MOST_FEATURES = 300
_ADAM: dict[str, Any] = {"lr": 0.02, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}
_ADAM |= {"amsgrad": False, "maximize": False, "fused": True}
_HIDDEN, _BATCH, _DECAY, _TOTAL_VARIANCE = 32, 512, 0.02, 60
_STEPS, _TRIALS, _PATIENCE = 20, 20, 4


def fit_number(features: Scores, numbers: Scores, folds: Labels) -> Fit:
    def error(fit: Fit) -> float:
        return float(np.mean((fit.out_of_fold[:, 0] - numbers) ** 2))

    ridge = _ridge(features, numbers, folds)
    if features.shape[1] > _MOST_FEATURES or not np.ptp(features, axis=0).any():
        return ridge
    network = _network(features, numbers, folds)
    return network if error(network) < _CLEARLY_BETTER * error(ridge) else ridge


def _ridge(features: Scores, numbers: Scores, folds: Labels) -> Fit:
    axes, _ = principal_axes(features - features.mean(axis=0))
    inputs, with_one = features @ axes, np.c_[features, np.ones(len(features))]

    def heads(rows: NDArray[np.bool_]) -> Scores:
        """A column for each penalty."""
        centred, centre = inputs[rows] - inputs[rows].mean(axis=0), numbers[rows].mean()
        squares, turned = np.linalg.eigh(centred.T @ centred)
        along = turned.T @ centred.T @ (numbers[rows] - centre)
        weights = axes @ turned @ (along[:, None] / (squares[:, None] + _PENALTIES * rows.sum()))
        return np.vstack([weights, centre - features[rows].mean(axis=0) @ weights])

    out_of_fold, final = np.zeros((len(numbers), len(_PENALTIES))), heads(folds >= 0)
    for fold in np.unique(folds):
        out_of_fold[folds == fold] = with_one[folds == fold] @ heads(folds != fold)
    outside, inside = (abs(own.T - numbers) for own in (out_of_fold, with_one @ final))
    reveals = [auc(*pair) > MOST_MEMBERSHIP_AUC for pair in zip(outside, inside, strict=True)]
    best = np.where(reveals, np.inf, (outside**2).mean(axis=1)).argmin()
    return Fit(final[:, [best]], out_of_fold[:, [best]])


@torch.enable_grad()
def _network(features: Scores, numbers: Scores, folds: Labels) -> Fit:
    """One for each fold and one for all rows train together, and stop where the folds do best."""
    mean, centre, spread = features.mean(axis=0), numbers.mean(), numbers.std()
    scale, rows = np.sqrt(_TOTAL_VARIANCE / features.var(axis=0).sum()), np.arange(len(folds))
    inputs = torch.tensor(np.c_[(features - mean) * scale, np.ones(len(rows))]).float()
    wanted = torch.tensor((numbers - centre) / spread).float()
    is_fitted = torch.tensor(folds != np.arange(FOLDS + 1)[:, None])
    rng = torch.Generator().manual_seed(0)
    start = 0.1 * torch.randn(inputs.shape[1], _HIDDEN, generator=rng, dtype=torch.float32)
    hidden = start.repeat(FOLDS + 1, 1, 1).requires_grad_()
    head = start.new_zeros(FOLDS + 1, _HIDDEN, 1).requires_grad_()
    layers, steps = [hidden, head], [start.new_zeros(()) for _ in range(2)]
    means, squares = ([torch.zeros_like(layer) for layer in layers] for _ in range(2))

    def errors(some: Tensor | slice) -> Tensor:
        return ((inputs[some] @ hidden).tanh() @ head)[..., 0] - wanted[some]

    tried: list[tuple[float, Fit]] = []
    while len(tried) < _TRIALS:
        first, last, missed = (
            own.detach().double().numpy() for own in (hidden[-1], head[-1], errors(slice(None)))
        )
        if tried and auc(abs(missed[folds, rows]), abs(missed[-1])) > MOST_MEMBERSHIP_AUC:
            break
        layer = np.vstack([scale * first[:-1], first[-1] - mean @ (scale * first[:-1])])
        out_of_fold = numbers + spread * missed[folds, rows]
        fit = Fit(np.vstack([spread * last, [centre]]), out_of_fold[:, None], layer)
        tried.append((float(np.mean(missed[folds, rows] ** 2)), fit))
        if np.argmin([error for error, _ in tried]) < len(tried) - _PATIENCE:
            break
        for _ in range(_STEPS):
            some = torch.randperm(len(rows), generator=rng)[:_BATCH]
            # A penalty on each feature's length drops those that tell nothing.
            size = hidden[:, :-1].square().sum(dim=2).add(1e-8).sqrt().sum() + head.square().sum()
            loss = (is_fitted[:, some] * errors(some) ** 2).mean(dim=1).sum() + _DECAY * size
            gradients = list(torch.autograd.grad(loss, layers))
            with torch.no_grad():  # the optimiser's class takes seconds to import a compiler
                adam(layers, gradients, means, squares, [], steps, **_ADAM)
    return min(tried, key=lambda each: each[0])[1]
