"""What honest training could have taught: the span of the clean examples' own gradients."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.detectors.audit.case import Case
from fedthorn.runs.history import Span, narrowed
from fedthorn.strategies.numerics.count_sketch import count_sketch

Sketches = NDArray[np.float32]

WIDEST = 1 << 15
# So many examples are used, or fewer down to the least if their forward passes take more work.
MOST_EXAMPLES, LEAST_EXAMPLES, MOST_FLOPS = 500, 100, 1e11
# A direction with under this share of the gradients' variance is not explained by them.
RIDGE = 2e-5


class CleanGradients:
    """An honest update is a sum of gradients like these, whatever the client's mix of classes."""

    def __init__(self, case: Case, span: Span) -> None:
        self.arrays, self.key, self.width = span.arrays, span.key, min(span.width, WIDEST)
        count = int(np.clip(MOST_FLOPS / case.flops, LEAST_EXAMPLES, MOST_EXAMPLES))
        examples = zip(case.inputs[:count], case.truth, strict=False)
        own = unit(np.stack([self.of(case, one[None], answers) for one, answers in examples]))
        variances, axes = np.linalg.eigh((own @ own.T).astype(float))
        variances, ridge = variances.clip(1e-9), RIDGE * len(own)
        shares = 1 - np.sqrt(ridge / (variances + ridge))
        self._basis = (axes * np.sqrt(shares / variances)).T.astype(np.float32) @ own

    def of(self, case: Case, inputs: Tensor, answers: Tensor | list[int]) -> Sketches:
        """The change that would give the inputs these answers, as the history holds an update."""
        case.probe.load(case.model)
        tensors = {name: case.probe.tensors[name] for name in self.arrays}
        weights = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        odds = case.forward(inputs)[:, answers].mean(dim=0).sum()
        found = torch.autograd.grad(odds, list(weights.values()), materialize_grads=True)
        slopes = dict(zip(weights, found, strict=True))
        whole = (slopes[n] if n in slopes else torch.zeros_like(t) for n, t in tensors.items())
        arrays = (slope.to_dense().float().numpy(force=True) for slope in whole)
        size = sum(tensor.numel() for tensor in tensors.values())
        return np.nan_to_num(
            narrowed(count_sketch(arrays, size, self.key), self.width), False, 0, 0, 0
        )

    def unexplained(self, sketches: Sketches) -> Sketches:
        sketches = narrowed(sketches, self.width)
        return np.asarray(sketches - (sketches @ self._basis.T) @ self._basis)


def unit(sketches: Sketches) -> Sketches:
    lengths = np.linalg.norm(sketches.astype(float), axis=-1, keepdims=True)
    return np.asarray(sketches / lengths.clip(1e-30), np.float32)
