"""The signs of an attack: each gives a number for every client, and a high one is suspicious.

A layer's update is a sum of (error x input) over the examples. A backdoor adds the same term again
and again, and accomplices add the same one. docs/reference/defenses.md has the formulas.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedthorn.strategies.defenses.thorn.samples import Sample, hidden
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import cosines, ratio

# A share of the mean energy, which is added to every direction so that none counts as empty.
FLOOR = 0.1
POWER_STEPS = 6


def lone(samples: Sequence[Sample]) -> Vector:
    """How much harder it pushes than the median client, along its own most unusual input."""
    found = []
    for units, lengths in samples:
        n, side, energies = len(units), units.shape[2], units.mT @ units
        inverse, own = _inverse_of_mean(energies), np.ones((n, side, 1), units.dtype)
        for _ in range(POWER_STEPS):
            own = inverse @ (energies @ own)
            own /= np.linalg.norm(own, axis=1, keepdims=True) + np.finfo(own.dtype).tiny
        along = _products(own * own.mT, energies) + FLOOR / side
        times = np.diag(along) / np.median(along, axis=1) * ratio(lengths, np.median(lengths))
        found.append(np.log(np.where(times > 0, times, 1)) / 2)
    return np.asarray(np.mean(found, axis=0))


def allied(samples: Sequence[Sample]) -> Vector:
    """Whether it departs from the mean in the same weights, and the same way, as one other."""
    units = hidden(samples)[-1].units
    sides = np.sign(units - units.mean(axis=0))
    return _lead_of_nearest(_products(sides, sides))


def twin(samples: Sequence[Sample]) -> Vector:
    """Whether it is like one other, once the directions that all clients use are scaled down."""
    units = hidden(samples)[-1].units
    by_output, by_input = _inverse_of_mean(units @ units.mT), _inverse_of_mean(units.mT @ units)
    return _lead_of_nearest(_products(by_output @ units @ by_input, units))


def contrary(samples: Sequence[Sample]) -> Vector:
    """Minus its mean cosine to the nearer half of the others."""
    ranked = [_to_others(_products(units, units)) for units, _ in hidden(samples)]
    return np.asarray(-np.mean(ranked, axis=0)[:, -(len(ranked[0]) // 2) :].mean(axis=1))


class Sign(NamedTuple):
    """`spread` is the usual distance from the lower quartile to the median, among honest sites."""

    measure: Callable[[Sequence[Sample]], Vector]
    spread: float
    finding: str


SIGNS = {
    "lone": Sign(lone, 0.07, "push hard in a direction that most others' do not"),
    "allied": Sign(allied, 0.015, "depart from the mean just as another client's do"),
    "twin": Sign(twin, 0.008, "share rare details with another client's"),
    "contrary": Sign(contrary, 0.04, "point away from the others'"),
}


def _inverse_of_mean(energies: Matrix) -> Matrix:
    side = energies.shape[1]
    return np.linalg.inv(energies.mean(axis=0) + FLOOR / side * np.eye(side, dtype=energies.dtype))


def _products(left: Matrix, right: Matrix) -> Matrix:
    return np.asarray(left.reshape(len(left), -1) @ right.reshape(len(right), -1).T, float)


def _to_others(products: Matrix) -> Matrix:
    """Each client's cosines to the others, in ascending order."""
    found = cosines(products)
    np.fill_diagonal(found, -np.inf)
    return np.sort(found, axis=1)[:, 1:]


def _lead_of_nearest(products: Matrix) -> Vector:
    ranked = _to_others(products)
    return np.asarray(ranked[:, -1] - np.median(ranked, axis=1))
