"""The trusted model: fixed features and a small head, stored as named arrays and facts."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from fedthorn.detectors.second_opinion.features import Columns, Edges, Embeddings, Features
from fedthorn.detectors.second_opinion.folds import Scores, Trial, one_thread
from fedthorn.detectors.second_opinion.rule import Rule
from fedthorn.detectors.second_opinion.rules import RULES
from fedthorn.detectors.second_opinion.waves import Waves
from fedthorn.errors import InputError, cause
from fedthorn.models.learner import Learner

Encoder = Callable[[Tensor], Tensor]

_KINDS = {features.kind: features for features in (Columns, Edges, Embeddings, Waves)}
_FEATURES = "features."


class TrustedModel(nn.Module):
    """Gives the same outputs as the model that it checks, for a batch of inputs.

    `encoder` is a frozen model that no site has touched, in eval mode. It is not stored.
    """

    head: Tensor
    hidden: Tensor | None

    def __init__(
        self,
        features: Features,
        head: ArrayLike,
        encoder: Encoder | None,
        hidden: ArrayLike | None = None,
        rule: Rule = RULES["class"],
    ) -> None:
        super().__init__()
        self.features, self.encoder, self.rule = features, encoder, rule
        for name, layer in {"head": head, "hidden": hidden}.items():
            array = None if layer is None else np.asarray(layer, np.float32).copy("C")
            self.register_buffer(name, None if array is None else torch.from_numpy(array))

    def with_encoder(self, encoder: Encoder | None) -> "TrustedModel":
        return TrustedModel(self.features, self.head, encoder, self.hidden, self.rule)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scored(self.features(inputs if self.encoder is None else self.encoder(inputs)))

    def scored(self, features: Tensor) -> Tensor:
        if self.hidden is not None:
            features = torch.addmm(self.hidden[-1], features, self.hidden[:-1]).tanh()
        return torch.addmm(self.head[-1], features, self.head[:-1])

    def stored(self) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
        """Arrays for a safetensors file, and facts for JSON."""
        arrays = dict(self.named_buffers(recurse=False)) | self.features.state_dict(
            prefix=_FEATURES
        )
        facts = {"kind": self.features.kind, "rule": self.rule.name}
        return {name: a.cpu().numpy() for name, a in arrays.items()}, facts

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
            features, rule = _KINDS[facts["kind"]](**own), RULES[facts.get("rule", "class")]
            model = cls(features, arrays["head"], encoder, arrays.get("hidden"), rule)
            blank = torch.zeros(
                1, *model.features.input_shape(len(arrays.get("hidden", model.head)) - 1)
            )
            if not model.scored(model.features(blank)).isfinite().all():
                raise ValueError("its scores are not finite")
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"The stored trusted model is damaged. {cause(error)}") from error
        return model


def fit_trusted(
    features: Features,
    inputs: NDArray[Any],
    labels: NDArray[Any],
    outputs: int,
    *,
    seed: int = 0,
    groups: NDArray[Any] | None = None,
    rule: Rule = RULES["class"],
) -> tuple[TrustedModel, Trial]:
    """A model of these examples alone, and the scores that calibrate it.

    Args:
        features: `Columns.of(inputs)`, `Edges.of(inputs)`, or `Embeddings()` for an encoder's.
        groups: Rows with one value here, such as a patient's, are never split between folds.
    """
    if not len(labels):
        raise InputError("A second opinion needs labelled examples, and there are none.")
    groups = np.arange(len(labels)) if groups is None else groups
    with one_thread():
        table = outputs_of(features, inputs)
        fit = rule.fit(table, labels, outputs, seed, groups)
        trial = Trial(labels, fit.out_of_fold, fit.outputs(table), groups)
    return TrustedModel(features, fit.head, None, fit.hidden, rule), trial


def outputs_of(module: nn.Module, inputs: NDArray[Any]) -> Scores:
    learner = Learner(module)
    learner.prediction_batch = 512
    return learner.outputs(inputs).astype(np.float64)
