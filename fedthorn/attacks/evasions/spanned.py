from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from fedthorn.attacks.attack import AttackContext
from fedthorn.attacks.backdoor import Backdoor
from fedthorn.config.specs import Count, Positive
from fedthorn.strategies.numerics.arrays import Vector

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True, kw_only=True)
class Spanned(Backdoor):
    """A backdoor built against `thorn`: trained under its forgetting, and added a little at a time.

    After `every` few steps the attacker forgets as the server will, with this `strength`, on its
    own clean examples. So the backdoor comes to rest on directions that clean inputs span. It sends
    its honest update plus `share` of the difference, to keep its lesson under the limit.
    """

    strength: Positive = 2e-5
    every: Count = 8
    share: Positive = 0.5

    def after_step(self, model: "Module", ctx: AttackContext) -> None:
        if not next(ctx.once("steps", lambda: count(1))) % self.every:
            ctx.forget(self.strength)

    def forge(self, delta: Vector, ctx: AttackContext) -> Vector:
        honest = ctx.train_as(ctx.rank)
        return honest + self.share * (delta - honest)
