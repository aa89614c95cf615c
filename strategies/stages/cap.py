from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from fedthorn.strategies.core.defense import Round
from fedthorn.strategies.core.stage import Effect, remark
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.numerics.geometry import typical


@dataclass(frozen=True)
class Cap:
    """Cap each claimed example count at `times` the round's median. All but bare fedavg have it."""

    times: Annotated[float, Field(ge=1)] = 3.0

    def on_updates(self, updates: Updates, round: Round) -> Effect[Updates]:
        capped = self.apply(updates)
        remarks = [
            remark(f"its count of {claim:g} was capped at {count:g}" if count < claim else "")
            for claim, count in zip(updates.counts, capped.counts, strict=True)
        ]
        return Effect(capped, remarks)

    def apply(self, updates: Updates) -> Updates:
        counts = np.minimum(updates.counts, self.times * typical(updates.counts))
        counts.flags.writeable = False
        return replace(updates, counts=counts)
