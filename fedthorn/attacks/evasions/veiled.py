from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedthorn.attacks.attack import AttackContext
from fedthorn.attacks.backdoor import Backdoor
from fedthorn.attacks.parameters import paired
from fedthorn.config.specs import Count
from fedthorn.strategies.core.layers import Layer
from fedthorn.strategies.defenses.thorn.watched import watched_layer
from fedthorn.strategies.numerics.arrays import Vector

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True, kw_only=True)
class Veiled(Backdoor):
    """A backdoor built against `thorn`: it is honest in the two layers that `thorn` reads closest.

    The first layer and the widest hidden one are held where the attacker's honest training left
    them. The others learn the backdoor around them, for `effort` times the usual epochs. With
    `wholly`, all hidden layers are held, which leaves the last layer and the norms.
    """

    effort: Count = 2
    wholly: bool = False

    def epochs(self, honest_epochs: int) -> int:
        return self.effort * honest_epochs

    def after_step(self, model: "Module", ctx: AttackContext) -> None:
        masks = ctx.once("held", lambda: paired(model, self._held(ctx)))
        honest = ctx.once("honest", lambda: paired(model, ctx.base + ctx.train_as(ctx.rank)))
        for (parameter, held), (_, wanted) in zip(masks, honest, strict=True):
            parameter.copy_(wanted.where(held > 0, parameter))

    def _held(self, ctx: AttackContext) -> Vector:
        hidden, held = Layer.all_in(ctx.layout)[:-1], np.zeros_like(ctx.base)
        for layer in (
            hidden if self.wholly else filter(None, [*hidden[:1], watched_layer(ctx.layout)])
        ):
            for name in filter(None, (layer.weight, layer.bias)):
                held[ctx.layout.spans[name]] = 1
        return held
