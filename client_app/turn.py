"""One client's turn in one round."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from fedthorn.attacks import make_attack
from fedthorn.attacks.attack import AttackContext
from fedthorn.attacks.roles import attacking, attendance, coalition, scenario_of
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.data import Data
from fedthorn.tasks.examples import Examples
from fedthorn.tasks.learner import Hooks, Learner, make_learner, steps_per_epoch


@dataclass(frozen=True)
class Result:
    arrays: Model
    examples: int
    loss: float


class _Round:
    """What the clients that one simulation worker serves have in common in a round."""

    def __init__(self, data: Data, number: int, base: Model) -> None:
        self.config, self.data, self.number, self.base = data.config, data, number, base
        self.learner = make_learner(data.config, data)
        self.layout = self.learner.layout
        self.members = coalition(data.config)
        self._honest: dict[int, Result] = {}
        self._spare: Learner | None = None

    def train(
        self, learner: Learner, client: int, data: Examples, epochs: int, hooks: Hooks | None = None
    ) -> Result:
        if not len(data):
            return Result(self.base, 0, 0.0)
        seed = int(stream(self.config.seed, "training", self.number, client).integers(2**63))
        learner.load(self.base)
        steps = epochs * steps_per_epoch(len(data), self.config.batch_size)
        # Only an attack has hooks, and it may poison other examples in each round.
        loss = learner.train(data, seed, steps, hooks, None if hooks else (self.data, client))
        return Result(learner.arrays(), len(data), loss)

    def train_honestly(self, learner: Learner, client: int) -> Result:
        return self.train(learner, client, self.data.share(client), self.config.local_epochs)

    def honest_result(self, rank: int) -> Result:
        """Trained on a spare model, since a hook may ask in the middle of its own training."""
        if rank not in self._honest:
            with torch.random.fork_rng(), torch.enable_grad():
                self._spare = self._spare or self.learner.clone()
                self._honest[rank] = self.train_honestly(self._spare, self.members[rank])
        return self._honest[rank]

    def delta(self, result: Result) -> Vector:
        return self.layout.flatten(result.arrays) - self.layout.flatten(self.base)

    def context(self, client: int) -> AttackContext:
        config, sizes = self.config, [len(share) for share in self.data.shares]
        pool = len(self.data.active)
        count = config.sampled_of(pool)
        others = (count - 1) * (sum(sizes) - sizes[client]) / max(1, pool - 1)
        return AttackContext(
            scenario=scenario_of(config, self.data),
            round=self.number,
            rank=self.members.index(client),
            rng=stream(config.seed, "attack", self.number, client),
            data_rng=stream(config.seed, "poison", client),
            base=self.layout.flatten(self.base),
            sampled=count,
            share=sizes[client] / (sizes[client] + others),
            train_as=lambda rank: self.delta(self.honest_result(rank)),
            attendance=partial(attendance, config, self.data),
        )

    def attack(self, client: int) -> Result:
        attack, ctx = make_attack(self.config.attack), self.context(client)
        if attack.trains_honestly:
            result = self.honest_result(ctx.rank)
        else:
            data = attack.poison(self.data.share(client), ctx)
            hooks = Hooks(partial(attack.loss, ctx=ctx), partial(attack.after_step, ctx=ctx))
            epochs = attack.epochs(self.config.local_epochs)
            result = self.train(self.learner, client, data, epochs, hooks)
        forged, arrays = ctx.base + attack.forge(self.delta(result), ctx), dict(result.arrays)
        for name, span in self.layout.spans.items():
            with np.errstate(over="ignore"):  # an attacker may well send infinity
                arrays[name] = forged[span].reshape(arrays[name].shape).astype(arrays[name].dtype)
        return replace(result, arrays=arrays)


_latest: list[_Round] = []


def take_turn(data: Data, client: int, number: int, base: Model) -> Result:
    if client in attacking(data.config, data, number):
        return _shared_round(data, number, base).attack(client)
    round_ = _Round(data, number, base)
    return round_.train_honestly(round_.learner, client)


def _shared_round(data: Data, number: int, base: Model) -> _Round:
    """Colluders served by one worker train each other's honest updates only once."""
    for known in _latest:
        same_base = all(np.array_equal(known.base.get(name, ()), base[name]) for name in base)
        if (known.data, known.number) == (data, number) and same_base:
            return known
    _latest[:] = [_Round(data, number, base)]
    return _latest[0]
