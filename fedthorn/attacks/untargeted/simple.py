"""Attacks that flip labels, reverse an honest update, or send noise."""

from dataclasses import dataclass
from typing import ClassVar

from fedthorn.attacks.attack import Attack
from fedthorn.attacks.context import AttackContext
from fedthorn.config.specs import Positive
from fedthorn.data.examples import Examples
from fedthorn.strategies.numerics.arrays import Vector


class LabelFlip(Attack):
    """A share of all labels changes, each to a random wrong class.

    A number is mirrored about the centre, and of several labels each is switched.
    """

    def poison(self, data: Examples, ctx: AttackContext) -> Examples:
        target, outputs = ctx.scenario.target, ctx.scenario.classes
        chosen = ctx.data_rng.permutation(len(data))[: round(ctx.scenario.poison_rate * len(data))]
        data.labels[chosen] = target.flipped(data.labels[chosen], outputs, ctx.data_rng)
        return data


@dataclass(frozen=True, kw_only=True)
class SignFlip(Attack):
    """The attacker's own honest update, backwards and `scale` times as long.

    With a fifth of the weight, it slows the average down, and above a scale of 4 turns it round.
    """

    scale: Positive = 1.0

    def forge(self, delta: Vector, ctx: AttackContext) -> Vector:
        return -self.scale * delta


@dataclass(frozen=True, kw_only=True)
class Gaussian(Attack):
    """Pure noise, with deviation `std` in every coordinate, drawn anew by each attacker.

    Blanchard et al., Machine Learning with Adversaries, 2017.
    """

    std: Positive = 1.0

    def forge(self, delta: Vector, ctx: AttackContext) -> Vector:
        return ctx.rng.normal(0, self.std, delta.shape)


@dataclass(frozen=True, kw_only=True)
class Ipm(Attack):
    """Inner product manipulation: -epsilon times the coalition's honest mean.

    With a fifth of the weight, an epsilon above 4 turns the average backwards. A small one, such
    as 0.1, instead aims to be chosen by Krum.

    Xie et al., Fall of Empires, 2019.
    """

    epsilon: Positive = 10.0
    colludes: ClassVar[bool] = True

    def forge(self, delta: Vector, ctx: AttackContext) -> Vector:
        forged: Vector = -self.epsilon * ctx.honest_updates().mean(axis=0)
        return forged
