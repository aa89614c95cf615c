from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedthorn.config.specs import Count, Positive, Share
from fedthorn.strategies.core import Outcome, Round, Updates, mean_of
from fedthorn.strategies.core.client_models import batches, models_of, required_probe
from fedthorn.strategies.core.knowledge import Training
from fedthorn.strategies.defenses.bounded import Bounded
from fedthorn.strategies.numerics.geometry import deviations

_BATCH, _LARGEST_GRADIENT = 64, 20.0


@dataclass(frozen=True)
class Masa(Bounded):
    """Make each client's model unlearn clean examples, and drop those whose loss soars.

    A model is the share `fusion` of the client's update, and the rest of the mean one. It climbs
    the loss on `examples` labelled examples for `epochs`, at the learning rate `rate`, in the same
    batches for all. The score is the sum of the epochs' mean losses, and must be under `threshold`
    deviations above the median. So some honest clients are dropped in most rounds.

    The paper unlearns 1% of the training set. For `clip`, see Bounded.

    Xu et al., Identify Backdoored Model in Federated Learning via Individual Unlearning, 2025.
    """

    fusion: Share = 0.7
    examples: Annotated[int, Field(ge=2)] = 64
    epochs: Count = 5
    rate: Positive = 0.001
    threshold: Positive = 1.0
    clip: Positive | None = 3.0
    needs_loss = True
    runs_model = True

    def __call__(self, updates: Updates, round: Round) -> Outcome:
        probe = required_probe(round)
        steps = batches(min(self.examples, len(probe)), _BATCH, self.epochs, round.rng)
        parameters = list(updates.moved().layout.parameters)
        seed = int(round.rng.integers(2**63))
        ascent = Training(steps, parameters, -self.rate, _LARGEST_GRADIENT, seed=seed)
        shared = updates.combine((1 - self.fusion) * updates.shares())
        models = models_of(updates, self.fusion, shared)
        losses = np.array([self.epochs * probe.trained(m, ascent)[1].mean() for m in models])
        sound, scores = np.isfinite(losses), np.full(len(updates), np.inf)
        if sound.any():
            scores[sound] = deviations(losses[sound])
        reasons = [
            f"its unlearning loss of {loss:.3g} is {score:+.2f} deviations from the median; "
            f"the limit is +{self.threshold:g}"
            if np.isfinite(loss)
            else "its loss on the clean examples is not finite"
            for loss, score in zip(losses, scores, strict=True)
        ]
        return mean_of(updates, scores < self.threshold, scores, reasons, by_count=True)
