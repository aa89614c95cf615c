"""What a strategy or a defense asks of a client, beyond plain training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from fedthorn.config.schema import Config
from fedthorn.data.examples import Examples
from fedthorn.models.learner import Learner
from fedthorn.models.reference import Reference
from fedthorn.models.training import Hooks
from fedthorn.strategies.choices import proximal_mu
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.stages.forget import Forget

FORGETTING_EXAMPLES = 256


@dataclass(frozen=True)
class ClientHook:
    """Each method does nothing unless it is overridden."""

    def step_hooks(self, learner: Learner) -> Hooks:
        """The hooks for each step of the training. `learner` holds the global model."""
        return Hooks()

    def after_training(self, learner: Learner, data: Examples) -> None:
        """Change the trained model in place, before it is sent."""


@dataclass(frozen=True)
class Proximal(ClientHook):
    """FedProx's term in the loss: mu/2 x the squared distance from the global model."""

    mu: float

    def step_hooks(self, learner: Learner) -> Hooks:
        pairs = [(own, own.detach().clone()) for own in learner.trainable.values()]

        def loss(model: nn.Module, plain: Tensor) -> Tensor:
            return plain + self.mu / 2 * sum((own - base).square().sum() for own, base in pairs)

        return Hooks(loss)


@dataclass(frozen=True)
class Forgetting(ClientHook):
    """The stage `forget`, on a new sample of the client's own examples in each round."""

    step: Forget

    def after_training(self, learner: Learner, data: Examples) -> None:
        forget(learner, data, learner.initial, self.step)


def forget(learner: Learner, data: Examples, start: Model, step: Forget) -> None:
    """The sample follows from the seed of the round's training."""
    if len(data) < 2:
        return
    rng = np.random.default_rng(torch.initial_seed())
    probe = Reference.of(learner, data.take(rng.permutation(len(data))[:FORGETTING_EXAMPLES]))
    model, start = learner.arrays(), {name: start[name] for name in learner.trainable}
    learner.load({**model, **step.changes(model, start, probe)})


def strategy_hooks(config: Config) -> list[ClientHook]:
    return [Proximal(mu)] if (mu := proximal_mu(config.strategy)) else []


def chain_hooks(hooks: Sequence[Hooks]) -> Hooks:
    losses = [hook.loss for hook in hooks if hook.loss]
    afterwards = [hook.after_step for hook in hooks if hook.after_step]

    def loss(model: nn.Module, plain: Tensor) -> Tensor:
        return reduce(lambda so_far, change: change(model, so_far), losses, plain)

    def after_step(model: nn.Module) -> None:
        for change in afterwards:
            change(model)

    return Hooks(loss if losses else None, after_step if afterwards else None)
