"""Making a Hugging Face model say by itself what its outputs are, for an export."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.data.targets.target import Target
from fedthorn.models.learner import Learner


class Head(NamedTuple):
    """The `names` of a saved model's outputs, and the `target` that decodes them."""

    names: Sequence[str]
    target: Target[Any]


@contextmanager
def head_in_units(learner: Learner, example: NDArray[Any], names: Sequence[str]) -> Iterator[Head]:
    """Meanwhile, its last layer gives the user's units. Where it cannot, its names say so."""
    target, inputs = learner.target, torch.tensor(example)
    if target.converted() == target:
        yield Head(names, target)
        return
    offset, factor = _line(target, len(names))
    layers = [
        layer
        for layer in learner.model.modules()
        if isinstance(layer, nn.Linear) and layer.out_features == len(names)
    ]
    kept = [(p, p.detach().clone()) for layer in layers for p in layer.parameters()]

    def restore() -> None:
        for parameter, value in kept:
            parameter.detach().copy_(value)

    with torch.no_grad():
        wanted = target.in_units(learner.forward(inputs))
        for layer in layers:
            layer.weight.mul_(factor[:, None])
            if layer.bias is not None:  # GPT-2's has none
                layer.bias.copy_(layer.bias * factor + offset)
        is_exact = ((learner.forward(inputs) - wanted).abs() <= 1e-3 * factor).all()
    try:
        if is_exact:
            yield Head(names, target.converted())
        else:
            restore()
            terms = zip(names, offset.tolist(), factor.tolist(), strict=True)
            yield Head([f"({name} - {a:.12g}) / {b:.12g}" for name, a, b in terms], target)
    finally:
        restore()


class CheckInUnits(nn.Module):
    """A `check` of outputs that a `Head` gives, which answers in the same units."""

    def __init__(self, check: nn.Module, target: Target[Any], head: Head) -> None:
        super().__init__()
        self.check, self._target, self._converts = check, target, head.target != target
        self._offset, self._factor = _line(target, len(head.names))

    def forward(self, inputs: Tensor, outputs: Tensor) -> Any:
        if not self._converts:
            return self.check(inputs, outputs)
        scores, overruled = self.check(inputs, ((outputs - self._offset) / self._factor).float())
        return self._target.in_units(scores), overruled


def _line(target: Target[Any], outputs: int) -> tuple[Tensor, Tensor]:
    at_zero, at_one = target.in_units(torch.arange(2.0)[:, None].expand(2, outputs))
    return at_zero, at_one - at_zero
