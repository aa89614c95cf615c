from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedthorn.strategies.core import Updates
from fedthorn.strategies.core.knowledge import has_loss, losses
from fedthorn.strategies.core.stage import Effect, Round, Stage, remark
from fedthorn.strategies.exemptions import LARGE
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.geometry import ratio, typical
from fedthorn.strategies.stages.overshoot import Overshoots, find_overshoots


@dataclass(frozen=True)
class CapState:
    """`earned` holds the highest count that each large client has been believed."""

    earned: Mapping[str, float] = field(default_factory=dict)
    overshoots: Overshoots = field(default_factory=Overshoots)


@dataclass(frozen=True)
class Cap(Stage):
    """Cap each claimed example count at `times` the round's median. All but bare fedavg have it.

    A size that the operator stated replaces the claim, and a vouched client's claim stands.

    With `earned`, a larger claim is believed as far as the update bears it out. More data means
    more steps and a longer update, so the cap rises to the square of its length, in median lengths.
    One long update can wreck a model, so it rises at most `times`-fold in a turn, and only if the
    update agrees with the others and does well on the reference examples. A client whose update
    ever pushed the model far past a minimum counts as the median one from then on.
    """

    times: Annotated[float, Field(ge=1)] = LARGE
    earned: bool = False
    state_type = CapState

    def on_updates(self, updates: Updates, round: Round[CapState]) -> Effect[Updates]:
        counts, state = self.accepted_counts(updates, round, round.state)
        remarks = [
            remark(f"its count of {claim:g} was {_how(client, round)} {count:g}")
            if count != claim
            else remark()
            for client, claim, count in zip(updates.ids, updates.counts, counts, strict=True)
        ]
        return Effect(_with_counts(updates, counts), remarks, state)

    def apply(self, updates: Updates) -> Updates:
        """The plain cap, for measuring a round."""
        return _with_counts(updates, self._capped(updates.counts))

    def accepted_counts(
        self, updates: Updates, round: Round[Any], past: CapState
    ) -> tuple[Vector, CapState]:
        """The counts to average by, and the new state."""
        known = round.known
        claims = np.array(list(map(known.sizes.get, updates.ids, updates.counts)))
        trusted = np.isin(updates.ids, [*known.sizes, *known.vouched])
        counts = np.where(trusted, claims, self._capped(claims))
        if not self.earned:
            return counts, past

        usual, earned = typical(claims), dict(past.earned)
        lengths = ratio(updates.norms, typical(updates.norms))
        for row in np.flatnonzero(counts < claims).tolist():
            most = max(earned.get(client := updates.ids[row], 0), counts[row])
            wanted = min(claims[row], usual * lengths[row] ** 2)
            if wanted > most and _agrees(updates, row) and _fits_reference(updates, row, round):
                most = earned[client] = min(wanted, self.times * most)
            counts[row] = min(claims[row], most)
        heavy = (lengths > 2) & (counts > 2 * usual) & ~trusted
        overshoots = find_overshoots(updates, heavy, round.number, past.overshoots)
        refuted = np.isin(updates.ids, list(overshoots.clients)) & ~trusted
        return np.where(refuted, np.minimum(counts, usual), counts), CapState(earned, overshoots)

    def _capped(self, claims: Vector) -> Vector:
        return np.minimum(claims, self.times * typical(claims))


def agreements(updates: Updates) -> Vector:
    """Each update's mean cosine to the others."""
    inverse = ratio(1, updates.norms)
    return (updates.dot(updates.combine(inverse)) * inverse - 1) / max(1, len(updates) - 1)


def _agrees(updates: Updates, row: int) -> bool:
    """Many steps bend an update away from those of few, but not so far as noise lies."""
    cosines = agreements(updates)
    # Late in a run the others agree no more than noise does, so their median is no bar.
    by_chance = min(1, LARGE**2 / np.sqrt(updates.size * (len(updates) - 1)))
    return bool(LARGE * cosines[row] > max(by_chance, np.median(np.delete(cosines, row))))


def _fits_reference(updates: Updates, row: int, round: Round[Any]) -> bool:
    """Whether its model does as well as that of the largest other client."""
    if not has_loss(probe := round.probe):
        return True
    other = next(at for at in np.argsort(-updates.counts, kind="stable") if at != row)
    own, others = (losses(probe, updates.models[at]).mean() for at in (row, other))
    return bool(own <= others)


def _how(client: str, round: Round[CapState]) -> str:
    return "replaced by the stated" if client in round.known.sizes else "capped at"


def _with_counts(updates: Updates, counts: Vector) -> Updates:
    if np.array_equal(counts, updates.counts):
        return updates  # with the norms that it has measured
    counts.flags.writeable = False
    return replace(updates, counts=counts)
