"""Training a copy of the model on a few examples, to plant a backdoor or to remove one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedthorn.detectors.audit.space import Search
from fedthorn.strategies.core.layout import Model


def tuned(
    search: Search, model: Model, loss: Callable[[], Tensor], steps: int, pace: float = 1
) -> Model:
    """By Adam, from `pace` times the usual rate down to 0."""
    case = search.case
    case.probe.load(model)
    trained = {name: case.probe.tensors[name] for name in search.unused}
    rates = {
        n: pace * search.space.rate * float(np.std(case.model[n] - case.start[n])) for n in trained
    }
    optimizer = torch.optim.Adam([{"params": [t], "lr": rates[n]} for n, t in trained.items()])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in search.track(range(steps), "Unlearning", steps):
        loss().backward(inputs=list(trained.values()))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return {**model, **case.probe.read({name: model[name] for name in trained})}


def distance(odds: Tensor, wanted: Tensor) -> Tensor:
    """Between two models' answers. The second term holds a number that is clearly low or high."""
    entropy = nn.functional.binary_cross_entropy_with_logits(
        odds, wanted.sigmoid(), reduction="none"
    )
    return entropy.sum(dim=1).mean() + 0.05 * nn.functional.huber_loss(odds, wanted)
