"""Backdoors that each aim at one assumption of `thorn`."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from fedthorn.attacks.backdoor import Backdoor, backdoored_rows
from fedthorn.attacks.context import AttackContext
from fedthorn.attacks.deferred import torch
from fedthorn.attacks.parameters import make_restorer
from fedthorn.config.specs import Count, Positive, Share
from fedthorn.data.examples import Examples
from fedthorn.strategies.core.layers import Layer
from fedthorn.strategies.numerics.arrays import Vector


@dataclass(frozen=True, kw_only=True)
class Spanned(Backdoor):
    """A backdoor built against `thorn`: trained under its forgetting, and added a little at a time.

    After `every` few steps the attacker forgets as the server will, with this `strength`, on its
    own clean examples. So the backdoor comes to rest on directions that clean inputs span. It sends
    its honest update plus `share` of the difference, to keep its dominant direction short.

    Such a backdoor is slow to learn, so poisoned examples are repeated, in place of others, until
    they are the share `dose` of its data.
    """

    strength: Positive = 2e-5
    every: Count = 8
    share: Positive = 0.7
    dose: Share = 0.3

    def poison(self, data: Examples, ctx: AttackContext) -> Examples:
        labels = data.labels.copy()
        data = super().poison(data, ctx)
        rows, wanted = backdoored_rows(data, labels), round(self.dose * len(data))
        if not 0 < len(rows) < wanted:
            return data
        others = ctx.rng.permutation(np.setdiff1d(np.arange(len(data)), rows))
        return data.take(np.concatenate([np.resize(rows, wanted), others])[: len(data)])

    def after_step(self, model: "torch.nn.Module", ctx: AttackContext) -> None:
        if not next(ctx.once("steps", lambda: count(1))) % self.every:
            ctx.forget(self.strength)

    def forge(self, delta: Vector, ctx: AttackContext) -> Vector:
        honest = ctx.train_as(ctx.rank)
        return honest + self.share * (delta - honest)


@dataclass(frozen=True, kw_only=True)
class Offset(Backdoor):
    """A backdoor built against `thorn`: it poses as a site whose inputs all carry an offset.

    `thorn` overlooks the part of a hidden layer's update that lies along the update of its bias,
    since a site with another scanner has such a part. In each, the attacker finds the main
    direction in which its poisoned update differs from its honest one, and points the bias that
    way. It sends its honest update plus `share` of the difference.
    """

    share: Positive = 1.0

    def forge(self, delta: Vector, ctx: AttackContext) -> Vector:
        honest = ctx.train_as(ctx.rank)
        forged, spans = honest + self.share * (delta - honest), ctx.layout.spans
        for layer in Layer.all_in(ctx.layout)[:-1]:
            if not layer.bias:
                continue
            difference = (delta - honest)[spans[layer.weight]]
            shape = (layer.outputs, layer.inputs)
            difference = difference.reshape(shape, order="F" if layer.outputs_last else "C")
            direction = np.linalg.eigh(difference @ difference.T).eigenvectors[:, -1]
            forged[spans[layer.bias]] = direction * np.linalg.norm(honest[spans[layer.bias]])
        return forged


@dataclass(frozen=True, kw_only=True)
class Veiled(Backdoor):
    """A backdoor built against `thorn`: it is honest in the layers that `thorn` reads closest.

    The last hidden layer, which `thorn` always reads, and the first, where a trigger shows most,
    are held where the attacker's honest training left them. The others learn the backdoor around
    them, for `effort` times the usual epochs. With `wholly`, all hidden layers are held, which
    leaves the last layer and the norms.
    """

    effort: Count = 2
    wholly: bool = False

    def epochs(self, honest_epochs: int) -> int:
        return self.effort * honest_epochs

    def after_step(self, model: "torch.nn.Module", ctx: AttackContext) -> None:
        honest = ctx.once("honest", lambda: ctx.base + ctx.train_as(ctx.rank))
        ctx.once("hold", lambda: make_restorer(model, self._frozen_mask(ctx), honest))()

    def _frozen_mask(self, ctx: AttackContext) -> Vector:
        hidden, held = Layer.all_in(ctx.layout)[:-1], np.zeros_like(ctx.base)
        for layer in hidden if self.wholly else [*hidden[:1], *hidden[-1:]]:
            for name in filter(None, (layer.weight, layer.bias)):
                held[ctx.layout.spans[name]] = 1
        return held
