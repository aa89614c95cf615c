"""Triggers that the attackers optimise against the global model, and keep across rounds."""

from abc import ABC, abstractmethod
from typing import cast

import numpy as np

from fedthorn.attacks.context import AttackContext, sample_pooled
from fedthorn.attacks.deferred import Learner, devices, torch
from fedthorn.attacks.trigger import Memory, Trigger
from fedthorn.data.targets.target import Scored

BATCH = 32


class LearnedTrigger(Trigger, ABC):
    """A `Trigger` that the attackers optimise against the global model in every round.

    Its `stamp` reads `scenario.memory`, which is empty until the first `learn`.

    Example:
        >>> class Brightness(fedthorn.LearnedTrigger):
        ...     def learn(self, ctx):
        ...         return {"level": ctx.bench.examples(0).inputs.max(keepdims=True)}
        ...     def stamp(self, inputs, scenario):
        ...         inputs[:, :, :1, :1] = scenario.memory.get("level", 255)
        ...         return inputs
        >>> scenario = fedthorn.Scenario("digits", 10, 0, 5, 0.5, 2, Brightness())
        >>> Brightness().stamp(np.zeros((1, 1, 1, 2), np.uint8), scenario).tolist()
        [[[[255, 0]]]]
    """

    @abstractmethod
    def learn(self, ctx: AttackContext) -> Memory:
        """As an attack's `remember`, and just before it."""


def source_batches(ctx: AttackContext) -> list["torch.Tensor"]:
    """A sample of the coalition's clean inputs of the source class, as floats on the device."""
    everyone = map(ctx.bench.examples, range(ctx.scenario.attackers))
    sources = ((own, np.flatnonzero(ctx.scenario.is_source(own.labels))) for own in everyone)
    inputs = torch.tensor(sample_pooled(sources, ctx.rng).inputs, device=ctx.bench.learner.device)
    return list(inputs.float().split(BATCH)) if len(inputs) else []


def target_loss(
    learner: Learner, inputs: "torch.Tensor", ctx: AttackContext
) -> tuple["torch.Tensor", float]:
    """The loss of giving these inputs the target label, and the share that get it."""
    with devices.differentiable(learner.model.eval()):
        outputs, scenario = learner.forward(inputs), ctx.scenario
    wanted = torch.tensor(
        scenario.aim.wanted(len(outputs), scenario.classes), device=outputs.device
    )
    hits = cast(Scored, scenario.target).reached(outputs, wanted)
    return scenario.aim.loss(outputs), float(hits.float().mean())
