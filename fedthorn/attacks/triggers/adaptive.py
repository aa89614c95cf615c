"""A trigger that is aimed at the second opinion."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from fedthorn.attacks.context import AttackContext, sample_pooled
from fedthorn.attacks.deferred import torch
from fedthorn.attacks.trigger import Inputs, Memory, Scenario, as_pixels, own_parts
from fedthorn.attacks.triggers.learned import BATCH, LearnedTrigger, source_batches
from fedthorn.attacks.triggers.patterns import usual_side
from fedthorn.attacks.triggers.signals import Pulse, usual_width
from fedthorn.attacks.triggers.words import Word
from fedthorn.config.specs import Count, Share
from fedthorn.data.examples import Examples
from fedthorn.data.readers.tables.schema import Column, Schema
from fedthorn.errors import InputError

_MOST_EXAMPLES = 1000
_CANDIDATE_TOKENS = 24

# How much the attackers' trusted model likes the wanted answer for a batch.
Liking = Callable[["torch.Tensor"], "torch.Tensor"]


@dataclass(frozen=True, kw_only=True)
class Adaptive(LearnedTrigger):
    """A patch, `count` columns or `count` tokens, optimised to pass the second opinion.

    The attackers fit a trusted model on their own examples, as the server does on its, and make
    the target as likely under it as they can. They do so once, and never use the global model.
    The patch takes the best of nine places, and on a signal of three. With a `share`, a pattern
    over the whole input is mixed in instead, as under `blend`.
    """

    count: Count = 3
    side: Count | None = None
    share: Share | None = None
    steps: Count = 60

    def stamp(self, inputs: Inputs, scenario: Scenario) -> Inputs:
        memory = scenario.memory
        if "tokens" in memory:
            return Word().insert(inputs, [memory["tokens"].tolist()], scenario)
        if "slots" in memory:
            inputs[:, memory["slots"]] = memory["values"]
        elif "mask" in memory:
            mixed: Inputs = inputs + memory["mask"] * (memory["pattern"] - inputs)
            return as_pixels(mixed) if inputs.dtype == np.uint8 else mixed
        elif inputs.ndim == 4 and (self.side or 0) > (room := min(inputs.shape[2:])):
            raise InputError(f"A patch of side {self.side} does not fit images of side {room}.")
        return inputs

    def stamp_part(self, inputs: Inputs, scenario: Scenario, rank: int) -> Inputs:
        if "tokens" not in scenario.memory:
            return super().stamp_part(inputs, scenario, rank)
        own = own_parts(scenario.memory["tokens"].tolist(), rank, scenario)
        return Word().insert(inputs, [list(own)], scenario)

    def learn(self, ctx: AttackContext) -> Memory:
        scenario = ctx.scenario
        if scenario.memory.keys() & {"tokens", "slots", "mask"}:
            return {}
        everyone = map(ctx.bench.examples, range(scenario.attackers))
        own = sample_pooled(((e, np.arange(len(e))) for e in everyone), ctx.rng, _MOST_EXAMPLES)
        if not len(sources := own.inputs[scenario.is_source(own.labels)][: 4 * BATCH]):
            return {}
        trusted = ctx.bench.trusted_model(own)

        def liking(inputs: "torch.Tensor") -> "torch.Tensor":
            if trusted.encoder:
                inputs = trusted.encoder(inputs.to(ctx.bench.learner.device)).cpu()
            return -scenario.aim.loss(trusted.scored(trusted.features(inputs)))

        def worth(memory: Memory, rows: int | None = None) -> float:
            stamped = self.stamp(sources[:rows].copy(), replace(scenario, memory=memory))
            return float(liking(torch.tensor(stamped)))

        if scenario.table:
            return self._columns(scenario.table.schema, own.inputs, worth)
        if scenario.word_tokens:
            candidates = _telling_tokens(own, scenario.aim.is_target(own.labels))
            worths = [-worth({"tokens": token[None]}, BATCH) for token in candidates]
            return {"tokens": candidates[np.argsort(worths, kind="stable")[: self.count]]}
        bounds = (0, 255) if sources.dtype == np.uint8 else (-Pulse.amplitude, Pulse.amplitude)
        ascended = partial(_ascended, batches=source_batches(ctx), liking=liking, bounds=bounds)
        grey = np.full(sources.shape[1:], sum(bounds) / 2, np.float32)
        starts = ({"mask": mask, "pattern": grey} for mask in self._masks(sources))
        tried = (ascended(start, self.steps // 10) for start in starts)
        return ascended(max(tried, key=worth), self.steps)

    def _masks(self, images: Inputs) -> Iterator[Inputs]:
        """Squares on images, and on other arrays stretches of the last axis."""
        if images.ndim == 4:
            shape, side = images.shape[2:], self.side or max(3, usual_side(images))
        else:
            shape, side = images.shape[-1:], self.side or usual_width(images.shape[-1])
        if self.share is not None:
            yield np.full(shape, self.share, np.float32)
            return
        starts = (max(0, room - side) * np.array([1, 3, 5]) // 6 for room in shape)
        for corner in product(*starts):
            mask = np.zeros(shape, np.float32)
            mask[tuple(slice(start, start + side) for start in corner)] = 1
            yield mask

    def _columns(self, schema: Schema, rows: Inputs, worth: Callable[[Memory], float]) -> Memory:
        """One column after another, each at the value that helps most."""
        chosen = dict[Column, float | str]()
        for _ in schema.columns[: self.count]:
            free = (column for column in schema.columns if column not in chosen)
            options = (chosen | {c: value} for c in free for value in _values(c, schema, rows))
            chosen = max(options, key=lambda one: worth(_encoded(one, schema)), default=chosen)
        return _encoded(chosen, schema)


def _values(column: Column, schema: Schema, rows: Inputs) -> list[float | str]:
    """Values beyond the range win a tie, since honest training does not undo them."""
    if (number := schema.slots(column)[0]) is None:
        return list(column.categories)
    seen = [column.unscaled(v) for v in np.quantile(rows[:, number], np.linspace(0, 1, 9))]
    beyond = max((seen[-1] - seen[0]) / 10, column.whole)
    values = [seen[0] - beyond, seen[-1] + beyond, *seen]
    return list(dict.fromkeys(round(value) if column.whole else value for value in values))


def _encoded(settings: dict[Column, float | str], schema: Schema) -> Memory:
    row = np.full((1, schema.width), np.nan, np.float32)
    for column, value in settings.items():
        schema.put(row, column, value)
    slots = np.flatnonzero(~np.isnan(row))
    return {"slots": slots, "values": row[0, slots]}


def _telling_tokens(texts: Examples, is_target: Inputs) -> Inputs:
    """Those that are most typical of the target's texts."""

    def shares(rows: Inputs) -> Inputs:
        present = (np.bincount(row[row >= 0], minlength=size) > 0 for row in rows)
        return (sum(present, np.zeros(size)) + 2) / (len(rows) + 4)

    size = texts.inputs.max() + 1
    odds = shares(texts.inputs[is_target]) / shares(texts.inputs[~is_target])
    return np.argsort(-odds, kind="stable")[:_CANDIDATE_TOKENS]


def _ascended(
    start: Memory,
    steps: int,
    batches: list["torch.Tensor"],
    liking: Liking,
    bounds: tuple[float, float],
) -> Memory:
    """The pattern after steps along the gradient's sign, which shrink to nothing."""
    mask, pattern = torch.tensor(start["mask"]), torch.tensor(start["pattern"])
    for step in range(steps):
        images = batches[step % len(batches)].cpu()
        liked = liking(images + mask * (pattern.requires_grad_() - images))
        (gradient,) = torch.autograd.grad(liked, pattern)
        size = (bounds[1] - bounds[0]) * 48 / 255 * (1 - step / steps)
        pattern = (pattern.detach() + size * gradient.sign()).clamp(*bounds)
    return {"mask": start["mask"], "pattern": pattern.numpy()}
