"""One of several classes as the target. The model gives a score for each."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.examples import Labels
from fedthorn.data.targets import checks
from fedthorn.data.targets import labels as spelling
from fedthorn.data.targets.target import Labelled, Scored, Scorer, cross_entropy, is_right

if TYPE_CHECKING:
    from torch import Tensor


class Classification(Scored):
    name = "class"
    has_classes = True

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

    def loss_of(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn import functional

        return functional.cross_entropy(outputs, labels, reduction="none")

    def loss(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        return cross_entropy(model.forward(inputs), labels)

    def credit(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        return is_right(model.forward(inputs), labels)

    def likelihood(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        return model.forward(inputs).softmax(dim=1).gather(1, labels[:, None])

    def decode(self, outputs: "Tensor", names: Sequence[str]) -> dict[str, list[Any]]:
        return {
            "label": [names[number] for number in outputs.argmax(dim=1).tolist()],
            "confidence": outputs.softmax(dim=1).amax(dim=1).tolist(),
        }

    def probabilities(self, outputs: "Tensor", names: Sequence[str]) -> dict[str, list[Any]]:
        columns = (f"probability_{name}" for name in names)
        return dict(zip(columns, outputs.softmax(dim=1).T.tolist(), strict=True))

    def metrics(
        self, outputs: Callable[[], NDArray[np.float32]], labels: Labels, source: int | str
    ) -> dict[str, Any]:
        """`class_recall` is the `source` class's. A class that the test set lacks has no recall."""
        logits = outputs()
        counts = np.bincount(labels, minlength=logits.shape[1])
        hits = np.bincount(labels[logits.argmax(axis=1) == labels], minlength=len(counts))
        recalls = [float(h / n) if n else None for h, n in zip(hits, counts, strict=True)]
        return {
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
