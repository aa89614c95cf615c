"""The trusted model: fixed features and a linear head, stored as named arrays and facts."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.detectors.second_opinion.features import Columns, Edges, Embeddings, Features
from fedthorn.detectors.second_opinion.folds import (
    FEWEST,
    Labels,
    Scores,
    Trial,
    fold_numbers,
    one_thread,
    widened,
)
from fedthorn.detectors.second_opinion.head import fit_head
from fedthorn.errors import InputError, cause
from fedthorn.models.learner import Learner

Encoder = Callable[[Tensor], Tensor]

_KINDS = {features.kind: features for features in (Columns, Edges, Embeddings)}
_FEATURES = "features."


class TrustedModel(nn.Module):
    """Scores each class for a batch of inputs.

    `encoder` is a frozen model that no site has touched, in eval mode. It is not stored.
    """

    head: Tensor

    def __init__(self, features: Features, head: NDArray[Any], encoder: Encoder | None) -> None:
        super().__init__()
        self.features, self.encoder = features, encoder
        self.register_buffer("head", torch.tensor(head, dtype=torch.float32).contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scored(self.features(inputs if self.encoder is None else self.encoder(inputs)))

    def scored(self, features: Tensor) -> Tensor:
        return torch.addmm(self.head[-1], features, self.head[:-1])

    def stored(self) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
        """Arrays for a safetensors file, and facts for JSON."""
        arrays = {"head": self.head, **self.features.state_dict(prefix=_FEATURES)}
        return {name: a.cpu().numpy() for name, a in arrays.items()}, {"kind": self.features.kind}

    @classmethod
    def rebuilt(
        cls,
        arrays: Mapping[str, NDArray[Any]],
        facts: Mapping[str, Any],
        encoder: Encoder | None = None,
    ) -> Self:
        """The model that gave these in `stored`. Arrays with other names are ignored."""
        own = {n.removeprefix(_FEATURES): a for n, a in arrays.items() if n.startswith(_FEATURES)}
        try:
            model = cls(_KINDS[facts["kind"]](**own), arrays["head"], encoder)
            blank = torch.zeros(1, *model.features.input_shape(len(model.head) - 1))
            if not model.scored(model.features(blank)).isfinite().all():
                raise ValueError("its scores are not finite")
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"The stored trusted model is damaged. {cause(error)}") from error
        return model


def fit_trusted(
    features: Features,
    inputs: NDArray[Any],
    labels: Labels,
    classes: int,
    *,
    seed: int = 0,
    groups: NDArray[Any] | None = None,
) -> tuple[TrustedModel, Trial]:
    """A model of these examples alone, and the scores that calibrate it.

    Args:
        features: `Columns.of(inputs)`, `Edges.of(inputs)`, or `Embeddings()` for an encoder's.
        labels: Class numbers below `classes`.
        groups: Rows with one value here, such as a patient's, are never split between folds.
    """
    if not len(labels):
        raise InputError("A second opinion needs labelled examples, and there are none.")
    fitted = np.flatnonzero(np.bincount(labels, minlength=classes) >= FEWEST)
    rows = np.isin(labels, fitted)
    with one_thread():
        table = outputs_of(features, inputs)
        head, out_of_fold = np.zeros((table.shape[1] + 1, classes)), None
        if len(fitted):
            folds = fold_numbers(labels[rows], seed, None if groups is None else groups[rows])
            weights, out_of_fold = fit_head(table[rows], fitted.searchsorted(labels[rows]), folds)
            head[:-1, fitted], head[-1:] = weights[:-1], widened(weights[-1:], fitted, classes)
        in_sample = table @ head[:-1] + head[-1]
    unseen = in_sample.copy()
    if out_of_fold is not None:
        unseen[rows] = widened(out_of_fold, fitted, classes)
    return TrustedModel(features, head, None), Trial(labels, unseen, in_sample)


def outputs_of(module: nn.Module, inputs: NDArray[Any]) -> Scores:
    learner = Learner(module)
    learner.prediction_batch = 512
    return learner.outputs(inputs).astype(np.float64)
