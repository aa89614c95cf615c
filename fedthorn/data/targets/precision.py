"""How well scores rank the positive examples first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def average_precision(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> float | None:
    """The mean, over the positive examples, of the precision at a threshold of that one's score."""
    positive = np.sort(scores[is_positive])
    if not len(positive):
        return None
    hits = len(positive) - np.searchsorted(positive, positive)
    flagged = len(scores) - np.searchsorted(np.sort(scores), positive)
    return float((hits / flagged).mean())
