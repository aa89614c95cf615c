"""The signs of an attack: each gives a number for every client, and a high one is suspicious.

A layer's update is a sum of (error x input) over the examples. A backdoor adds the same term again
and again, and accomplices add the same one. docs/reference/defenses.md has the formulas.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedthorn.strategies.defenses.thorn.samples import FLOOR, Sample
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.geometry import cosines

POWER_STEPS = 6
# Where a client's cosines to the others range over more than this, a high one means less.
EVEN_COSINES = 0.1
# An honest update may be so many times as long as expected, if its site holds most of a rare class.
USUAL_LENGTH = 3.0


class Evidence(NamedTuple):
    """`lengths` has the `relative_lengths` of the whole updates."""

    samples: Sequence[Sample]
    lengths: Vector


def spiky(evidence: Evidence) -> Vector:
    """How much more than the median client it moves the weights of one input."""
    found = [_log_root(one.peaks * one.lengths) for one in evidence.samples]
    return np.asarray(np.mean(found, axis=0))


def lone(evidence: Evidence) -> Vector:
    """The same for its most unusual mix of inputs."""
    found = []
    for _, units, lengths in evidence.samples:
        n, side, energies = len(units), units.shape[2], units.mT @ units
        inverse, mixes = _inverse_of_mean(energies), np.ones((n, side, 1), "f4")
        for _ in range(POWER_STEPS):
            mixes = inverse @ (energies @ mixes)
            mixes /= np.linalg.norm(mixes, axis=1, keepdims=True) + np.finfo("f4").tiny
        along = _products(mixes * mixes.mT, energies) + FLOOR / side
        found.append(_log_root(np.diag(along) / np.median(along, axis=1) * lengths))
    return np.asarray(np.mean(found, axis=0))


def allied(evidence: Evidence) -> Vector:
    """Whether it departs from the mean in the same weights, and the same way, as one other."""
    units = evidence.samples[-1].units
    sides = np.sign(units - units.mean(axis=0))
    return _lead_of_nearest(_products(sides, sides))


def twin(evidence: Evidence) -> Vector:
    """Whether it is like one other, once the directions that all clients use are scaled down."""
    units = evidence.samples[-1].units
    by_output, by_input = _inverse_of_mean(units @ units.mT), _inverse_of_mean(units.mT @ units)
    return _lead_of_nearest(_products(by_output @ units @ by_input, units))


def contrary(evidence: Evidence) -> Vector:
    """How far below zero its cosine to the nearer half of the others is."""
    ranked = np.mean([_to_others(_products(a, a)) for _, a, _ in evidence.samples], axis=0)
    return np.asarray(np.maximum(0, -ranked[:, -(len(ranked) // 2) :].mean(axis=1)))


def long(evidence: Evidence) -> Vector:
    """How much longer than expected it is."""
    return np.asarray(np.log(np.maximum(1, evidence.lengths / USUAL_LENGTH)))


class Sign(NamedTuple):
    """Among many clients that are much alike, `unit` above the median makes one point.

    With under `few` clients the unit grows fast, since honest sites then show the sign too.
    """

    measure: Callable[[Evidence], Vector]
    unit: float
    finding: str
    few: int = 4


UNIT_OF_LOGS, UNIT_OF_COSINES = 0.3, 0.04
SIGNS = {
    "spiky": Sign(spiky, UNIT_OF_LOGS, "lean on one input far more than most others' do"),
    "lone": Sign(lone, UNIT_OF_LOGS, "push hard in a direction that most others' do not"),
    "allied": Sign(allied, UNIT_OF_COSINES, "depart from the mean just as another client's do"),
    # Among a handful of sites, two often have a like mix of classes.
    "twin": Sign(twin, UNIT_OF_COSINES, "share rare details with another client's", few=8),
    "contrary": Sign(contrary, UNIT_OF_COSINES, "point against most others'"),
    "long": Sign(long, UNIT_OF_LOGS, "are far longer than most others'"),
}


def _log_root(energies: Vector) -> Vector:
    """0 for a client that left the layer as it was."""
    return np.log(np.where(energies > 0, energies, 1)) / 2


def _products(left: Matrix, right: Matrix) -> Matrix:
    return np.asarray(left.reshape(len(left), -1) @ right.reshape(len(right), -1).T, float)


def _inverse_of_mean(energies: Matrix) -> Matrix:
    side = energies.shape[1]
    return np.linalg.inv(energies.mean(axis=0) + FLOOR / side * np.eye(side, dtype="f4"))


def _to_others(products: Matrix) -> Matrix:
    """Each client's cosines to the others, in ascending order."""
    found = cosines(products)
    np.fill_diagonal(found, -np.inf)
    return np.sort(found, axis=1)[:, 1:]


def _lead_of_nearest(products: Matrix) -> Vector:
    """The range is judged by the usual step between cosines, which a group does not widen."""
    ranked = _to_others(products)
    unevenness = len(ranked) * np.median(np.diff(ranked)) / EVEN_COSINES
    return np.asarray((ranked[:, -1] - np.median(ranked, axis=1)) / np.hypot(1, unevenness))
