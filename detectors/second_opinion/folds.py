"""Out-of-fold scores: how a trusted model does on examples that it was not fitted on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from fedthorn.models.devices import one_torch_thread

Labels = NDArray[np.int64]
Scores = NDArray[np.float64]

FOLDS = 5
# A class with fewer examples stays open. It is not fitted, since its weights would show them.
FEWEST = FOLDS
UNFITTED = -1e4


class Fit(NamedTuple):
    """A layer has a column for each output, with its bias last. A `hidden` one comes first."""

    head: Scores
    out_of_fold: Scores
    hidden: Scores | None = None

    def outputs(self, features: Scores) -> Scores:
        if self.hidden is not None:
            features = np.tanh(features @ self.hidden[:-1] + self.hidden[-1])
        return np.asarray(features @ self.head[:-1] + self.head[-1])


@dataclass(frozen=True, eq=False)
class Trial:
    """A trusted model's scores for its own examples. They are private, and never stored.

    Its properties are for classes.

    Attributes:
        out_of_fold: From models that were fitted without the row.
        in_sample: From the model that answers, which was fitted on every row.
        groups: Rows with one value here are related.
    """

    labels: NDArray[Any]
    out_of_fold: Scores
    in_sample: Scores
    groups: Labels | None = None

    @property
    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.labels, minlength=self.in_sample.shape[1])

    @property
    def accuracy(self) -> float:
        return float((self.out_of_fold.argmax(axis=1) == self.labels).mean())

    @property
    def membership_auc(self) -> float:
        """How often a row that was fitted on has a wider margin than one that was not."""
        return auc(margins(self.in_sample, self.labels), margins(self.out_of_fold, self.labels))


def auc(higher: Scores, lower: Scores) -> float:
    """How often one of the first lies above one of the second. A tie counts half."""
    lower = np.sort(lower)
    below = lower.searchsorted(higher, "left") + lower.searchsorted(higher, "right")
    return float(below.mean() / (2 * len(lower)))


def margins(scores: Scores, labels: Labels) -> Scores:
    """By how much each row's own label leads the best other one."""
    is_own = np.arange(scores.shape[1]) == labels[:, None]
    return np.asarray(scores[is_own] - np.where(is_own, -np.inf, scores).max(axis=1))


def fold_numbers(labels: Labels, seed: int, groups: NDArray[Any] | None = None) -> Labels:
    """Each class is spread evenly over the folds, and a group's rows share one."""
    groups = np.arange(len(labels)) if groups is None else groups
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(firsts)), labels[firsts]))
    return order.argsort()[group_of] % FOLDS


def widened(scores: Scores, columns: NDArray[Any], classes: int) -> Scores:
    """Scores for some classes as scores for all, in which no other class is ever the best."""
    wide = np.full((len(scores), classes), UNFITTED)
    wide[:, columns] = scores
    return wide


@contextmanager
def one_thread() -> Iterator[None]:
    """For torch and every other library, since a user's own estimator may use any."""
    with one_torch_thread(), threadpool_limits(1):
        yield
