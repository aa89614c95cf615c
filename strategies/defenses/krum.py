from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedthorn.config.specs import Count, CountOrZero
from fedthorn.strategies.core.defense import Outcome, Round, keep_lowest
from fedthorn.strategies.core.updates import Updates


@dataclass(frozen=True)
class Krum:
    """Take the one update that lies closest to its neighbours.

    The score is the sum of squared distances to the n - f - 2 nearest updates, as in Flower but
    in float64. `f`, the number of attackers to expect, is a fifth of the replies by default.

    Blanchard et al., Machine Learning with Adversaries, 2017.
    """

    f: CountOrZero | None = None
    min_replies: ClassVar[int] = 5

    def __call__(self, updates: Updates, round: Round) -> Outcome:
        n = len(updates)
        attackers = (n + 2) // 5 if self.f is None else self.f
        gram = updates.gram()
        squares = np.diag(gram)
        distances = np.maximum(squares[:, None] + squares[None, :] - 2 * gram, 0)
        scores = np.sort(distances)[:, 1 : 1 + max(1, n - attackers - 2)].sum(axis=1)
        return keep_lowest(
            updates, scores, self._kept(n, attackers), "Krum score", np.sqrt(squares)
        )

    def _kept(self, n: int, attackers: int) -> int:
        return 1


@dataclass(frozen=True)
class MultiKrum(Krum):
    """Average the updates with the lowest Krum scores: `keep` of them, or n - f by default."""

    keep: Count | None = None

    def _kept(self, n: int, attackers: int) -> int:
        return min(self.keep or max(1, n - attackers), n)
