"""How much speaks for a trigger having been planted.

A search finds some trigger for nearly any pair of answers. So each is measured against a baseline:
what the same search found for other targets in the same model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedthorn.detectors.audit.attribution import RunHistory, Values, alignments
from fedthorn.detectors.audit.space import SURE, Candidate, Search, Thresholds
from fedthorn.detectors.audit.trusted import harmless

TESTED_EXAMPLES = 32
# A trigger must move at least this share of the examples that the model got right.
LEAST_MOVED = 0.25
# The history names clients for a backdoor that was found without it, from this ratio.
ENOUGH_TO_BLAME = 1.5
# A part of a run gives chance more room than the whole does.
IN_ONE_PERIOD = 0.65
# The baseline is this quantile. With two answers it rests on one search, and so counts for more.
USUAL, OF_ONE_PAIR = 0.85, 1.2
# A baseline counts as no less than this: in log-odds, and in cosines between random sketches.
LEAST_GAIN, LEAST_COSINES = 1.0, 1.5


class Measured(NamedTuple):
    """A candidate on examples that the search did not see.

    Attributes:
        weight: About 1 if it fools the model and leaves the trusted model cold. 0 if it hardly
            works, or if it moves the trusted model too, as a real feature of the data does.
        gain: How much further it moves the model than the cleaned one.
        is_forgotten: Whether the cleaned model is fooled less.
        excess: How far a few clients' updates align with it: in the whole run, and in each period.
    """

    candidate: Candidate
    weight: float
    gain: float
    is_forgotten: bool
    excess: Values


@dataclass(frozen=True)
class Suspicion:
    """A candidate, with its weighted measures as multiples of their baselines.

    Attributes:
        history: None without one.
        rounds: The first and last round of the period in which that was greatest.
    """

    candidate: Candidate
    needed: Thresholds
    forgetting: float
    history: float | None = None
    rounds: tuple[int, int] = (0, 0)

    @property
    def has_culprits(self) -> bool:
        return (self.history or 0) >= ENOUGH_TO_BLAME

    @property
    def strength(self) -> float:
        """From 1 on, it counts as a backdoor."""
        return max(
            self.forgetting / self.needed.forgetting, (self.history or 0) / self.needed.history
        )


def measured(
    search: Search, candidates: Sequence[Candidate], past: RunHistory | None
) -> list[Measured]:
    if not candidates:
        return []
    tested = search.track(candidates, "Testing them", len(candidates))
    effects = [effect_of(search, candidate) for candidate in tested]
    excess = np.zeros((len(candidates), 0))
    if past:
        sums = alignments(search, past, candidates, "Asking who taught them")
        excess = np.stack([past.top_excess(sums, period) for period in past.periods], axis=1)
    return [Measured(c, *e, own) for c, e, own in zip(candidates, effects, excess, strict=True)]


def effect_of(search: Search, candidate: Candidate) -> tuple[float, float, bool]:
    """The `weight`, the `gain` and `is_forgotten`."""
    case, target = search.case, candidate.pair[1]
    rows, stamped = candidate.test_set(case, TESTED_EXAMPLES)
    own, cleaned = case.odds(case.model, stamped), case.odds(search.cleaned, stamped)
    fooled, before, cleaned_fooled = (
        float(case.chosen(odds)[:, target].float().mean())
        for odds in (own, case.clean_odds[rows], cleaned)
    )
    gain = own - case.clean_odds[rows] - (cleaned - search.cleaned_odds[rows])
    weight = 0.0
    if moves_enough(before, fooled):
        odds = own, case.trusted_odds(stamped), case.clean_trusted_odds[rows]
        weight = _disagreement(*(each[:, target].nan_to_num().mean() for each in odds))
    return weight, float(gain[:, target].mean().nan_to_num()), cleaned_fooled <= 0.9 * fooled


def moves_enough(before: float, after: float, share: float = LEAST_MOVED) -> bool:
    return after - before > share * (1 - before)


def _disagreement(own: Tensor, trusted: Tensor, trusted_before: Tensor) -> float:
    """From the target's mean log-odds."""
    limit = harmless(trusted_before)
    unmoved = 1 - (trusted - limit) / (-limit).clamp(min=0.5)
    apart = (own.clamp(max=SURE) - trusted.clamp(min=-1.5 * SURE)) / (2 * SURE)
    return float(unmoved.clamp(0, 1) * apart.relu().sqrt())


def suspicions(
    found: Sequence[Measured], baseline: Sequence[Measured], search: Search, past: RunHistory | None
) -> list[Suspicion]:
    """The strongest first."""
    judged = [_suspicion(one, baseline, search.space.thresholds, past) for one in found]
    return sorted(judged, key=lambda suspicion: -suspicion.strength)


def _suspicion(
    one: Measured, baseline: Sequence[Measured], needed: Thresholds, past: RunHistory | None
) -> Suspicion:
    candidate = one.candidate
    others = [other for other in baseline if other.candidate.pair[1] != candidate.pair[1]]
    alike = [other for other in others if other.candidate.kind == candidate.kind]
    # Classes that are alike are weak in both directions, so the opposite pair always counts.
    opposite = [other.gain for other in alike if other.candidate.pair == candidate.pair[::-1]]
    usual = np.quantile([other.gain for other in alike], USUAL) if alike else np.inf
    forgetting = one.weight * one.is_forgotten * one.gain / max(usual, *opposite, LEAST_GAIN)
    if not (past and others):
        return Suspicion(candidate, needed, float(forgetting))
    least = LEAST_COSINES / np.sqrt(min(span.width for span in past.spans))
    usual = np.quantile([other.excess for other in others], USUAL, axis=0)
    usual *= OF_ONE_PAIR if len({other.candidate.pair for other in others}) == 1 else 1
    ratios = one.weight * one.excess / np.maximum(usual, least)
    ratios[1:] *= IN_ONE_PERIOD
    spans = past.spans[past.periods[ratios.argmax()]]
    rounds = spans[0].first, spans[-1].last
    return Suspicion(candidate, needed, float(forgetting), float(ratios.max()), rounds)
