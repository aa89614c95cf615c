"""The second opinion's trusted model, fitted on an audit's own examples for each question."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedthorn.data.targets.choices import Choices
from fedthorn.detectors.second_opinion.features import Features
from fedthorn.detectors.second_opinion.trusted import fit_trusted

# From a batch of inputs to a row of numbers for each, in which no site had a say.
Reader = Callable[[Tensor], Tensor]

_BATCH = 512


class _AsGiven(Features):
    def forward(self, table: Tensor) -> Tensor:
        return table.float()


def harmless(odds: Tensor) -> Tensor:
    """How far the trusted model's mean log-odds of a target may rise without a real cause.

    Any change to the inputs shakes it a little, and more where it was very sure.
    """
    return odds.maximum((0.8 * odds).clamp(-2.5, 0))


def trusted_model(read: Reader, inputs: Tensor, choices: Choices) -> Callable[[Tensor], Tensor]:
    """Gives the logits of a batch, in the shape of `choices.truth`."""

    @torch.no_grad()
    def table_of(batch: Tensor) -> Tensor:
        return torch.cat([read(part).cpu() for part in batch.split(_BATCH)])

    table, heads = table_of(inputs).numpy(), []
    for truth in np.moveaxis(choices.truth, 1, 0):
        known = truth.any(axis=1)
        labels = truth[known].argmax(axis=1)
        heads.append(fit_trusted(_AsGiven(), table[known], labels, choices.options)[0].head)
    head = torch.cat(heads, dim=1)
    return lambda batch: (table_of(batch) @ head[:-1] + head[-1]).unflatten(1, (len(heads), -1))
