"""From the signs, and each client's history of them, to who is left out and why."""

from dataclasses import dataclass

import numpy as np

from fedthorn.strategies.core.defense import MANY, Round, State
from fedthorn.strategies.core.memory import ClientMemory
from fedthorn.strategies.core.odd_sites import OddSites
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.defenses.thorn.lessons import lone_lessons
from fedthorn.strategies.defenses.thorn.needed import needed
from fedthorn.strategies.defenses.thorn.signs import (
    CONTRARY,
    MAX_DEVIATIONS,
    SIGNS,
    deviations,
)
from fedthorn.strategies.numerics.arrays import Mask, Matrix, Vector

# An odd site may disagree with its peers, but no honest one undoes their work.
REVERSED = -0.5
# A share of the limit.
SUSPECT = 0.6

FINDINGS = (
    "spikier than its peers'",
    "tidier than its peers'",
    "more contrary than its peers'",
    "built around a lesson that no peer teaches",
)
_CONTRARY, _LONE = SIGNS.index(CONTRARY), len(SIGNS)


@dataclass(frozen=True)
class Judgement:
    """`doubted` marks the sole holders of a class that would otherwise be out, and `suspected`
    the others whose lesson stands out, but not enough.
    """

    scores: Vector
    rejected: Mask
    doubted: Mask
    suspected: Mask
    reasons: list[str]
    state: State


@dataclass(frozen=True)
class Judge:
    """`weights` has one number for each of the `FINDINGS`."""

    limit: float
    memory: float
    weights: tuple[float, ...]

    def __call__(
        self,
        updates: Updates,
        round: Round,
        odd: OddSites,
        oversize: Vector,
        *,
        hears_lessons: bool,
    ) -> Judgement:
        ids, state = updates.ids, round.state
        # These signs would only show that a site is odd. Size alone makes no lesson stand out.
        excused = np.array([odd.excused] * len(FINDINGS))
        excused[_LONE] = odd.vouched | odd.teaches

        memories = [ClientMemory(sign.key, self.memory) for sign in SIGNS]
        lone = np.array([float(state.get(f"lone/{client}", 0)) for client in ids])
        before = self._suspicion([memory.recall(state, ids, 1) for memory in memories], lone)
        peers = ~self._beyond(np.where(excused, 0, before).max(axis=0))

        if hears_lessons or len(updates) >= MANY:
            # A planted backdoor needs no more pushing, so the suspicion must outlast the sign.
            lone *= np.sqrt(self.memory)
        if hears_lessons:
            now, state = lone_lessons(updates, peers, state, self.memory)
            lone = np.maximum(lone, np.minimum(now, MAX_DEVIATIONS))
        state = dict(state)
        if hears_lessons or lone.any():
            state |= {f"lone/{c}": np.array(own) for c, own in zip(ids, lone, strict=True)}
        rows, cosines = deviations(updates, peers, oversize)
        means = []
        for memory, row in zip(memories, rows, strict=True):
            mean, entries = memory.add(state, ids, row[:, None])
            means.append(mean)
            state.update(entries)
        suspicion = self._suspicion(means, lone)
        excused[_CONTRARY] &= odd.vouched | (cosines > REVERSED)

        counting = np.where(excused, 0, suspicion)
        suspected = counting[_LONE] > SUSPECT * self.limit
        only_lone = self._beyond(counting.max(axis=0)) & (counting[:_LONE] <= self.limit).all(
            axis=0
        )
        # A large site helps every class by its size alone, whatever else it does.
        is_needed, entries = needed(updates, only_lone & ~odd.large, round.probe, state)
        state.update(entries)
        counting[_LONE, is_needed] = 0
        scores = counting.max(axis=0)
        rejected = self._beyond(scores)
        holds_class = (odd.teaches | is_needed) & ~odd.vouched
        doubted = holds_class & ~rejected & (suspicion[_LONE] > self.limit)
        excuses = np.where(is_needed, "the reference examples show that it is needed", odd.excuses)
        reasons = list(map(self._reason, counting.T, suspicion.T, rejected, excuses))
        return Judgement(scores, rejected, doubted, suspected & ~rejected, reasons, state)

    def _suspicion(self, means: list[Matrix], lone: Vector) -> Matrix:
        """A row for each finding: how much each client's remembered turns count against it."""
        signed = np.hstack(means) * [sign.side for sign in SIGNS]
        return np.asarray(np.maximum(np.column_stack([signed, lone]) * self.weights, 0).T)

    def _beyond(self, scores: Vector) -> Mask:
        majority = np.sort(scores)[len(scores) // 2]
        return np.asarray(scores > max(self.limit, majority))

    def _reason(self, counting: Vector, whole: Vector, rejected: bool, excuse: str) -> str:
        score, limit = counting.max(), self.limit
        if score <= limit:
            reason = f"its score of {score:.2f} is within the limit of {limit:g}"
            return f"{reason}; it differs, but {excuse}" if whole.max() > limit else reason
        found = " and ".join(FINDINGS[at] for at in np.flatnonzero(counting > limit))
        reason = f"its updates are {found}: {score:.2f} is over the limit of {limit:g}"
        return reason if rejected else f"{reason}, but a majority is always kept"
