from dataclasses import dataclass

import numpy as np

from fedthorn.attacks.untargeted.min_max import MinMax
from fedthorn.strategies.numerics.arrays import Matrix, Vector


@dataclass(frozen=True, kw_only=True)
class MinSum(MinMax):
    """Move against the honest mean, but in sum no farther from honest updates than one of them is.

    A point's summed squared distance depends only on how far it lies from the mean, so the attacker
    goes as far as the farthest honest update. `direction` is as in `min-max`.

    Shejwalkar and Houmansadr, Manipulating the Byzantine, 2021.
    """

    def _distance(self, offsets: Matrix, away: Vector) -> float:
        return float(np.linalg.norm(offsets, axis=1).max())
