"""Triggers that the attackers optimise against the global model, and keep across rounds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedthorn.attacks.triggers.trigger import Trigger

if TYPE_CHECKING:
    from fedthorn.attacks.attack import AttackContext, Memory


@dataclass(frozen=True, kw_only=True)
class LearnedTrigger(Trigger, ABC):
    """Its `stamp` reads `scenario.memory`, which is empty until the first `learn`."""

    @abstractmethod
    def learn(self, ctx: "AttackContext") -> "Memory":
        """As an attack's `remember`, and just before it."""
