"""One client's training in one round, honest or as an attacker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch

from fedthorn.attacks import make_attack
from fedthorn.attacks.attack import Attack
from fedthorn.attacks.context import AttackContext, TrainingContext
from fedthorn.attacks.roles import active_members, attendance, claimed_sizes, is_control, members_of
from fedthorn.attacks.scenarios import scenario_of
from fedthorn.attacks.trigger import Memory
from fedthorn.attacks.triggers.learned import LearnedTrigger
from fedthorn.client_app.hooks import ClientHook, chain_hooks, forget, strategy_hooks
from fedthorn.data.examples import Examples
from fedthorn.detectors.second_opinion.trusted import TrustedModel
from fedthorn.models.learner import Learner
from fedthorn.models.randomness import forked_rng
from fedthorn.models.training import Hooks, steps_per_epoch, train_steps
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.strategies.stages.forget import Forget
from fedthorn.tasks.federated_data import Data
from fedthorn.tasks.learners import make_learner
from fedthorn.tasks.reference_examples import TrustedExamples
from fedthorn.tasks.trusted_models import fitted


@dataclass(frozen=True)
class Result:
    arrays: Model
    examples: int
    loss: float
    memory: Memory = field(default_factory=dict)


@dataclass(frozen=True)
class _Work:
    """What one client trains on, and how. It says that it has `count` examples."""

    client: int
    examples: Examples
    count: int
    epochs: int
    hooks: Sequence[ClientHook] = ()
    attack: Hooks | None = None


def train_client(
    data: Data,
    client: int,
    number: int,
    base: Model,
    hooks: Sequence[ClientHook] = (),
    memory: Memory | None = None,
    rehearsed: Mapping[int, Result] | None = None,
) -> Result:
    """`hooks` are a defense's steps on the client, which attackers skip.

    `memory` is what the attackers kept from earlier rounds. Their results hold the next one.
    `rehearsed` has what `rehearse` gave for some of them, which then need not be trained again.
    """
    is_member = client in active_members(data.config, data, number)
    if coalition := _coalition_in(data, number, base, memory or {}) if is_member else None:
        coalition.honest |= rehearsed or {}
    if coalition and not is_control(data.config):
        result = coalition.attack(client)
    else:
        share = data.share(client)
        work = _Work(client, share, len(share), data.config.local_epochs, hooks)
        result = _train(make_learner(data.config, data), data, number, base, work)
    return replace(result, memory=coalition.memory) if coalition else result


def rehearse(learner: Learner, data: Data, client: int, number: int, base: Model) -> Result:
    """What an attacker would send if it were honest."""
    size = claimed_sizes(data.config, data)[client]
    work = _Work(client, data.share(client), size, data.config.local_epochs)
    return _train(learner, data, number, base, work)


def _train(learner: Learner, data: Data, number: int, base: Model, work: _Work) -> Result:
    config = data.config
    if not len(work.examples):
        return Result(base, 0, 0.0)
    learner.load(base)
    hooks = [*strategy_hooks(config), *work.hooks]
    step_hooks = [hook.step_hooks(learner) for hook in hooks]
    step_hooks += [work.attack] if work.attack else []
    seed = int(stream(config.seed, "training", number, work.client).integers(2**63))
    steps = work.epochs * steps_per_epoch(work.count, config.batch_size)
    # An attack may poison other examples in each round.
    keep_as = None if work.attack else (data, work.client)
    loss = train_steps(learner, work.examples, seed, steps, chain_hooks(step_hooks), keep_as)
    for hook in hooks:
        hook.after_training(learner, work.examples)
    return Result(learner.arrays(), work.count, loss)


class _Coalition:
    """What the attackers that one simulation worker serves have in common in a round."""

    def __init__(self, data: Data, number: int, base: Model, earlier: Memory) -> None:
        self.config, self.data, self.number, self.base = data.config, data, number, base
        self.learner = make_learner(data.config, data)
        self.layout = self.learner.layout
        self.members, self.earlier = members_of(data.config), earlier
        self.sizes = claimed_sizes(data.config, data)
        self.honest: dict[int, Result] = {}
        self._flat_base = self.layout.flatten(base)
        self._spare: Learner | None = None

    @cached_property
    def memory(self) -> Memory:
        """Every worker works it out alike, so it does not matter which of them serves whom."""
        first, memory = active_members(self.config, self.data, self.number)[0], self.earlier
        ctx = self._context(first, memory, "learning")
        if isinstance(trigger := ctx.scenario.trigger, LearnedTrigger):
            memory = {**memory, **trigger.learn(ctx)}
        ctx = self._context(first, memory, "remembering")
        return {**memory, **make_attack(self.config.attack).remember(ctx)}

    def attack(self, client: int) -> Result:
        attack, ctx = make_attack(self.config.attack), self._context(client, self.memory, "attack")
        if attack.trains_honestly:
            result = self._honest_result(ctx.rank)
        else:
            examples = attack.poison(self.data.share(client), ctx)
            count = self.sizes[client] if attack.claim else len(examples)
            loss = None if type(attack).loss is Attack.loss else partial(attack.loss, ctx=ctx)
            hooks = Hooks(loss, partial(attack.after_step, ctx=ctx))
            epochs = attack.epochs(self.config.local_epochs)
            work = _Work(client, examples, count, epochs, attack=hooks)
            result = _train(self.learner, self.data, self.number, self.base, work)
        forged, arrays = ctx.base + attack.forge(self._delta(result), ctx), dict(result.arrays)
        for name, span in self.layout.spans.items():
            with np.errstate(over="ignore"):  # an attacker may well send infinity
                arrays[name] = forged[span].reshape(arrays[name].shape).astype(arrays[name].dtype)
        return replace(result, arrays=arrays)

    def _honest_result(self, rank: int) -> Result:
        """Trained on a spare model, since a hook may ask in the middle of its own training."""
        if (client := self.members[rank]) not in self.honest:
            with forked_rng(self.learner.device), torch.enable_grad():
                spare = self._spare = self._spare or self.learner.clone()
                self.honest[client] = rehearse(spare, self.data, client, self.number, self.base)
        return self.honest[client]

    def _delta(self, result: Result) -> Vector:
        return self.layout.flatten(result.arrays) - self._flat_base

    def _training_context(self, client: int, memory: Memory) -> TrainingContext:
        def train(examples: Examples, start: Model, hooks: Hooks | None) -> Model:
            size, epochs = self.sizes[client], self.config.local_epochs
            work = _Work(client, examples, size, epochs, attack=hooks or Hooks())
            return _train(self.learner, self.data, self.number, start, work).arrays

        def trusted_model(examples: Examples) -> TrustedModel:
            given, classes = TrustedExamples(examples), len(self.data.classes)
            return fitted(self.config, given, classes, self.learner.device).trusted

        return TrainingContext(
            learner=self.learner,
            model=self.base,
            examples=lambda rank: self.data.share(self.members[rank]),
            honest_model=lambda rank: self._honest_result(rank).arrays,
            context_of=lambda rank: self._context(self.members[rank], memory, "attack"),
            train=train,
            trusted_model=trusted_model,
        )

    def _context(self, client: int, memory: Memory, purpose: str) -> AttackContext:
        config, sizes = self.config, self.sizes
        pool = len(self.data.active)
        count = config.sampled_of(pool)
        others = (count - 1) * (sum(sizes) - sizes[client]) / max(1, pool - 1)
        return AttackContext(
            scenario=scenario_of(config, self.data, memory),
            round=self.number,
            rank=self.members.index(client),
            rng=stream(config.seed, purpose, self.number, client),
            data_rng=stream(config.seed, "poison", client),
            base=self._flat_base.copy(),
            sampled=count,
            share=sizes[client] / (sizes[client] + others),
            train_as=lambda rank: self._delta(self._honest_result(rank)),
            attendance=partial(attendance, config, self.data),
            layout=self.layout,
            forget=lambda strength: forget(
                self.learner, self.data.share(client), self.base, Forget(strength, shift=None)
            ),
            bench=self._training_context(client, memory),
        )


_latest: list[_Coalition] = []


def _coalition_in(data: Data, number: int, base: Model, memory: Memory) -> _Coalition:
    """Attackers that are served by one worker do their common work only once."""
    for known in _latest:
        same_start = _same(known.base, base) and _same(known.earlier, memory)
        if (known.data, known.number) == (data, number) and same_start:
            return known
    _latest[:] = [_Coalition(data, number, base, memory)]
    return _latest[0]


def _same(one: Model, other: Model) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)
