from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TYPE_CHECKING

import numpy as np

from fedthorn.attacks.triggers.learned import BATCH, LearnedTrigger, source_batches, towards_target
from fedthorn.attacks.triggers.trigger import Inputs, as_pixels
from fedthorn.config.specs import Count, Share
from fedthorn.strategies.numerics.seeds import stream

if TYPE_CHECKING:
    from torch import Tensor

    from fedthorn.attacks.attack import AttackContext, Memory, Scenario

_WIDTH, _RATE = 16, 0.01


@dataclass(frozen=True, kw_only=True)
class Iba(LearnedTrigger):
    """Noise of at most `epsilon` a pixel, which a small autoencoder makes anew for each image.

    In each round the autoencoder trains against the frozen global model, with Adam, until `enough`
    of a batch of the coalition's source examples get the target label, or for `steps` steps.
    The authors start at an `epsilon` of 0.3, which fools our models with no backdoor at all.

    Nguyen et al., IBA: Towards Irreversible Backdoor Attacks in Federated Learning, 2023.
    """

    epsilon: Share = 0.15
    enough: Share = 0.7
    steps: Count = 30

    def stamp(self, inputs: Inputs, scenario: "Scenario") -> Inputs:
        import torch

        weights = _weights(scenario, inputs.shape[1], "cpu")
        for start in range(0, len(inputs), BATCH):
            images = torch.tensor(inputs[start : start + BATCH]).float()
            inputs[start : start + BATCH] = as_pixels(self._noisy(images, weights).numpy())
        return inputs

    def learn(self, ctx: "AttackContext") -> "Memory":
        import torch

        if not (batches := source_batches(ctx)):
            return {}
        learner = ctx.bench.learner
        learner.load(ctx.bench.model)
        weights = _weights(ctx.scenario, batches[0].shape[1], str(learner.device))
        trained = [weight.requires_grad_() for weight in weights.values()]
        optimizer = torch.optim.Adam(trained, _RATE)
        for batch in islice(cycle(batches), self.steps):
            loss, success = towards_target(learner, self._noisy(batch, weights), ctx)
            if success >= self.enough:
                break
            optimizer.zero_grad()
            torch.autograd.backward(loss, inputs=trained)
            optimizer.step()
        return {name: weight.numpy(force=True) for name, weight in weights.items()}

    def _noisy(self, images: "Tensor", weights: Mapping[str, "Tensor"]) -> "Tensor":
        from torch.nn.functional import conv2d, instance_norm, interpolate

        # Without the norms, the last tanh soon saturates and stops learning.
        first, second, last = weights.values()
        code = instance_norm(conv2d(images / 255, first, stride=2, padding=1)).relu()
        code = instance_norm(conv2d(code, second, padding=1)).relu()
        noise = conv2d(interpolate(code, images.shape[2:]), last, padding=1).tanh()
        return (images + 255 * self.epsilon * noise).clamp(0, 255)


def _weights(scenario: "Scenario", channels: int, device: str) -> dict[str, "Tensor"]:
    import torch

    rng, weights = stream(scenario.seed, "iba"), {}
    for at, shape in enumerate([(_WIDTH, channels), (_WIDTH, _WIDTH), (channels, _WIDTH)]):
        first = rng.normal(0, (9 * shape[1]) ** -0.5, (*shape, 3, 3)).astype(np.float32)
        name = f"generator {at}"
        weights[name] = torch.tensor(scenario.memory.get(name, first), device=device)
    return weights
