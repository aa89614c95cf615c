"""Telling images, signals, rows and tokens apart, since a user's app has no Task."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedthorn.data.examples import PADDING
from fedthorn.detectors.audit.case import Conversion
from fedthorn.detectors.audit.columns import ColumnSpace
from fedthorn.detectors.audit.pixels import PixelSpace
from fedthorn.detectors.audit.signals import HIGHEST, SignalSpace
from fedthorn.detectors.audit.space import Space
from fedthorn.detectors.audit.trusted import Reader
from fedthorn.detectors.audit.words import TokenSpace
from fedthorn.detectors.second_opinion.features import Columns, Edges, Embeddings
from fedthorn.detectors.second_opinion.waves import Waves
from fedthorn.errors import InputError
from fedthorn.models.reference import Reference
from fedthorn.models.user_modules import Inputs

Decode = Callable[[list[int]], str]

_IN_TIME = nn.Conv1d | nn.RNNBase


def recognise_inputs(probe: Reference, decode: Decode | None) -> tuple[Space, Conversion]:
    decode = decode or (lambda tokens: " ".join(f"#{token}" for token in tokens))
    if "input_ids" in probe.inputs:
        probe.learner.target.require_classes(
            "A language model has no classes, so it cannot be audited."
        )
        return TokenSpace(decode, PADDING), Conversion(_mark_padding, _with_attention_mask)
    (key, inputs), *others = probe.inputs.items()
    if others or not 2 <= inputs.ndim <= 4:
        raise InputError(
            "An audit takes images, signals, rows of numbers, or token ids, as one tensor or as "
            "`input_ids` and `attention_mask`."
        )
    if inputs.ndim > 2 and inputs.min() == inputs.max():
        raise InputError("The clean inputs are blank.")
    if inputs.ndim == 3 and any(isinstance(layer, _IN_TIME) for layer in probe.module.modules()):
        centre, reach = float(inputs.float().mean()), HIGHEST * float(inputs.float().std())
        return SignalSpace(centre - reach, centre + reach), _time_last(key, inputs)
    if inputs.ndim > 2:
        return PixelSpace(float(inputs.min()), float(inputs.max())), _channels_first(key, inputs)
    if inputs.is_floating_point():
        return ColumnSpace(), Conversion.identity(key)
    padding, width = int(inputs[:, -1].mode().values), inputs.shape[1]
    return TokenSpace(decode, padding), Conversion(
        lambda given: given[key],
        lambda ids: {key: nn.functional.pad(ids, (0, width - ids.shape[1]), value=padding)},
    )


def features_of(space: Space, inputs: Tensor) -> Reader:
    """What the trusted model reads. Without a public encoder, a text is a bag of its tokens."""
    if isinstance(space, TokenSpace):
        known = inputs[inputs != space.padding].unique().cpu()
        return lambda texts: Embeddings()(
            torch.stack([torch.isin(known, text) for text in texts.cpu()])
        )
    array = inputs.float().numpy(force=True)
    features = (
        Columns.of(array) if array.ndim == 2 else (Waves if array.ndim == 3 else Edges).of(array)
    )
    return lambda batch: features(batch.cpu())


def _time_last(key: str, signals: Tensor) -> Conversion:
    if signals.shape[2] < signals.shape[1]:
        return Conversion(lambda given: given[key].mT, lambda x: {key: x.mT})
    return Conversion.identity(key)


def _channels_first(key: str, images: Tensor) -> Conversion:
    if images.ndim == 3:
        return Conversion(lambda given: given[key][:, None], lambda x: {key: x[:, 0]})
    if images.shape[3] < images.shape[1]:  # the channels come last
        return Conversion(lambda given: given[key].movedim(3, 1), lambda x: {key: x.movedim(1, 3)})
    return Conversion.identity(key)


def _mark_padding(given: Inputs) -> Tensor:
    """With all padding at the end."""
    ids = given["input_ids"].long()
    is_padding = given.get("attention_mask", torch.ones_like(ids)) == 0
    return ids.masked_fill(is_padding, PADDING).gather(1, is_padding.byte().argsort(stable=True))


def _with_attention_mask(ids: Tensor) -> Inputs:
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids != PADDING).long()}
