"""Whether an update teaches one lesson that no peer teaches.

A layer's update is a sum of (error x input) over the examples. A backdoor adds the same error and
the same trigger again and again, in turn after turn. So one direction of a client's summed updates
stands far above the rest, once those in which its peers vary are scaled down. Two peers will do.
"""

import numpy as np

from fedthorn.strategies.core.defense import MANY, State
from fedthorn.strategies.core.layers import Layer
from fedthorn.strategies.core.layout import Layout
from fedthorn.strategies.core.updates import Updates, fixed_positions
from fedthorn.strategies.numerics.arrays import Mask, Matrix, Vector
from fedthorn.strategies.numerics.geometry import ratio, typical
from fedthorn.strategies.numerics.threads import on_one_core

OUTPUTS, INPUTS = 64, 2048
MIN_SIDE = 16
# The strongest direction is set against the mean of so many next ones.
RUNNERS_UP = 8
# Shares of the mean, for inputs and outputs that nearly nobody moves.
INPUT_FLOOR, OUTPUT_FLOOR = 0.005, 0.05
# One deviation, as a share of the ordinary client's own height, or of the lowest that counts.
SPREAD, LOWEST_HEIGHT = 0.5, 0.4
# Among fewer examples, one hard one makes a lesson. The smallest counts are no counts of examples.
ENOUGH_EXAMPLES, SMALLEST_COUNT = 300, 10
# Each sum takes up to half a megabyte. Past so many, those of absent clients go.
MAX_SUMS = 2 * MANY

_SUM = "lessons/"


def watched_layer(layout: Layout) -> Layer | None:
    """The hidden layer with the most inputs, which has the most room for a backdoor."""
    hidden = reversed(Layer.all_in(layout)[:-1])
    fit = (layer for layer in hidden if min(layer.outputs, layer.inputs) >= MIN_SIDE)
    return max(fit, key=lambda layer: layer.inputs, default=None)


def lone_lessons(
    updates: Updates, peers: Mask, state: State, memory: float
) -> tuple[Vector, State]:
    """How far each client's strongest lesson stands out, in deviations; and the whole new state."""
    if (layer := watched_layer(updates.layout)) is None:
        return np.zeros(len(updates)), state
    keys = [_SUM + client for client in updates.ids]
    with on_one_core():
        sums = _evened(updates, layer)
        for own, key in zip(sums, keys, strict=True):
            if key in state and state[key].shape == own.shape:
                own += memory * state[key]
        heights = _heights(sums, peers)
    ordinary = np.sort(heights[peers])[(peers.sum() - 1) // 2]
    if sum(key.startswith(_SUM) for key in state) > MAX_SUMS:
        state = {key: value for key, value in state.items() if not key.startswith(_SUM)}
    state = {**state, **{k: own.astype(np.float32) for k, own in zip(keys, sums, strict=True)}}
    spread = SPREAD * max(ordinary, LOWEST_HEIGHT)
    return (heights - ordinary) / spread * _telling(updates.counts), state


def _telling(counts: Vector) -> Vector:
    """Up to 1: how much a lesson from so many examples says."""
    usual = typical(counts)
    enough = max(usual, ENOUGH_EXAMPLES) if usual >= SMALLEST_COUNT else usual
    return np.asarray(np.minimum(counts / enough, 1) ** 0.75)


def _evened(updates: Updates, layer: Layer) -> Matrix:
    """Each client's update to the layer at norm 1, with every input in units of its usual use."""
    outputs = fixed_positions(layer.outputs, OUTPUTS)
    weights = layer.weights(updates, outputs, fixed_positions(layer.inputs, INPUTS))
    # An offset in all of a site's inputs moves the weights along the bias, and is no trigger.
    biases = layer.biases(updates, outputs)
    biases = ratio(biases, np.linalg.norm(biases, axis=1, keepdims=True))
    weights -= biases[:, :, None] * (biases[:, None, :] @ weights)

    use = np.einsum("kij,kij->kj", weights, weights)
    usual = np.median(ratio(use, use.mean(axis=1, keepdims=True)), axis=0) + INPUT_FLOOR
    weights *= ratio(1, np.sqrt(use @ (1 / usual)))[:, None, None] / np.sqrt(usual)
    return weights


def _heights(sums: Matrix, peers: Mask) -> Vector:
    """The log of how far each client's strongest direction stands above its next ones."""
    n, energies = len(sums), sums @ sums.mT
    energies = ratio(energies, np.trace(energies, axis1=1, axis2=2)[:, None, None])
    others, accomplices = peers & ~np.eye(n, dtype=bool), (n - 1) // 4
    heights, directions = _strongest(energies, others)
    if not accomplices:
        return heights
    # Accomplices would vouch for each other, so those most alike in that direction stand back.
    alike = np.einsum("ijb,ib->ij", np.tensordot(directions, energies, (1, 1)), directions)
    ranks = np.argsort(np.argsort(np.where(others, alike, np.inf), axis=1), axis=1)
    return _strongest(energies, others & (ranks < n - 1 - accomplices))[0]


def _strongest(energies: Matrix, compared: Mask) -> tuple[Vector, Matrix]:
    """Each client's height and direction, in units of the clients that its row compares it with."""
    side = energies.shape[1]
    usual = np.tensordot(ratio(compared, compared.sum(axis=1, keepdims=True)), energies, 1)
    whitening = np.linalg.inv(np.linalg.cholesky(usual + OUTPUT_FLOOR / side * np.eye(side)))
    values, vectors = np.linalg.eigh(whitening @ energies @ whitening.mT)
    top, rest = values[:, -1], values[:, -1 - RUNNERS_UP : -1].mean(axis=1)
    heights = np.log(ratio(top, np.maximum(rest, 1e-6 * top), otherwise=1)) / 2
    return heights, (whitening.mT @ vectors[:, :, -1:])[:, :, 0]
