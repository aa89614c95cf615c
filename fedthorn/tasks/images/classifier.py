"""A built-in model, one of torchvision's, or the user's own, fitted to the run's images."""

import inspect
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedthorn.config.schema import Config
from fedthorn.config.specs import load_plugin
from fedthorn.errors import InputError, cause
from fedthorn.tasks.examples import Shape
from fedthorn.tasks.images import Images
from fedthorn.tasks.images.networks import NETWORKS
from fedthorn.tasks.network import Network
from fedthorn.tasks.optimizers import Optimizer, Sgd

# Their auxiliary heads would never train, and Inception's needs images of 299 pixels.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")
_TORCHVISION_SIDES = (32, 64, 96, 224)


class _Feed(NamedTuple):
    """The form in which a model takes images."""

    shape: Shape
    dtype: torch.dtype = torch.float32


class ImageClassifier(Network):
    prediction_batch = 128

    def __init__(self, name: str, shape: Shape, classes: int) -> None:
        self._feed = _Feed(shape)
        try:
            if name in NETWORKS:
                self.module = NETWORKS[name](shape, classes).to(memory_format=torch.channels_last)
                return
            self.module = _own_module(name, shape, classes).eval()
            outputs = self._find_feed(_feeds(name, self.module, shape), torch.zeros(2, *shape))
        except InputError:
            raise
        except Exception as error:  # the user's own code may raise anything
            raise InputError(
                f"The model '{name}' does not work on images of shape {shape}: {cause(error)} "
                f"{Images.size_advice}"
            ) from error
        if outputs != (2, classes):
            raise InputError(
                f"The model '{name}' gives {outputs[1:]} outputs for {classes} classes. "
                "Its factory can take num_classes."
            )

    def logits(self, inputs: Tensor) -> Tensor:
        pixels, (shape, dtype) = inputs / 255, self._feed
        if pixels.shape[2:] != shape[1:]:
            pixels = nn.functional.interpolate(pixels, shape[1:], mode="bilinear", antialias=True)
        if pixels.shape[1] != shape[0]:
            pixels = pixels.repeat(1, shape[0], 1, 1)
        outputs: Any = self.module(pixels.to(dtype))
        if isinstance(outputs, dict):
            outputs = outputs["logits"]
        logits: Tensor = outputs[0] if isinstance(outputs, tuple | list) else outputs
        return logits

    def optimizer(self, parameters: list[nn.Parameter], config: Config) -> Optimizer:
        return Sgd(parameters, config)

    @torch.no_grad()
    def _find_feed(self, feeds: list[_Feed], images: Tensor) -> Shape:
        """Keep the first feed that works. This pass also gives lazy modules their sizes."""
        for self._feed in feeds[:-1]:
            with suppress(RuntimeError, AssertionError, ValueError):
                return tuple(self.logits(images).shape)
        self._feed = feeds[-1]
        return tuple(self.logits(images).shape)


def _feeds(name: str, module: nn.Module, shape: Shape) -> list[_Feed]:
    if _is_torchvision(name):  # these want colour, and some a least or a fixed size
        sides = [side for side in _TORCHVISION_SIDES if side > shape[-1]] or _TORCHVISION_SIDES[-1:]
        return [_Feed((3, *shape[1:])), *(_Feed((3, side, side)) for side in sides)]
    dtypes = [torch.float32, *(p.dtype for p in module.parameters() if p.is_floating_point())]
    return [_Feed(shape, dtype) for dtype in dict.fromkeys(dtypes)]


def _own_module(name: str, shape: Shape, classes: int) -> nn.Module:
    factory = load_plugin("model", name)
    asked = inspect.signature(factory).parameters
    offered = {"input_shape": shape, "num_classes": classes}
    arguments = {key: value for key, value in offered.items() if key in asked}
    if _is_torchvision(name) and name.endswith(_WITH_AUXILIARY_HEADS):
        arguments |= {"aux_logits": False, "init_weights": True}
    module = None
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in asked.values()):
        with suppress(TypeError):  # the keywords may be meant for something else
            module = factory(**arguments | {"num_classes": classes})
    module = factory(**arguments) if module is None else module
    if not isinstance(module, nn.Module):
        raise InputError(f"The model '{name}' gives a {type(module).__name__}, not a torch module.")
    return module


def _is_torchvision(name: str) -> bool:
    return name.startswith("torchvision.models")
