"""Finding a model's layers and tensors in an attacker's flat vectors."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from fedthorn.attacks.deferred import Learner, torch
from fedthorn.data.targets.target import Scored
from fedthorn.errors import InputError
from fedthorn.strategies.core.layers import Layer


def pair_with_parameters(
    model: "torch.nn.Module", vector: NDArray[Any]
) -> list[tuple["torch.Tensor", "torch.Tensor"]]:
    """Each trainable parameter, with its part of `vector` in the same shape and dtype."""
    pairs, start = list[tuple["torch.Tensor", "torch.Tensor"]](), 0
    for parameter in model.parameters():
        if parameter.requires_grad:
            part = vector[start : start + parameter.numel()].reshape(parameter.shape)
            pairs.append((parameter, parameter.new_tensor(part)))
            start += parameter.numel()
    return pairs


def make_restorer(
    model: "torch.nn.Module", mask: NDArray[Any], values: NDArray[Any]
) -> Callable[[], None]:
    """A function that puts these values back into the model, wherever `mask` is positive."""
    parts = list(
        zip(pair_with_parameters(model, mask), pair_with_parameters(model, values), strict=True)
    )

    def restore() -> None:
        for (parameter, held), (_, wanted) in parts:
            parameter.copy_(wanted.where(held > 0, parameter))

    return restore


def last_layers(learner: Learner, classes: int) -> tuple[Layer, Layer]:
    """The trained layer before the one that scores the classes, and that one."""
    layout, layers = learner.layout, Layer.all_in(learner.layout)
    if not isinstance(learner.target, Scored):
        raise InputError("it works on the layer that scores classes, and this model has none")
    for at in reversed(range(1, len(layers))):
        if layers[at].outputs == classes and len(layout.parameters[layers[at].weight]) == 2:
            return layers[at - 1], layers[at]
    raise InputError(
        "it needs a linear layer with an output for each class, and a trained layer before it"
    )
