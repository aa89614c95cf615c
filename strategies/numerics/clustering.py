"""Grouping a round's clients. scikit-learn breaks ties by position, so rows go in by name."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.numerics.arrays import Mask, Matrix, Vector


def density_clusters(distances: Matrix, names: Sequence[str]) -> NDArray[np.intp]:
    """HDBSCAN's labels. A point that it calls noise is a cluster of one."""
    from sklearn.cluster import HDBSCAN

    if len(names) < 3:
        return np.zeros(len(names), np.intp)
    order = np.argsort(names)
    # It divides by distances, and rounding is no sign of difference.
    apart = np.maximum(distances[np.ix_(order, order)], 1e-9)
    clustering = HDBSCAN(2, 1, allow_single_cluster=True, metric="precomputed", copy=False)
    labels = clustering.fit_predict(apart)[np.argsort(order)]
    return np.where(labels < 0, len(names) + np.arange(len(names)), labels)


def largest_mode(points: Matrix, names: Sequence[str]) -> Mask:
    """The largest cluster that mean shift finds; everyone, if it finds none."""
    from sklearn.cluster import MeanShift, estimate_bandwidth

    order, everyone = np.argsort(names), np.ones(len(names), bool)
    bandwidth = estimate_bandwidth(points[order], quantile=0.5, n_samples=50)
    if bandwidth < 1e-7:
        return everyone
    clustering = MeanShift(bandwidth=bandwidth, bin_seeding=True, cluster_all=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # that each point has a bin of its own
            labels = clustering.fit_predict(points[order])[np.argsort(order)]
    except ValueError:  # no point is near a bin's centre
        return everyone
    found = labels[labels >= 0]
    return labels == np.bincount(found).argmax() if found.size else everyone


def two_means(points: Matrix, names: Sequence[str]) -> Mask:
    """One of the two groups of k-means. The points must not all be the same."""
    from sklearn.cluster import KMeans

    order = np.argsort(names)
    labels = KMeans(2, n_init=3, random_state=0).fit_predict(points[order])
    return np.asarray(labels[np.argsort(order)] == 0)


def best_split(values: Vector) -> tuple[float, float]:
    """Exact 2-means on a line: the higher group's lowest value, and the sum of squares left."""
    ordered = np.sort(values)
    centred, below = ordered - ordered.mean(), np.arange(1, len(values))
    explained = np.cumsum(centred)[:-1] ** 2 * len(values) / (below * (len(values) - below))
    at = int(explained.argmax())
    return float(ordered[at + 1]), max(float(centred @ centred - explained[at]), 0)
