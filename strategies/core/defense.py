"""What a defense is, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedthorn.errors import InputError
from fedthorn.strategies.core.stage import Part, Round, Stage
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.verdicts import Status, Verdict
from fedthorn.strategies.numerics.arrays import Mask, Vector
from fedthorn.strategies.numerics.geometry import clip_factors

# The fewest replies among which one attacker is a minority.
MAJORITY = 3


@dataclass(frozen=True)
class Outcome:
    """What a defense made of a round.

    Attributes:
        delta: The step to add to the parameters, of length `updates.size`. None keeps the model.
        verdicts: One for each row of the updates.
        state: Its whole new state: an instance of its `state_type`, or else named arrays. None
            keeps the old one.
        metrics: Numbers for the round's report.
        notes: Sentences for the round's report.
        protected: False if the rule could not run all of its checks. Say why in a note.

    Example:
        >>> verdicts = [fedthorn.Verdict(fedthorn.Status.REJECTED, "it is too long")] * 3
        >>> outcome = fedthorn.Outcome(None, verdicts, notes=["Every update was too long."])
    """

    delta: Vector | None
    verdicts: Sequence[Verdict]
    state: Any = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    protected: bool | None = None


Rule = Callable[[Updates, Round[Any]], Outcome]


class Defense(Part):
    """A rule that turns a round's updates into one step. Subclass it as a frozen dataclass.

    Any callable with the signature of `__call__` will do too.

    Attributes:
        stages: The stages that it brings. A stage of the same class that the user names takes the
            place of one.
        protects: False if no number of replies can outvote an attacker.
        min_replies: The fewest replies that can outvote one attacker.
        is_mean: True if it is the plain mean, so that a wrapped strategy can take its place.

    Example:
        >>> class Median(fedthorn.Defense):
        ...     def __call__(self, updates, round):
        ...         verdicts = [fedthorn.Verdict(fedthorn.Status.AGGREGATED, "")] * len(updates)
        ...         return fedthorn.Outcome(updates.median(), verdicts)
        >>> fedthorn.check_defense(Median())
    """

    is_mean: bool = False

    # These three often depend on the options. A subclass may as well assign a constant.
    @property
    def stages(self) -> Sequence[Stage]:
        return ()

    @property
    def protects(self) -> bool:
        return True

    @property
    def min_replies(self) -> int:
        return MAJORITY

    def __call__(self, updates: Updates, round: Round[Any]) -> Outcome:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(updates, round).")


def expected_attackers(updates: Updates, stated: int | None) -> int:
    """By default a fifth of the clients, however few rows they were mixed into, but a minority."""
    if stated is not None:
        return stated
    return min((len(updates.models) + 2) // 5, (len(updates) - 1) // 2)


def check_fewer(name: str, attackers: int | None, replies: int) -> None:
    if attackers and attackers >= replies:
        raise InputError(
            f"{name}(f={attackers}) expects no honest client among {replies} replies. "
            "Choose a smaller f."
        )


def lasting_seed(stored: int | None, rng: np.random.Generator) -> int:
    """A secret seed for all rounds: the one in a rule's state, or a new one to store there."""
    return int(rng.integers(2**63)) if stored is None else stored


def unjudged(updates: Updates, reason: str) -> list[Verdict]:
    """The verdicts of a rule that works on coordinates and judges no client."""
    return [Verdict(Status.AGGREGATED, reason)] * len(updates)


def by_weight(scores: Vector, weights: Vector, reasons: Sequence[str]) -> list[Verdict]:
    """Accept the clients with a positive weight, and reject the others."""
    return [
        Verdict(Status.ACCEPTED if weight > 0 else Status.REJECTED, reason, score, weight)
        for score, weight, reason in zip(scores, weights, reasons, strict=True)
    ]


def mean_of(
    updates: Updates,
    kept: Mask,
    scores: Vector,
    reasons: Sequence[str],
    *,
    by_count: bool = False,
    bound: float | None = None,
) -> Outcome:
    """Average the kept updates, each clipped to `bound`. If there are none, keep the model."""
    if not kept.any():
        return Outcome(None, by_weight(scores, np.zeros(len(updates)), reasons))
    weights = updates.shares(np.flatnonzero(kept)) if by_count else kept / kept.sum()
    verdicts = by_weight(scores, weights, reasons)
    if bound is None:
        return Outcome(updates.combine(weights), verdicts)
    delta = updates.combine(weights * clip_factors(updates.norms, bound))
    return Outcome(delta, verdicts, metrics={"clip_norm": bound})


def keep_lowest(
    updates: Updates, scores: Vector, count: int, measure: str, norms: Vector
) -> Outcome:
    """Average the `count` clients with the lowest scores, by example count."""
    order = np.lexsort((norms, scores))  # ties go by size, never by position
    weights = updates.shares(order[:count])
    reasons = [
        f"{measure} {score:.3g} ranks {rank + 1} of {len(updates)}; "
        + (f"the lowest {count} are kept" if count > 1 else "only the lowest is kept")
        for score, rank in zip(scores, np.argsort(order), strict=True)
    ]
    return Outcome(updates.combine(weights), by_weight(scores, weights, reasons))
