"""One of several classes as the target. The model gives a score for each."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.examples import Labels
from fedthorn.data.targets import checks, decisions
from fedthorn.data.targets import labels as spelling
from fedthorn.data.targets.balance import WEIGHTING, Shares, Weighted, loss_terms
from fedthorn.data.targets.precision import average_precision
from fedthorn.data.targets.target import Decoding, Labelled, Scorer, cross_entropy, is_right

if TYPE_CHECKING:
    from torch import Tensor


class Classification(Weighted):
    name = "class"
    problem_type = "single_label_classification"
    has_classes = True

    @property
    def headline(self) -> str:
        return "balanced_accuracy" if self.rare() else "accuracy"

    def checked(self, where: str, found: Labelled) -> Labelled:
        """With one class for yes and one for no. No server can have a site tell measurements."""
        numbered = spelling.Numbered(*found[:3])
        checks.check_not_people(where, numbered.uses())
        if not where:
            checks.check_not_measured(where, numbered.uses())
        merged = checks.merge_synonyms(where or "This site", numbered)
        return Labelled(*merged, *found[3:])

    def check_names(self, names: Sequence[str], refusal: Exception) -> None:
        if len(names) < 2:
            raise refusal

    def even_share(self, outputs: int) -> float:
        return 1 / outputs

    def log_prior(self, outputs: int) -> tuple[float, ...]:
        shares = self._padded(outputs)
        return tuple(np.log(np.where(shares > 0, shares / (shares.max() or 1), 1)).tolist())

    def _weights(self, outputs: int) -> Shares:
        """Their mean over the examples is 1, so that the learning rate keeps its meaning."""
        weights = np.exp(-WEIGHTING * np.array(self.log_prior(outputs)))
        return np.asarray(weights / np.average(weights, weights=self._padded(outputs)))

    def loss_of(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn import functional

        if not self.shares:
            return functional.cross_entropy(outputs, labels, reduction="none")
        offsets, weights = loss_terms(self, outputs.shape[1], outputs.device)
        return functional.cross_entropy(outputs + offsets, labels, weights, reduction="none")

    def loss(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        if self.shares:
            return super().loss(model, inputs, labels)
        return cross_entropy(model.forward(inputs), labels)

    def credit(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        return is_right(model.forward(inputs), labels)

    def likelihood(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        return model.forward(inputs).softmax(dim=1).gather(1, labels[:, None])

    def decoding(self, outputs: int) -> Decoding:
        facts = {"log_prior": self.log_prior(outputs), "thresholds": self.thresholds}
        return Decoding(decisions.class_answers, facts)

    def probabilities(self, outputs: "Tensor", names: Sequence[str]) -> dict[str, list[Any]]:
        return decisions.class_chances(outputs, names, self.log_prior(len(names)))

    def rankings(
        self, outputs: NDArray[Any], labels: Labels, at: int
    ) -> tuple[Shares, NDArray[np.bool_], NDArray[np.bool_]]:
        logits = outputs + np.array(self.log_prior(outputs.shape[1]))
        odds = logits[:, at] - np.logaddexp.reduce(np.delete(logits, at, axis=1), axis=1)
        return odds, labels == at, outputs.argmax(axis=1) == at

    def metrics(
        self, outputs: Callable[[], NDArray[np.float32]], labels: Labels, source: int | str
    ) -> dict[str, Any]:
        """`class_recall` is the `source` class's. A class that the test set lacks has no recall."""
        logits = outputs()
        counts = np.bincount(labels, minlength=logits.shape[1])
        hits = np.bincount(labels[logits.argmax(axis=1) == labels], minlength=len(counts))
        recalls = [float(h / n) if n else None for h, n in zip(hits, counts, strict=True)]
        rare = (at for at in self.rare(labels) if counts[at])
        precisions = [average_precision(*self.rankings(logits, labels, at)[:2]) for at in rare]
        of_rare = {"average_precision": fmean(filter(None, precisions))} if precisions else {}
        return of_rare | {
            "accuracy": float(hits.sum() / counts.sum()),
            "class_recall": dict[int | str, Any](enumerate(recalls)).get(source),
            "balanced_accuracy": fmean(recall for recall in recalls if recall is not None),
            "auc": mean_auc(logits, labels),
            "recalls": recalls,
            "majority_share": float(counts.max() / counts.sum()),
        }

    def class_numbers(self, labels: Labels) -> Labels:
        return labels


class DoubtedClasses(Classification):
    """What `target=auto` reads: classes, unless the labels may be meant as another target."""

    def checked(self, where: str, found: Labelled) -> Labelled:
        checks.check_classes(where, spelling.Numbered(*found[:3]).uses())
        return super().checked(where, found)


def mean_auc(logits: NDArray[np.float32], labels: NDArray[np.int64]) -> float | None:
    """The area under the ROC curve of each class against the rest, averaged. A tie counts half."""
    if len(present := np.flatnonzero(np.bincount(labels))) < 2:
        return None
    scores = logits.astype(np.float64)
    scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
    areas = []
    for label in present:
        own, rest = np.sort(scores[labels == label, label]), np.sort(scores[labels != label, label])
        beaten = np.searchsorted(rest, own, "left") + np.searchsorted(rest, own, "right")
        areas.append(beaten.mean() / (2 * len(rest)))
    return fmean(areas)
