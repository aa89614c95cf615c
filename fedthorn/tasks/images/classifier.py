"""A built-in model, a pretrained one or the user's own, fitted to the run's images."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedthorn.config.schema import Config
from fedthorn.config.specs import is_plugin
from fedthorn.data.examples import Shape
from fedthorn.errors import InputError, cause, unknown
from fedthorn.models.encoder import Encoder
from fedthorn.models.learner import Learner
from fedthorn.models.user_modules import own_module
from fedthorn.tasks.images import libraries
from fedthorn.tasks.images.freezing import freeze_below, in_order_of_use
from fedthorn.tasks.images.networks import NETWORKS
from fedthorn.tasks.images.pretrained import SIZE_ADVICE, pretrained

_TORCHVISION_SIDES = (32, 64, 96, 224)
_GREY_IN_RGB = (0.299, 0.587, 0.114)


class _Feed(NamedTuple):
    """The form in which a model takes images."""

    shape: Shape
    dtype: torch.dtype = torch.float32


class ImageClassifier(Learner):
    """It takes pixels from 0 to 255, so a trigger is stamped before any normalisation."""

    def __init__(self, config: Config, shape: Shape, classes: int) -> None:
        name, images = config.model, torch.zeros(2, *shape)
        self._pretrained, self._feed = pretrained(name), _Feed(shape)
        try:
            if name in NETWORKS:
                self.model = NETWORKS[name](shape, classes).to(memory_format=torch.channels_last)
                self.is_thread_safe, self.is_replayable = True, name == "small-cnn"
            elif (outputs := self._find_feed(self._build(config, classes), images)) != (2, classes):
                raise InputError(
                    f"The model '{name}' gives {outputs[1:]} outputs for {classes} classes. "
                    "Its factory can take num_classes."
                )
            if config.train_layers:
                run = torch.no_grad()(partial(self.forward, images))
                self.frozen_buffers = freeze_below(self.model.eval(), config.train_layers, run)
        except InputError:
            raise
        except Exception as error:  # the user's own code may raise anything
            raise InputError(
                f"The model '{name}' does not work on images of shape {self._feed.shape}: "
                f"{cause(error)} {SIZE_ADVICE}"
            ) from error
        self.prediction_batch = min(128, max(16, 128 * 64**2 // self._feed.shape[-1] ** 2))

    def forward(self, inputs: Tensor) -> Tensor:
        pixels, (shape, dtype), own = inputs / 255, self._feed, self._pretrained
        if pixels.shape[2:] != shape[1:]:
            mode = "bicubic" if own else "bilinear"
            pixels = nn.functional.interpolate(pixels, shape[1:], mode=mode, antialias=True)
            pixels = pixels.clamp(0, 1) if own else pixels
        if pixels.shape[1] < shape[0]:
            pixels = pixels.repeat(1, shape[0], 1, 1)
        elif pixels.shape[1] > shape[0]:
            pixels = (pixels * _by_channel(pixels, _GREY_IN_RGB)).sum(dim=1, keepdim=True)
        if own:
            pixels = (pixels - _by_channel(pixels, own.mean)) / _by_channel(pixels, own.std)
            pixels = pixels.flip(1) if own.blue_first else pixels
        outputs: Any = self.model(pixels.to(dtype))
        if isinstance(outputs, Mapping):  # PP-LCNet has another name for its logits
            outputs = outputs["logits" if "logits" in outputs or not own else "last_hidden_state"]
        logits: Tensor = outputs[0] if isinstance(outputs, tuple | list) else outputs
        return logits

    def _build(self, config: Config, classes: int) -> list[_Feed]:
        """Make the module, and say which feeds it may take, the best first."""
        name, shape = config.model, self._feed.shape
        if own := self._pretrained:
            self.model = libraries.build(name, own, config.image_size, classes).eval()
            if own.has_batch_norm:
                self.model.to(memory_format=torch.channels_last)
            # A Hugging Face export could not repeat a second resizing.
            sides = [config.image_size, *([] if name.startswith("hf:") else [own.side])]
            return [_Feed((len(own.mean), side, side)) for side in sides]
        self.model = _own_module(name, shape, classes).eval()
        if _is_torchvision(name):  # these want colour, and some a least or a fixed size
            sides = [side for side in _TORCHVISION_SIDES if side > shape[-1]] or [224]
            return [_Feed((3, *shape[1:])), *(_Feed((3, side, side)) for side in sides)]
        floats = (p.dtype for p in self.model.parameters() if p.is_floating_point())
        return [_Feed(shape, dtype) for dtype in dict.fromkeys([torch.float32, *floats])]

    @torch.no_grad()
    def _find_feed(self, feeds: list[_Feed], images: Tensor) -> Shape:
        """Keep the first feed that works. This pass also gives lazy modules their sizes."""
        for self._feed in feeds[:-1]:
            with suppress(RuntimeError, AssertionError, ValueError):
                return tuple(self.forward(images).shape)
        self._feed = feeds[-1]
        return tuple(self.forward(images).shape)


def image_encoder(config: Config, shape: Shape, classes: int) -> Encoder:
    """It gives what the classifier's last layer reads."""
    learner = ImageClassifier(config.model_copy(update={"train_layers": 0}), shape, classes)
    run = torch.no_grad()(partial(learner.forward, torch.zeros(2, *shape)))
    used = in_order_of_use(learner.model, run)
    last = next(layer for layer in reversed(used) if isinstance(layer, nn.Linear | nn.Conv2d))

    def embed(images: Tensor) -> Tensor:
        read: list[Tensor] = []
        with last.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
            learner.forward(images)
        return read[-1].mean(dim=(2, 3)) if isinstance(last, nn.Conv2d) else read[-1].flatten(1)

    return Encoder(learner, embed)


def _by_channel(pixels: Tensor, values: tuple[float, ...]) -> Tensor:
    return pixels.new_tensor(values)[:, None, None]


def _own_module(name: str, shape: Shape, classes: int) -> nn.Module:
    if not is_plugin(name):
        raise unknown("model", name, NETWORKS)
    if _is_torchvision(name) and name.endswith(libraries.WITH_AUXILIARY_HEADS):
        return own_module(name, shape, classes, aux_logits=False, init_weights=True)
    return own_module(name, shape, classes)


def _is_torchvision(name: str) -> bool:
    return name.startswith("torchvision.models")
