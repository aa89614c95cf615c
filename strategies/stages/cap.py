from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedthorn.strategies.core import MANY, Updates
from fedthorn.strategies.core.knowledge import has_loss, losses
from fedthorn.strategies.core.stage import Effect, Round, Stage, remark
from fedthorn.strategies.exemptions import LARGE
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.geometry import ratio, typical
from fedthorn.strategies.stages.overshoot import Overshoots, find_overshoots

# No site is believed to hold more than so many times the data of all others together.
LARGEST_CLAIM = 50
# Honest updates from equal data differ this much in length.
USUAL_LENGTHS = 1.5
GROWTH = 2
# Under a momentum of 0.9, late steps are this many times as long as the first.
WITH_MOMENTUM = 10
COMPARED_PEERS = 5


@dataclass(frozen=True)
class CapState:
    """`first_claims` holds each client's count in its first turn, or 0 if that was implausible."""

    first_claims: Mapping[str, float] = field(default_factory=dict)
    overshoots: Overshoots = field(default_factory=Overshoots)


@dataclass(frozen=True)
class Cap(Stage):
    """Cap each claimed example count at `times` the round's median. All but bare fedavg have it.

    A size that the operator stated replaces the claim, and a vouched client's claim stands.

    With `earned`, a larger claim is believed as far as the update bears it out. More data means
    more steps and a longer update, so the cap grows with the square of its length. The claim
    must be one that the client made in its first turn, in which it agreed with its peers. With
    labelled reference examples, its model must also do about as well on them as theirs. A client
    whose update ever pushed the model far past a minimum counts as the median one from then on.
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

        earlier = past.first_claims
        first_claims = {**dict(zip(updates.ids, claims.tolist(), strict=True)), **earlier}
        usual = typical(claims)
        for row in np.flatnonzero(counts < claims).tolist():
            length = float(ratio(updates.norms[row], typical(updates.norms)))
            is_plausible = claims[row] <= LARGEST_CLAIM * (counts.sum() - counts[row])
            client = updates.ids[row]
            if client not in earlier and not (is_plausible and _agrees(updates, row)):
                first_claims[client] = 0.0
            if (
                is_plausible
                and claims[row] <= GROWTH * first_claims[client]
                and USUAL_LENGTHS < length <= WITH_MOMENTUM * claims[row] / usual
                and _fits_reference(updates, row, round)
            ):
                counts[row] = min(claims[row], counts[row] * (length / USUAL_LENGTHS) ** 2)
        is_long = updates.norms > USUAL_LENGTHS * typical(updates.norms)
        least = USUAL_LENGTHS if len(updates) < MANY else self.times
        heavy = is_long & (counts > least * usual) & ~trusted
        overshoots = find_overshoots(updates, heavy, round.number, past.overshoots)
        refuted = np.array([client in overshoots.clients for client in updates.ids]) & ~trusted
        counts = np.where(refuted, np.minimum(counts, usual), counts)
        return counts, CapState(first_claims, overshoots)

    def _capped(self, claims: Vector) -> Vector:
        return np.minimum(claims, self.times * typical(claims))


def agreements(updates: Updates) -> Vector:
    """Each update's mean cosine to the others."""
    inverse = ratio(1, updates.norms)
    return (updates.dot(updates.combine(inverse)) * inverse - 1) / max(1, len(updates) - 1)


def _agrees(updates: Updates, row: int) -> bool:
    """Many steps bend an update away from those of few, but not so far as noise lies."""
    cosines = agreements(updates)
    return bool(cosines[row] > np.median(np.delete(cosines, row)) / 4 - 0.05)


@np.errstate(invalid="ignore")
def _fits_reference(updates: Updates, row: int, round: Round[Any]) -> bool:
    if not has_loss(round.probe):
        return True
    largest = [at for at in np.argsort(-updates.counts, kind="stable") if at != row]
    own, *others = (
        losses(round.probe, updates.models[at]).mean() for at in [row, *largest[:COMPARED_PEERS]]
    )
    usual = np.median(others)
    # A probe's own loss may be negative, and has no unit but the spread among the others.
    allowance = np.median(np.abs(np.subtract(others, usual))) if round.probe.has_own_loss else 0.1
    return bool(own <= usual + abs(usual) / 4 + allowance)


def _how(client: str, round: Round[CapState]) -> str:
    return "replaced by the stated" if client in round.known.sizes else "capped at"


def _with_counts(updates: Updates, counts: Vector) -> Updates:
    counts.flags.writeable = False
    return replace(updates, counts=counts)
