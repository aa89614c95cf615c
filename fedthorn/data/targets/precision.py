"""How well scores rank the positive examples first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_THRESHOLDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


def average_precision(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> float | None:
    """The mean, over the positive examples, of the precision at a threshold of that one's score."""
    positive = np.sort(scores[is_positive])
    if not len(positive):
        return None
    hits = len(positive) - np.searchsorted(positive, positive)
    flagged = len(scores) - np.searchsorted(np.sort(scores), positive)
    return float((hits / flagged).mean())


def threshold_rows(
    log_odds: NDArray[Any], is_positive: NDArray[np.bool_], by_default: NDArray[np.bool_]
) -> list[dict[str, Any]]:
    """What the default answers flag, whose `threshold` is None, and then what each round one does.

    A threshold is left out if the next one has the same recall, since that flags no more rows.
    """
    if not is_positive.any():
        return []

    def row(threshold: float | None, is_flagged: NDArray[np.bool_]) -> dict[str, Any]:
        hits, count = int((is_flagged & is_positive).sum()), int(is_flagged.sum())
        return {
            "threshold": threshold,
            "flagged": count / len(is_flagged),
            "precision": hits / count if count else None,
            "recall": hits / int(is_positive.sum()),
        }

    rows = [row(value, log_odds >= np.log(value / (1 - value))) for value in _THRESHOLDS]
    next_recalls = [*(later["recall"] for later in rows[1:]), 0]
    useful = (own for own, recall in zip(rows, next_recalls, strict=True) if own["recall"] > recall)
    return [row(None, by_default), *useful]
