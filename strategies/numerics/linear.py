"""Changes to a block's rows that a weighted sum can take into its weights, at no cost."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.numerics.arrays import Matrix, Vector

# With at most this share of entries in use, a sparse product beats a dense one.
SPARSE = 0.05


@dataclass(frozen=True)
class Scaling:
    factors: Vector

    def __call__(self, block: Matrix) -> Matrix:
        return np.multiply(block, self.factors[:, None], out=block)

    def pulled(self, weights: Vector) -> Vector:
        """The weights that give the same sum from the rows as they were before."""
        return weights * self.factors


@dataclass(frozen=True)
class Choice:
    """These `rows`, of `among`."""

    rows: NDArray[np.intp]
    among: int

    def __call__(self, block: Matrix) -> Matrix:
        return block[self.rows]

    def pulled(self, weights: Vector) -> Vector:
        return np.bincount(self.rows, weights, self.among).astype(float)


@dataclass(frozen=True)
class Blend:
    """A row for each row of `shares`."""

    shares: Matrix

    def __call__(self, block: Matrix) -> Matrix:
        return np.asarray(self._quickest @ block)

    @cached_property
    def _quickest(self) -> Any:
        if np.count_nonzero(self.shares) > SPARSE * self.shares.size:
            return self.shares
        from scipy.sparse import csr_array

        return csr_array(self.shares)

    def pulled(self, weights: Vector) -> Vector:
        return weights @ self.shares


Linear = Scaling | Choice | Blend
