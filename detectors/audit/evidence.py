"""How much speaks for a trigger having been planted.

A search finds some trigger for nearly any pair of answers. So each is measured against a baseline:
what the same search found for other targets in the same model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedthorn.detectors.audit.attribution import Lessons, Values
from fedthorn.detectors.audit.space import SURE, Candidate, Search, Thresholds
from fedthorn.detectors.audit.trusted import harmless

TESTED_EXAMPLES = 32
# A trigger must move at least this share of the examples that the model got right.
LEAST_MOVED = 0.25
# The history names clients for a backdoor that was found without it, from this share of its alarm.
ENOUGH_TO_BLAME = 0.5
# A part of a run gives chance more room than the whole does.
IN_ONE_PERIOD = 0.8
# The baseline is this quantile, and counts as no less than so many log-odds.
USUAL, LEAST_GAIN = 0.85, 1.0
# A lead over fewer other targets is a doubt at most, since answers differ in how weak they are.
ENOUGH_TARGETS = 4
# A few clients show their variance poorly, so this share of it is the mean over all triggers.
POOLED = 0.6
# The least spread of the clients' cosines, as a share of that between random sketches.
LEAST_SPREAD = 0.5
# What several suspects share is a backdoor from this weight.
SHARED_WEIGHT = 0.3


class Effect(NamedTuple):
    """A candidate on examples that the search did not see.

    Attributes:
        weight: About 1 if it fools the model and leaves the trusted model cold. 0 if it hardly
            works, or if it moves the trusted model too, as a real feature of the data does.
        odds, rise: The target's log-odds with it, and how far it raised them.
        gain: How much further it moves the model than the cleaned one.
        is_forgotten: Whether the cleaned model is fooled less.
    """

    weight: float
    odds: float
    rise: float
    gain: float
    is_forgotten: bool


class Measured(NamedTuple):
    """With `Lessons.split` for the whole run, and for each period."""

    candidate: Candidate
    effect: Effect
    excess: Values
    variance: Values


@dataclass(frozen=True)
class Suspicion:
    """A candidate, with its weighted measures.

    Attributes:
        lead: By how many log-odds it beats the triggers of its kind for other targets.
        shared: From 1 on, several suspects share it, and it works.
        history: None without one.
        rounds: The first and last round of the period in which that was greatest.
    """

    candidate: Candidate
    needed: Thresholds
    forgetting: float
    lead: float
    shared: float
    history: float | None = None
    rounds: tuple[int, int] = (0, 0)

    @property
    def has_culprits(self) -> bool:
        return (self.history or 0) >= ENOUGH_TO_BLAME * self.needed.history

    @property
    def strength(self) -> float:
        """From 1 on, it counts as a backdoor."""
        # A natural weak spot can lead too, so a history that points to nobody makes that a doubt.
        is_unexplained = self.history is not None and not self.has_culprits
        lead = min(self.lead, self.needed.doubtful_lead) if is_unexplained else self.lead
        scores = self.history or 0, self.forgetting, lead
        return max(
            self.shared, *(own / needed for own, needed in zip(scores, self.needed, strict=False))
        )

    @property
    def is_close(self) -> bool:
        return self.strength >= self.needed.close


def measured(
    search: Search, candidates: Sequence[Candidate], lessons: Lessons | None
) -> list[Measured]:
    if not candidates:
        return []
    tested = search.track(candidates, "Testing them", len(candidates))
    effects = [effect_of(search, candidate) for candidate in tested]
    splits = np.zeros((2, len(candidates), 0))
    if lessons:
        sums = lessons.alignments(search, candidates, "Asking who taught them")
        splits = np.stack([lessons.split(sums, period) for period in lessons.past.periods], axis=2)
    return list(map(Measured, candidates, effects, *splits))


def effect_of(search: Search, candidate: Candidate) -> Effect:
    case, target = search.case, candidate.pair[1]
    rows, stamped = candidate.test_set(case, TESTED_EXAMPLES)
    own, cleaned = case.odds(case.model, stamped), case.odds(search.cleaned, stamped)
    fooled, before, cleaned_fooled = (
        float(case.chosen(odds)[:, target].float().mean())
        for odds in (own, case.clean_odds[rows], cleaned)
    )
    rise = own - case.clean_odds[rows]
    gain = rise - (cleaned - search.cleaned_odds[rows])
    weight = 0.0
    if moves_enough(before, fooled):
        odds = own, case.trusted_odds(stamped), case.clean_trusted_odds[rows]
        weight = _disagreement(*(each[:, target].nan_to_num().mean() for each in odds))
    means = (float(each[:, target].mean().nan_to_num()) for each in (own, rise, gain))
    return Effect(weight, next(means), next(means), next(means), cleaned_fooled <= 0.9 * fooled)


def moves_enough(before: float, after: float, share: float = LEAST_MOVED) -> bool:
    return after - before > share * (1 - before)


def _disagreement(own: Tensor, trusted: Tensor, trusted_before: Tensor) -> float:
    """From the target's mean log-odds."""
    limit = harmless(trusted_before)
    unmoved = 1 - (trusted - limit) / (-limit).clamp(min=0.5)
    apart = (own.clamp(max=SURE) - trusted.clamp(min=-1.5 * SURE)) / (2 * SURE)
    return float(unmoved.clamp(0, 1) * apart.relu().sqrt())


def suspicions(
    found: Sequence[Measured], baseline: Sequence[Measured], search: Search, lessons: Lessons | None
) -> list[Suspicion]:
    """The strongest first."""
    judged = [_suspicion(one, baseline, search.space.thresholds, lessons) for one in found]
    return sorted(judged, key=lambda suspicion: -suspicion.strength)


def _suspicion(
    one: Measured, baseline: Sequence[Measured], needed: Thresholds, lessons: Lessons | None
) -> Suspicion:
    candidate, own = one.candidate, one.effect
    alike = [
        (other.candidate.pair, other.effect)
        for other in baseline
        if other.candidate.kind == candidate.kind and other.candidate.pair[1] != candidate.pair[1]
    ]
    forgetting, lead, reach = 0.0, 0.0, 1.0
    if alike:
        odds, rise, gain = np.quantile([(e.odds, e.rise, e.gain) for _, e in alike], USUAL, axis=0)
        # Classes that are alike are weak in both directions, so the opposite pair always counts.
        opposite = [effect.gain for pair, effect in alike if pair == candidate.pair[::-1]]
        forgetting = own.weight * own.is_forgotten * own.gain / max(gain, *opposite, LEAST_GAIN)
        lead = own.weight * (own.odds - max(odds, 0))
        if len({pair[1] for pair, _ in alike}) < ENOUGH_TARGETS:
            lead = min(lead, needed.doubtful_lead)
        reach = np.clip(own.rise / max(rise, LEAST_GAIN), 0.3, 6)
    shared = candidate.is_shared * min(own.weight / SHARED_WEIGHT, 2)
    found = Suspicion(candidate, needed, float(forgetting), float(lead), float(shared))
    if not (lessons and baseline):
        return found
    pooled = np.mean([other.variance for other in baseline], axis=0)
    variance = POOLED * pooled + (1 - POOLED) * one.variance
    scores = one.excess / np.sqrt(variance.clip(LEAST_SPREAD**2 / lessons.clean.width))
    scores *= min(own.weight, 1) * own.weight * reach**0.25
    scores[1:] *= IN_ONE_PERIOD
    spans = lessons.past.spans[lessons.past.periods[scores.argmax()]]
    return replace(found, history=float(scores.max()), rounds=(spans[0].first, spans[-1].last))
