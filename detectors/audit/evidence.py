"""Telling a backdoor from the weak spots that every model has.

A search finds some trigger for nearly any pair of classes. So each is measured against its rivals:
what the same search found for other targets in the same model.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedthorn.detectors.audit.space import Candidate

Values = NDArray[np.float64]

# A part of a run gives chance more room than the whole does.
IN_ONE_STRETCH = 0.75
# Rivals count as no less than this: in logits, and in cosines between random sketches.
LEAST_GAIN, LEAST_COSINES = 1.0, 5.0


def standing(values: Values, candidates: Sequence[Candidate], least: float) -> Values:
    """Each value as a multiple of its rivals' in the same family.

    The opposite pair always counts, since classes that are alike are weak in both directions.
    """
    sources, targets = np.array([candidate.pair for candidate in candidates]).T
    families, ratios = np.array([candidate.family for candidate in candidates]), []
    for value, candidate in zip(values, candidates, strict=True):
        source, target = candidate.pair
        rivals = (families == candidate.family) & (targets != target)
        opposite = rivals & (sources == target) & (targets == source)
        usual = np.quantile(values[rivals], 0.85) if rivals.any() else np.inf
        ratios.append(value / max(usual, *values[opposite], least))
    return np.array(ratios)


def above_typical(lessons: Values) -> Values:
    """Each client's lesson, along the last axis, less the typical one. Half may attack."""
    return np.asarray(lessons - np.quantile(lessons, 0.5, axis=-1, keepdims=True, method="lower"))


def taught_by_few(lessons: Values) -> Values:
    """How far the keenest few clients stand out together. A weak spot is nobody's in particular."""
    keenest = -np.sort(-above_typical(lessons))[..., : max(1, lessons.shape[-1] // 2)]
    together = keenest.cumsum(axis=-1) / np.sqrt(np.arange(1, keenest.shape[-1] + 1))
    return np.asarray(together.max(axis=-1))
