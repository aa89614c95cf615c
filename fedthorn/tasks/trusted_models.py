"""Fitting the trusted model that suits a run's data, once for all runs that share the examples."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.data.examples import Examples
from fedthorn.data.lazy_array import in_blocks
from fedthorn.detectors.second_opinion.features import Embeddings
from fedthorn.detectors.second_opinion.folds import Scores, Trial
from fedthorn.detectors.second_opinion.rules import rule_for
from fedthorn.detectors.second_opinion.trusted import TrustedModel, fit_trusted, outputs_of
from fedthorn.errors import InputError
from fedthorn.models.encoder import Encoder
from fedthorn.models.randomness import seeded_everywhere
from fedthorn.runs.formats import checksum
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.reference_examples import TrustedExamples

T = TypeVar("T")
UNCHECKABLE = "A second opinion checks only classes, numbers and labels, and this model has none."

# A comparison's server trains run after run, and these are the results that it remembers.
_MOST_KEPT = 64
_kept: dict[str, object] = {}


@dataclass(frozen=True, eq=False)
class Fitted:
    """A model on the CPU, but for its encoder. `name` is a digest of all that it was made from."""

    trusted: TrustedModel
    trial: Trial
    name: str

    def scores(self, data: Examples) -> Scores:
        if not isinstance(encoder := self.trusted.encoder, Encoder):
            return outputs_of(self.trusted, data.inputs)

        def through_encoder() -> Scores:
            features = self.trusted.features(torch.from_numpy(_embedded(encoder, data)))
            return self.trusted.scored(features).double().numpy()

        return _once(self.name + _digest(data.inputs), through_encoder)


def fitted(
    config: Config,
    given: TrustedExamples,
    classes: int,
    device: torch.device,
    encoder: Encoder | None = None,
) -> Fitted:
    """An encoder that is not given is built from the public weights, whatever `init` is."""
    task, examples = task_of(config), given.examples
    if not (rule := rule_for(task.target)):
        raise InputError(UNCHECKABLE)
    with seeded_everywhere(config.seed):
        encoder = encoder or task.model.encoder(examples.inputs.shape[1:], classes)
    groups = np.arange(len(examples)) if given.groups is None else given.groups
    made_of = {"labels": examples.labels, "groups": groups}
    facts = [
        config.seed,
        classes,
        rule.name,
        config.model if encoder else "",
        _digest(examples.inputs),
    ]
    if encoder:
        encoder.to(device)
        facts += [config.image_size, device.type, *map(_digest, encoder.learner.views().values())]
    else:
        facts.append(str(task.saver.settings_from_data()))
    name = checksum({"facts": facts}, made_of)

    def fit() -> tuple[TrustedModel, Trial]:
        inputs = _embedded(encoder, examples) if encoder else examples.inputs
        features = Embeddings() if encoder else task.inputs.trusted_features(inputs)
        return fit_trusted(
            features, inputs, examples.labels, classes, seed=config.seed, groups=groups, rule=rule
        )

    model, trial = _once(name, fit)
    return Fitted(model.with_encoder(encoder), trial, name)


def _embedded(encoder: Encoder, data: Examples) -> NDArray[np.float32]:
    return encoder.learner.map_batches(lambda inputs, _: encoder(inputs), data)


def _once(name: str, make: Callable[[], T]) -> T:
    _kept[name] = _kept.pop(name) if name in _kept else make()
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return cast(T, _kept[name])


def _digest(array: NDArray[Any]) -> str:
    digest = hashlib.sha256(f"{array.shape} {array.dtype}".encode())
    array = array if array.ndim else array[None]
    for rows in in_blocks(array, np.arange(len(array))):
        digest.update(array[rows].tobytes())
    return digest.hexdigest()
