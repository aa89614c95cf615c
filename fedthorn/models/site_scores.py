"""The few figures that a site tells of its held-out rows, for one model or for two side by side."""

from functools import cache, partial

import numpy as np

from fedthorn.data.examples import Examples, Rows
from fedthorn.data.personal import FEWEST
from fedthorn.models.learner import Learner

Figures = dict[str, float]

# In a reply, these name the half-width of a 95% interval, and lead the names of further figures.
MARGIN, ALONE, GAIN = "margin", "alone/", "gain/"
TOLD = ("accuracy", "balanced_accuracy", "auc", "average_precision", "f1", "r2", "mae")
_MOST_BLOCKS = 50


class Answers:
    """What the learner's present weights answer to a test set, so that any part can be measured."""

    def __init__(self, learner: Learner, test: Examples) -> None:
        self.target, self.labels = learner.target, test.labels
        self._outputs = cache(partial(learner.logits, test))
        whole = self.target.metrics(self._outputs, self.labels, "all")
        credit = partial(self.target.credit, learner)
        self._credit = None if whole else learner.map_batches(credit, test)
        found = self._outputs() if self._credit is None else self._credit
        self.is_finite = bool(np.isfinite(found).all())

    def figures(self, rows: Rows) -> Figures:
        if self._credit is not None:
            return {"accuracy": float(self._credit[rows].mean(dtype=float))}
        found = self.target.metrics(lambda: self._outputs()[rows], self.labels[rows], "all")
        return {name: float(found[name]) for name in TOLD if found.get(name) is not None}


def site_scores(
    federated: Answers, rows: Rows, groups: Rows, alone: Answers | None = None
) -> Figures:
    """Nothing, unless these `rows` are of enough `groups` of related rows to hide a single one."""
    if (count := len(np.unique(groups))) < FEWEST:
        return {}
    classes, name = (
        federated.target.class_numbers(federated.labels[rows]),
        federated.target.headline,
    )
    present = () if classes is None else np.unique(classes)
    fewest = min((len(np.unique(groups[classes == one])) for one in present), default=count)
    # A figure that weighs the classes alike would tell how the few rows of a small one fared.
    told = TOLD if fewest >= FEWEST else ("accuracy",)
    scores: Figures = {"examples": len(rows)}
    has_baseline = alone is not None and alone.is_finite
    for lead, answers in {"": federated, ALONE: alone if has_baseline else None}.items():
        figures = answers.figures(rows) if answers else {}
        scores |= {lead + key: figures[key] for key in told if key in figures}
    if alone and ALONE + name in scores:
        weighed = len(present) * fewest if name == "balanced_accuracy" else count
        scores |= _margins(federated, alone, rows, groups, weighed)
    return scores


def _margins(federated: Answers, alone: Answers, rows: Rows, groups: Rows, count: int) -> Figures:
    """By the jackknife, which leaves out the same block of whole groups for both models.

    It finds no spread where all answers are right, or both models agree. So the variance gains
    that of two more groups, as in Agresti's intervals, among the `count` that the figure rests on.
    """
    from scipy.special import stdtrit

    distinct, numbers = np.unique(groups, return_inverse=True)
    blocks, name = min(len(distinct), _MOST_BLOCKS), federated.target.headline
    parts = [rows[numbers % blocks != block] for block in range(blocks)]
    ours, theirs = (
        np.array([answers.figures(part).get(name, np.nan) for part in parts])
        for answers in (federated, alone)
    )
    quantile = stdtrit(min(blocks, count) - 1, 0.975)
    margins = {
        lead + MARGIN: quantile * np.sqrt((blocks - 1) * values.var() + 2 / count**2)
        for lead, values in {"": ours, ALONE: theirs, GAIN: ours - theirs}.items()
    }
    return {key: float(margin) for key, margin in margins.items() if np.isfinite(margin)}
