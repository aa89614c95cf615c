"""Measuring the global model on the server's test set."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.data.examples import Examples
from fedthorn.errors import DIVERGED, RunError
from fedthorn.models.learner import Learner
from fedthorn.runs.figures import OF_EACH_OUTPUT

UNMEASURED = dict.fromkeys(
    (
        "accuracy",
        "attack_success",
        "class_recall",
        "balanced_accuracy",
        "auc",
        *("mae", "r2", "baseline_mae"),
        *("average_precision", "average_precisions", "f1", "baseline_average_precision"),
        "recalls",
        "majority_share",
        "odd_site_accuracy",
    )
)


@dataclass(frozen=True)
class Evaluator:
    """`odd_test` is the test set as the odd site would see it, where that site's inputs differ."""

    learner: Learner
    test: Examples
    probe: Examples | None
    source_class: int | str
    odd_test: Examples | None = None

    def measure(self) -> dict[str, Any]:
        """A figure that the learner's target does not have is None."""
        learner, test = self.learner, self.test
        figures = learner.target.metrics(
            lambda: _finite(learner.logits(test)), test.labels, self.source_class
        )
        if "accuracy" not in figures:
            figures["accuracy"] = self._mean(learner.target.credit, test)
        if self.probe:
            figures["attack_success"] = self._mean(learner.target.success, self.probe)
        if self.odd_test:
            odd = replace(self, test=self.odd_test, probe=None, odd_test=None).measure()
            figures["odd_site_accuracy"] = odd[learner.target.headline]
        return UNMEASURED | figures

    def _mean(self, of_batch: Callable[..., Tensor], data: Examples) -> float:
        each = self.learner.map_batches(partial(of_batch, self.learner), data)
        return float(_finite(each).mean(dtype=float))

    def check_sound(self) -> None:
        count = min(32, self.learner.prediction_batch, len(self.test))
        _finite(self.learner.logits(self.test.take(np.arange(count))))


def _finite(outputs: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(outputs).all():
        raise RunError(
            f"{DIVERGED}: the new model's outputs are not finite, so the last good one "
            "is kept. Lower learning-rate, or use a defense if there is an attack."
        )
    return outputs


def as_metrics(figures: dict[str, Any]) -> dict[str, Any]:
    """For a Flower record, which cannot hold None: an output without a figure gets -1."""
    lists = {key: [-1.0 if v is None else v for v in figures[key] or ()] for key in OF_EACH_OUTPUT}
    return {key: value for key, value in figures.items() if value is not None} | lists
