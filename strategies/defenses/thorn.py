from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedthorn.config.specs import Decay, NonNegative, Positive
from fedthorn.strategies.core.defense import Outcome, Round, by_weight, unjudged
from fedthorn.strategies.core.memory import ClientMemory
from fedthorn.strategies.core.stage import Stage
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.verdicts import Verdict
from fedthorn.strategies.defenses.residuals import Mask, measures
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import fence, flipped, ratio
from fedthorn.strategies.stages.momentum import Momentum


class Sign(NamedTuple):
    """How one of the `measures` counts against a client."""

    key: str  # in checkpoints
    side: int  # 1 if a high value is the suspicious one, -1 if a low one
    min_spread: float  # among very even peers, a small difference still means nothing
    finding: str


SIGNS = (
    Sign("peak", 1, 0.2, "spikier"),
    Sign("kurtosis", -1, 0.03, "tidier"),
    Sign("cosine", -1, 0.03, "more contrary"),
)
MIN_COMPARED = 5
# One strange round must not keep a client out for long.
MAX_DEVIATIONS = 6.0


@dataclass(frozen=True)
class Thorn:
    """Leave out those whose updates are spiky, tidy or contrary, and flip far outliers in the rest.

    A backdoor needs a few coordinates that honest clients hardly move. An attacker who pushes them
    looks spiky. One who trims its update to avoid that looks too tidy.

    1. Scale every update to norm 1.
    2. Measure each one's largest residual from the median, the kurtosis of its residuals, and its
       cosine to the median, as deviations from the round's median client. Average each over the
       client's turns; each older one counts `memory` as much. Its score is the worst of the three,
       weighted by `spiky`, `tidy` and `contrary`.
    3. Leave out those beyond `limit`, but always fewer than half.
    4. Among the rest, negate each value outside [Q1 - mu IQR, Q3 + mu IQR].
    5. Average by example count, each at its own norm but at most `clip` x the median norm.
    6. Add `momentum` x the last step.

    With fewer than five replies, steps 1 to 5 give way to each coordinate's median.
    `none` for limit, mu or clip switches that step off. docs/thorn.md has the evidence and limits.
    """

    limit: Positive | None = 2.0
    memory: Decay = 0.7
    mu: NonNegative | None = 1.0
    clip: Positive | None = 1.5
    momentum: Decay = 0.5
    spiky: NonNegative = 1.0
    tidy: NonNegative = 1.0
    contrary: NonNegative = 0.8  # honest clients with unusual data differ most in direction

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (Momentum(self.momentum),) if self.momentum else ()

    def __call__(self, updates: Updates, round: Round) -> Outcome:
        if len(updates) < MIN_COMPARED:
            reason = "too few to compare, so each coordinate took the median"
            return Outcome(updates.median(), unjudged(updates, reason))
        state = dict(round.state)
        step, verdicts, metrics = self._average(updates, *self._judge(updates.moved(), state))
        return Outcome(step, verdicts, state, metrics)

    def _judge(self, updates: Updates, state: dict[str, Matrix]) -> tuple[Vector, Mask, list[str]]:
        """Scores, who is left out, and why. Adds this turn to each client's memory in `state`."""
        n = len(updates)
        if self.limit is None:
            return np.zeros(n), np.zeros(n, bool), ["not compared with its peers"] * n
        memories = [ClientMemory(sign.key, self.memory) for sign in SIGNS]
        before = [memory.recall(state, updates.ids, 1) for memory in memories]
        peers = ~_beyond(self._suspicion(before).max(axis=0), self.limit)
        means = []
        for sign, memory, values in zip(SIGNS, memories, measures(updates, peers), strict=True):
            deviations = _deviations(values, peers, sign.min_spread)
            mean, entries = memory.add(state, updates.ids, deviations[:, None])
            means.append(mean)
            state.update(entries)

        suspicion = self._suspicion(means)
        scores = suspicion.max(axis=0)
        rejected = _beyond(scores, self.limit)
        reasons = [_reason(suspicion[:, row], rejected[row], self.limit) for row in range(n)]
        return scores, rejected, reasons

    def _suspicion(self, means: list[Matrix]) -> Matrix:
        """A row for each sign: how much each client's remembered turns count against it."""
        weights = np.multiply([self.spiky, self.tidy, self.contrary], [sign.side for sign in SIGNS])
        return np.maximum(np.hstack(means).T * weights[:, None], 0)

    def _average(
        self, updates: Updates, scores: Vector, rejected: Mask, reasons: list[str]
    ) -> tuple[Vector, list[Verdict], dict[str, float]]:
        kept, norms = np.flatnonzero(~rejected), updates.norms
        bound = self.clip * float(np.median(norms[kept])) if self.clip else np.inf
        shares = updates.shares(kept)
        coefficients = (shares * np.minimum(norms, bound))[kept]
        unit = updates.take(kept).scaled(ratio(1, norms[kept]))
        step = unit.reduce(lambda block: coefficients @ self._treated(block), parallel=True)
        for row in kept[norms[kept] > bound]:
            reasons[row] += f"; its norm of {norms[row]:.3g} was cut to {bound:.3g}"
        return step, by_weight(scores, shares, reasons), {"clip_norm": bound} if self.clip else {}

    def _treated(self, block: Matrix) -> Matrix:
        return block if self.mu is None else flipped(block, *fence(block, self.mu))


def _deviations(values: Vector, peers: Mask, min_spread: float) -> Vector:
    offsets = values - np.median(values[peers])
    spread = max(1.4826 * float(np.median(np.abs(offsets[peers]))), min_spread)
    return np.clip(offsets / spread, -MAX_DEVIATIONS, MAX_DEVIATIONS)


def _beyond(scores: Vector, limit: float) -> Mask:
    majority = np.sort(scores)[len(scores) // 2]
    return np.asarray(scores > max(limit, majority))


def _reason(suspicion: Vector, rejected: bool, limit: float) -> str:
    score = suspicion.max()
    if score <= limit:
        return f"its score of {score:.2f} is within the limit of {limit:g}"
    signs = " and ".join(SIGNS[at].finding for at in np.flatnonzero(suspicion > limit))
    reason = f"its updates are {signs} than its peers': {score:.2f} is over the limit of {limit:g}"
    return reason if rejected else f"{reason}, but a majority is always kept"
