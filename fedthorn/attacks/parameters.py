"""Between an attacker's flat vectors and a model's tensors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def paired(model: "Module", vector: NDArray[Any]) -> list[tuple["Tensor", "Tensor"]]:
    """Each trainable parameter, with its part of `vector` in the same shape and dtype."""
    pairs, start = list[tuple["Tensor", "Tensor"]](), 0
    for parameter in model.parameters():
        if parameter.requires_grad:
            part = vector[start : start + parameter.numel()].reshape(parameter.shape)
            pairs.append((parameter, parameter.new_tensor(part)))
            start += parameter.numel()
    return pairs


def holder(model: "Module", mask: NDArray[Any], values: NDArray[Any]) -> Callable[[], None]:
    """A function that puts these values back into the model, wherever `mask` is positive."""
    parts = list(zip(paired(model, mask), paired(model, values), strict=True))

    def hold() -> None:
        for (parameter, held), (_, wanted) in parts:
            parameter.copy_(wanted.where(held > 0, parameter))

    return hold
