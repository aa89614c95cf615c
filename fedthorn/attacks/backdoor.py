"""The base of every attack that plants the run's trigger."""

from typing import ClassVar

import numpy as np

from fedthorn.attacks.attack import Attack
from fedthorn.attacks.context import AttackContext, sample_pooled
from fedthorn.attacks.trigger import Scenario
from fedthorn.data.examples import Examples, Labels, Rows


class Backdoor(Attack):
    """An `Attack` that trains on inputs with the run's trigger, and is measured with it.

    It takes `Attack`'s arguments. Override other hooks to hide the backdoor from a defense.

    Attributes:
        own_triggers: `trigger=auto` means the first of these that fits the data.

    Example:
        >>> class Short(fedthorn.Backdoor):
        ...     def forge(self, delta, ctx):
        ...         return delta / max(1, np.linalg.norm(delta))
        >>> Short().forge(np.array([3.0, 4.0]), ctx=None)
        array([0.6, 0.8])
    """

    own_triggers: ClassVar[tuple[str, ...]] = ("square", "word")

    def poison(self, data: Examples, ctx: AttackContext) -> Examples:
        return ctx.scenario.trigger.poison(data, ctx.scenario, ctx.data_rng)

    def probe(self, test: Examples, scenario: Scenario) -> Examples:
        return scenario.trigger.probe(test, scenario)


class CraftedBackdoor(Backdoor):
    """Trains its backdoor in its own way, on `ctx.bench`. `forge` is given its honest update."""

    @property
    def trains_honestly(self) -> bool:
        return True

    def poison_member(self, rank: int, ctx: AttackContext) -> tuple[Examples, Rows]:
        """A member's examples once it has poisoned them, and the rows that carry the backdoor."""
        clean = ctx.bench.examples(rank).labels
        data = self.poison(ctx.bench.examples(rank), ctx.bench.context_of(rank))
        return data, backdoored_rows(data, clean)

    def sample_poisoned(self, ctx: AttackContext) -> Examples:
        """A sample of the whole coalition's poisoned examples."""
        members = (self.poison_member(rank, ctx) for rank in range(ctx.scenario.attackers))
        return sample_pooled(members, ctx.rng)


def backdoored_rows(poisoned: Examples, clean_labels: Labels) -> Rows:
    """A trigger relabels rows, or appends them."""
    is_new = np.ones(len(poisoned), bool)
    is_same = np.isclose(poisoned.labels[: len(clean_labels)], clean_labels, 0, 0, equal_nan=True)
    is_new[: len(clean_labels)] = ~is_same.all(axis=tuple(range(1, is_same.ndim)))
    return np.flatnonzero(is_new)
