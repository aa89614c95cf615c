"""The base of every attack that plants the run's trigger."""

from dataclasses import dataclass
from typing import ClassVar

from fedthorn.attacks.attack import Attack, AttackContext, Scenario
from fedthorn.tasks.examples import Examples


@dataclass(frozen=True, kw_only=True)
class Backdoor(Attack):
    """Trains on inputs with the run's trigger. Override other hooks to hide that from a defense.

    Attributes:
        own_triggers: `trigger=auto` means the first of these that fits the data.
    """

    own_triggers: ClassVar[tuple[str, ...]] = ("square", "word")

    def poison(self, data: Examples, ctx: AttackContext) -> Examples:
        return ctx.scenario.trigger.poison(data, ctx)

    def probe(self, test: Examples, scenario: Scenario) -> Examples:
        return scenario.trigger.probe(test, scenario)
