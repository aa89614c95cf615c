"""The centre and the spread of numbers, at one site and among several."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.personal import FEWEST

# A site this many spreads away probably measures in another unit.
_FAR = 8


class Scale(NamedTuple):
    centre: float
    spread: float

    @classmethod
    def of(cls, ordered: NDArray[np.float64]) -> Self:
        """The mean and deviation once the extremes are pulled in, rounded to a coarse grid."""
        ordered, least = ordered.clip(-1e100, 1e100), min(FEWEST - 1, (len(ordered) - 1) // 3)
        for pulled in (max(least, len(ordered) // 100), least):
            inner = ordered.clip(ordered[pulled], ordered[-1 - pulled])
            if inner[0] < inner[-1] and (spread := float(inner.std())) > 1e-100:
                digits = 1 - math.floor(math.log10(spread))
                return cls(round(float(inner.mean()), digits) + 0.0, round(spread, digits))
        return cls(float(f"{inner[0]:.2g}"), 0.0)

    @classmethod
    def agreed(cls, claims: Sequence["Scale"]) -> Self:
        """The middle one, which no minority can move far. Sites that lie apart widen it."""
        centre = median(own.centre for own in claims)
        spread = median(math.hypot(own.spread, own.centre - centre) for own in claims)
        return cls(centre, spread or abs(centre) or 1.0)

    @property
    def is_sound(self) -> bool:
        return abs(self.centre) <= 1e100 and 0 <= self.spread <= 1e101

    def is_far_from(self, agreed: "Scale") -> bool:
        # A constant column's spread says nothing of its unit.
        narrow, wide = sorted([self.spread or agreed.spread, agreed.spread])
        return max(wide, abs(self.centre - agreed.centre)) > _FAR * narrow
