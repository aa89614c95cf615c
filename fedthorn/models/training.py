"""Local training, as clients and the server do it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fedthorn.data.examples import Examples, Rows
from fedthorn.models.devices import half_precision, has_room_for_data, rows_on
from fedthorn.models.learner import Learner
from fedthorn.models.randomness import seed_rng


@dataclass(frozen=True)
class Hooks:
    """Callbacks for each training step. Without a `loss`, the learner's own is minimised."""

    loss: Callable[[nn.Module, Tensor], Tensor] | None = None
    after_step: Callable[[nn.Module], None] | None = None


def train_steps(
    learner: Learner,
    data: Examples,
    seed: int,
    steps: int,
    hooks: Hooks | None = None,
    keep_as: Hashable = None,
) -> float:
    """Take `steps` steps with a fresh optimiser, and return the mean loss.

    Data that never changes may stay on the GPU, under the name `keep_as`.
    """
    hooks, model, device = hooks or Hooks(), learner.model, learner.device
    half = half_precision(device) if learner.settings.precision == "mixed" else None
    seed_rng(device, seed)
    model.train()
    optimizer = learner.optimizer(parameters := list(learner.trainable.values()))
    scaler = torch.GradScaler(device.type, enabled=half == torch.float16)
    source = _resident(learner, data, keep_as) or (data.inputs, data.labels)
    total = torch.zeros((), device=device)
    replays = learner.is_replayable and device.type == "cpu" and not (half or hooks.loss)
    for rows in _batches(len(data), learner.settings.batch_size, steps, seed):
        inputs, labels = (rows_on(device, part, rows) for part in source)
        if replays:
            loss, *gradients = learner.loss_and_gradients(inputs, labels)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        else:
            optimizer.zero_grad()
            with torch.autocast(device.type, half, enabled=half is not None):
                loss = learner.loss(inputs, labels)
            scaler.scale(hooks.loss(model, loss) if hooks.loss else loss).backward()
        scaler.step(cast(torch.optim.Optimizer, optimizer))
        scaler.update()
        if hooks.after_step:
            with torch.no_grad():
                hooks.after_step(model)
        total += loss.detach()
    model.zero_grad()
    return float(total) / steps


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """A last batch of one example joins the batch before it."""
    return max(1, -(-examples // batch_size) - (batch_size > 1 and examples % batch_size == 1))


def _resident(learner: Learner, data: Examples, name: Hashable) -> tuple[Tensor, Tensor] | None:
    is_new, device = name is not None and name not in learner.resident, learner.device
    if is_new and isinstance(data.inputs, np.ndarray) and has_room_for_data(device):
        inputs, labels = (torch.tensor(part, device=device) for part in (data.inputs, data.labels))
        learner.resident[name] = inputs, labels
    return learner.resident.get(name)


def _batches(examples: int, batch_size: int, steps: int, seed: int) -> list[Rows]:
    rng, batches = np.random.default_rng(seed), list[Rows]()
    cuts = batch_size * np.arange(1, steps_per_epoch(examples, batch_size))
    while len(batches) < steps:
        batches += np.split(rng.permutation(examples), cuts)
    # BatchNorm refuses one example, and the same one twice has the same mean loss.
    return [np.repeat(rows, 2) if len(rows) == 1 else rows for rows in batches[:steps]]
