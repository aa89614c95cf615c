"""From a model's outputs to the columns of a prediction. An exported predict.py holds a copy.

A `log_prior` takes class weights out again, and is all zeros without them. `thresholds` pair the
position of a class or label with the probability from which it is flagged.
"""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Columns = dict[str, list[Any]]
Thresholds = Sequence[tuple[int, float]]


def class_answers(
    outputs: "Tensor", names: Sequence[str], log_prior: Sequence[float], thresholds: Thresholds
) -> Columns:
    """The class that is most times above its threshold, or else the best of those without one."""
    chances, chosen = _with_prior(outputs, log_prior).softmax(dim=1), outputs.argmax(dim=1)
    if thresholds:
        limits, others = outputs.new_tensor(thresholds), outputs.clone()
        classes = limits[:, 0].long()
        others[:, classes] = -float("inf")
        times, best = (chances[:, classes] / limits[:, 1]).max(dim=1)
        is_flagged = (times >= 1) | others.isneginf().all(dim=1)
        chosen = classes[best].where(is_flagged, others.argmax(dim=1))
    return {
        "label": [names[number] for number in chosen.tolist()],
        "confidence": chances.gather(1, chosen[:, None])[:, 0].tolist(),
    }


def label_answers(
    outputs: "Tensor", names: Sequence[str], log_prior: Sequence[float], thresholds: Thresholds
) -> Columns:
    """The confidence is that of the least sure label, be it given or withheld."""
    logits, chosen = _with_prior(outputs, log_prior), outputs > 0
    for label, threshold in thresholds:
        chosen[:, label] = logits[:, label].sigmoid() >= threshold
    return {
        "label": ["|".join(compress(names, row)) for row in chosen.tolist()],
        "confidence": logits.where(chosen, -logits).amin(dim=1).sigmoid().tolist(),
    }


def number_answers(
    outputs: "Tensor", names: Sequence[str], centre: float, spread: float
) -> Columns:
    return {"value": (outputs[:, 0].double() * spread + centre).tolist()}


def class_chances(outputs: "Tensor", names: Sequence[str], log_prior: Sequence[float]) -> Columns:
    return _named(_with_prior(outputs, log_prior).softmax(dim=1), names)


def label_chances(outputs: "Tensor", names: Sequence[str], log_prior: Sequence[float]) -> Columns:
    return _named(_with_prior(outputs, log_prior).sigmoid(), names)


def _with_prior(outputs: "Tensor", log_prior: Sequence[float]) -> "Tensor":
    return outputs + outputs.new_tensor(log_prior) if any(log_prior) else outputs


def _named(chances: "Tensor", names: Sequence[str]) -> Columns:
    return dict(zip((f"probability_{name}" for name in names), chances.T.tolist(), strict=True))
