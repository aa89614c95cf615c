from dataclasses import dataclass

import numpy as np

from fedthorn.attacks.attack import Colluding
from fedthorn.attacks.backdoor import CraftedBackdoor
from fedthorn.attacks.context import AttackContext, concatenate, sample_pooled
from fedthorn.attacks.deferred import Learner, torch, training
from fedthorn.attacks.parameters import last_layers, pair_with_parameters
from fedthorn.attacks.trigger import Memory, Scenario
from fedthorn.config.specs import Decay, NonNegative, Positive
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.geometry import ratio
from fedthorn.strategies.numerics.seeds import stream

_GROUP = _MASKED_ROWS = _MOST_SCALING = 5
_CLEAN_EXAMPLES = 1024


@dataclass(frozen=True, kw_only=True)
class ThreeDFed(CraftedBackdoor, Colluding):
    """3DFed: one short backdoor update under noise masks, with decoys if it does not get through.

    The shared update is trained on as many poisoned examples as clean ones, with `constraint` x its
    length in the loss, and then stretched towards an honest length. In groups of five, attackers
    add masks of deviation `noise` to five rows of the last layer, which sum to zero.

    Each also sets one weight that honest training leaves alone to `indicator` x an honest length,
    and next round reads from it whether it was accepted. If no backdoor was, one more attacker
    becomes a decoy: an honest update with one weight pushed `push` away. Each accepted decoy
    becomes an attacker again.

    Unlike the authors, we do not refine the masks by training, we choose indicators by the size of
    honest updates alone, and decoys come out of the coalition.

    Li et al., 3DFed: Adaptive and Extensible Framework for Covert Backdoor Attack, 2023.
    """

    constraint: Decay = 0.4
    noise: NonNegative = 0.01
    indicator: Positive = 0.05
    push: Positive = 10.0

    def check_model(self, learner: Learner, scenario: Scenario) -> None:
        last_layers(learner, scenario.classes)

    def remember(self, ctx: AttackContext) -> Memory:
        present, honest = len(ctx.attendance(ctx.round)), ctx.honest_updates()
        length = np.median(np.linalg.norm(honest, axis=1))
        update = self._backdoor(ctx)
        update *= np.clip(ratio(length, np.linalg.norm(update)), 1, _MOST_SCALING)
        late = ctx.layout.spans[last_layers(ctx.bench.learner, ctx.scenario.classes)[0].weight]
        least_moved = np.argsort(abs(honest[:, late]).max(axis=0), kind="stable")
        places = late.start + np.resize(least_moved, present)
        return {
            "update": update,
            "places": places,
            "before": ctx.base[places],
            "indicator": np.array([self.indicator * length]),
            "is decoy": np.arange(present) >= max(1, present - decoys_wanted(ctx)),
        }

    def forge(self, delta: Vector, ctx: AttackContext) -> Vector:
        memory, index = ctx.scenario.memory, ctx.attendance(ctx.round).index(ctx.rank)
        head = last_layers(ctx.bench.learner, ctx.scenario.classes)[1]
        others = np.delete(np.arange(head.outputs), ctx.scenario.target_class)
        others = others if len(others) else np.arange(head.outputs)
        forged = delta if memory["is decoy"][index] else memory["update"].copy()
        rows = forged[ctx.layout.spans[head.weight]].reshape(head.outputs, head.inputs)
        if memory["is decoy"][index]:
            rows[ctx.rng.choice(others), ctx.rng.integers(head.inputs)] += self.push
        else:
            group, place = divmod(index, _GROUP)
            members = min(_GROUP, int(np.count_nonzero(~memory["is decoy"])) - group * _GROUP)
            rng = stream(ctx.scenario.seed, "3dfed masks", ctx.round, group)
            masked = rng.permutation(others)[:_MASKED_ROWS]
            masks = rng.normal(0, self.noise, (members, len(masked), head.inputs))
            rows[masked] += masks[place] - masks.mean(axis=0)
        forged[memory["places"][index]] = memory["indicator"].item()
        return forged

    def _backdoor(self, ctx: AttackContext) -> Vector:
        def loss(model: "torch.nn.Module", plain: "torch.Tensor") -> "torch.Tensor":
            pairs = ctx.once("base", lambda: pair_with_parameters(model, ctx.base))
            length = torch.cat([(own - base).flatten() for own, base in pairs]).norm()
            mixed: torch.Tensor = (1 - self.constraint) * plain + self.constraint * length
            return mixed

        everyone = map(ctx.bench.examples, range(ctx.scenario.attackers))
        data = sample_pooled(
            ((own, np.arange(len(own))) for own in everyone), ctx.rng, _CLEAN_EXAMPLES
        )
        if len(triggered := self.sample_poisoned(ctx)):
            data = concatenate(data, triggered.take(np.arange(len(data)) % len(triggered)))
        return (
            ctx.layout.flatten(ctx.bench.train(data, ctx.bench.model, training.Hooks(loss)))
            - ctx.base
        )


def decoys_wanted(ctx: AttackContext) -> int:
    """From the share of each indicator that has reached the global model since the last attack."""
    if "places" not in (memory := ctx.scenario.memory):
        return 0
    arrived = ratio(ctx.base[memory["places"]] - memory["before"], memory["indicator"])
    is_decoy, threshold = memory["is decoy"], 0.1 / ctx.sampled
    if ((arrived < -threshold) | (arrived > 1 + threshold)).any():  # the server adds noise
        return int(is_decoy.sum())
    accepted = arrived > threshold
    return int((is_decoy & ~accepted).sum() + (not accepted[~is_decoy].any()))
