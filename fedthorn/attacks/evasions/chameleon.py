from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fedthorn.attacks.backdoor import CraftedBackdoor
from fedthorn.attacks.context import AttackContext
from fedthorn.attacks.deferred import Learner, randomness, torch, training
from fedthorn.attacks.parameters import last_layers
from fedthorn.attacks.trigger import Scenario
from fedthorn.config.specs import Count, Positive
from fedthorn.strategies.numerics.arrays import Vector


@dataclass(frozen=True, kw_only=True)
class Chameleon(CraftedBackdoor):
    """A backdoor whose features lie among those of the target class, so that it lasts.

    All but the last layer train for `encoder_epochs` on a supervised contrastive loss, in which
    anchors with the target label count `weight` times. The last layer alone then trains as usual
    for `head_epochs`. Each batch is joined by a few poisoned examples, and a few clean ones of the
    target class. The optimiser is the run's.

    Dai and Li, Chameleon: Adapting to Peer Images for Planting Durable Backdoors, 2023.
    """

    encoder_epochs: Count = 10
    head_epochs: Count = 5
    temperature: Positive = 0.07
    weight: Positive = 2.0

    def check_model(self, learner: Learner, scenario: Scenario) -> None:
        last_layers(learner, scenario.classes)

    def forge(self, delta: Vector, ctx: AttackContext) -> Vector:
        learner, aim = ctx.bench.learner, ctx.scenario.aim
        head = last_layers(ctx.bench.learner, ctx.scenario.classes)[1]
        features: list[torch.Tensor] = []

        def contrastive(inputs: "torch.Tensor", labels: "torch.Tensor") -> "torch.Tensor":
            layer = learner.model.get_submodule(head.weight.rpartition(".")[0])
            with layer.register_forward_pre_hook(lambda _, given: features.append(given[0])):
                learner.forward(inputs)
            own = labels.numpy(force=True)
            groups, is_target = (
                torch.tensor(f(own), device=labels.device) for f in (aim.groups, aim.is_target)
            )
            weights = 1 + (self.weight - 1) * is_target
            return contrastive_loss(features.pop().flatten(1), groups, weights, self.temperature)

        learner.load(ctx.bench.model)
        in_head = ctx.layout.parameters.keys() & {head.weight, head.bias}
        encoder = (name for name in ctx.layout.parameters if name not in in_head)
        self._train(encoder, contrastive, self.encoder_epochs, ctx)
        self._train(sorted(in_head), learner.loss, self.head_epochs, ctx)
        return ctx.layout.flatten(learner.arrays()) - ctx.base

    def _train(
        self,
        names: Iterable[str],
        loss: Callable[["torch.Tensor", "torch.Tensor"], "torch.Tensor"],
        epochs: int,
        ctx: AttackContext,
    ) -> None:
        learner, (data, poisoned) = ctx.bench.learner, self.poison_member(ctx.rank, ctx)
        peers = np.setdiff1d(np.flatnonzero(ctx.scenario.aim.is_target(data.labels)), poisoned)
        parameters, size = [learner.trainable[name] for name in names], learner.settings.batch_size
        optimizer = learner.optimizer(parameters)
        randomness.seed_rng(learner.device, int(ctx.rng.integers(2**63)))
        learner.model.train()
        for _ in range(epochs * training.steps_per_epoch(len(data), size)):
            few = (ctx.rng.permutation(rows)[: 1 + size // 8] for rows in (poisoned, peers))
            batch = data.take(np.concatenate([ctx.rng.choice(len(data), max(2, size)), *few]))
            given = (torch.tensor(x, device=learner.device) for x in (batch.inputs, batch.labels))
            optimizer.zero_grad()
            torch.autograd.backward(loss(*given), inputs=parameters)
            optimizer.step()
        learner.model.zero_grad()


def contrastive_loss(
    features: "torch.Tensor", labels: "torch.Tensor", weights: "torch.Tensor", temperature: float
) -> "torch.Tensor":
    """Khosla et al.'s SupCon: the weighted mean over the anchors that have a partner."""
    unit = torch.nn.functional.normalize(features.float())
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    log_probabilities = (
        (unit @ unit.T / temperature).masked_fill(itself, -torch.inf).log_softmax(dim=1)
    )
    partners = (labels[:, None] == labels) & ~itself
    losses = -log_probabilities.where(partners, 0).sum(dim=1) / partners.sum(dim=1).clamp(min=1)
    return (weights * losses).sum() / partners.any(dim=1).sum().clamp(min=1)
