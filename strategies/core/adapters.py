"""The LoRA adapters among a model's arrays: pairs A and B, of which only B A acts."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.validation import value_range
from fedthorn.strategies.numerics.arrays import Matrix
from fedthorn.strategies.numerics.low_rank import Factors, refactored

Shapes = Mapping[str, tuple[int, ...]]

_PEFT_NAME = re.compile(r"((?:.*\.)?lora_(?:embedding_)?)A((?:\..*)?)")
# These hold one adapter for each expert side by side, so their product means nothing.
_FUSED_EXPERTS = re.compile(r"experts(\.base_layer)*\.lora_A")


@dataclass(frozen=True)
class Adapter:
    """`down` and `up` name A and B. `name` and `shape` are their product's."""

    name: str
    down: str
    up: str
    shape: tuple[int, int]

    def factors(self, model: Model) -> Factors:
        up, down = (model[name].astype(float) for name in (self.up, self.down))
        return Factors(up.reshape(len(up), -1), down.reshape(len(down), -1)).steadied()

    def arrays(self, chain: Sequence[Matrix], like: Model) -> dict[str, NDArray[Any]]:
        """The A and B that come closest to the product of `chain`, in the form of `like`'s."""
        factors = refactored(chain, self.factors(like))
        return {
            name: np.clip(factor, *value_range(like[name].dtype))
            .astype(like[name].dtype)
            .reshape(like[name].shape)
            for name, factor in zip((self.up, self.down), factors, strict=True)
        }


def adapters_in(shapes: Shapes) -> list[Adapter]:
    """By peft's names, or by their shapes in a plain list that holds nothing else."""
    return [
        Adapter(name, down, up, (shapes[up][0], math.prod(shapes[down][1:])))
        for name, down, up in _named_pairs(shapes) or _listed_pairs(shapes)
        if _fit(shapes[down], shapes[up])
    ]


def shapes_of(model: Model) -> Shapes:
    return {name: array.shape for name, array in model.items() if array.dtype.kind == "f"}


def _named_pairs(shapes: Shapes) -> list[tuple[str, str, str]]:
    found = (match for name in shapes if (match := _PEFT_NAME.fullmatch(name)))
    return [
        (match.expand(r"\1BA\2"), match[0], match.expand(r"\1B\2"))
        for match in found
        if match.expand(r"\1B\2") in shapes
        and match.expand(r"\1E\2") not in shapes  # AdaLoRA has a third factor between the two
        and not _FUSED_EXPERTS.search(match[0])
    ]


def _listed_pairs(shapes: Shapes) -> list[tuple[str, str, str]]:
    """No whole network is only matrices that narrow to one width and widen again, twice over."""
    names = list(shapes)
    if len(names) < 4 or len(names) % 2 or not all(map(str.isdecimal, names)):
        return []
    pairs, rank = list(zip(names[::2], names[1::2], strict=True)), shapes[names[0]][:1]
    is_adapters = all(
        shapes[down][:1] == shapes[up][1:] == rank
        and len(shapes[down]) == 2
        and 2 * rank[0] <= min(shapes[down][1], shapes[up][0])
        for down, up in pairs
    )
    return [(f"{up}x{down}", down, up) for down, up in pairs] if is_adapters else []


def _fit(down: tuple[int, ...], up: tuple[int, ...]) -> bool:
    """A convolution's kernel is in A, and B's has one place."""
    return min(len(down), len(up)) >= 2 and down[0] == math.prod(up[1:]) and 0 not in down + up
