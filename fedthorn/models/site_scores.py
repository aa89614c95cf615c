"""The few figures that a site tells of its held-out rows, for one model or for two side by side."""

from functools import cache, partial

import numpy as np

from fedthorn.data.examples import Examples, Rows
from fedthorn.data.personal import FEWEST
from fedthorn.models.learner import Learner
from fedthorn.runs.site_figures import COMPARED, compared_in

Figures = dict[str, float]

# In a reply, these name the half-width of a 95% interval, and lead the names of further figures.
MARGIN, ALONE, GAIN = "margin", "alone/", "gain/"
TOLD = (*COMPARED, "mae", "f1", "balanced_accuracy", "auc")
_MOST_BLOCKS = 50


class Answers:
    """What the learner's present weights answer to a test set, so that any part can be measured."""

    def __init__(self, learner: Learner, test: Examples) -> None:
        self.target, self.labels = learner.target, test.labels
        self._outputs = cache(partial(learner.logits, test))
        whole = self.target.metrics(self._outputs, self.labels, "all")
        credit = partial(self.target.credit, learner)
        self._credit = None if whole else learner.map_batches(credit, test)
        self.is_finite = bool(np.isfinite(self._outputs() if whole else self._credit).all())
        self.compared = compared_in(whole) or self.target.headline

    def figures(self, rows: Rows) -> Figures:
        if self._credit is not None:
            return {"accuracy": float(self._credit[rows].mean(dtype=float))}
        found = self.target.metrics(lambda: self._outputs()[rows], self.labels[rows], "all")
        return {name: float(found[name]) for name in TOLD if found.get(name) is not None}


def site_scores(
    federated: Answers, rows: Rows, groups: Rows, alone: Answers | None = None
) -> Figures:
    """Nothing, unless these `rows` are of enough `groups` of related rows to hide a single one."""
    if len(np.unique(groups)) < FEWEST:
        return {}
    scores = {"examples": len(rows)} | _shareable(federated, rows, groups)
    if alone is None or not alone.is_finite:
        return scores
    scores |= {ALONE + name: value for name, value in _shareable(alone, rows, groups).items()}
    if federated.compared in scores:
        scores |= _margins(federated, alone, rows, groups)
    return scores


def _shareable(answers: Answers, rows: Rows, groups: Rows) -> Figures:
    """A figure that weighs the classes alike would tell how the few rows of a small one fared."""
    figures = answers.figures(rows)
    classes = answers.target.class_numbers(answers.labels[rows])
    present = () if classes is None else np.unique(classes)
    is_small = (len(np.unique(groups[classes == one])) < FEWEST for one in present)
    return {"accuracy": figures["accuracy"]} if any(is_small) else figures


def _margins(federated: Answers, alone: Answers, rows: Rows, groups: Rows) -> Figures:
    """By the jackknife, which leaves out the same block of whole groups for both models.

    It finds no spread where all answers are right, or both models agree. So the variance gains
    that of two more groups, one on each side, as in Agresti's intervals for proportions.
    """
    from scipy.special import stdtrit

    distinct, numbers = np.unique(groups, return_inverse=True)
    blocks, name = min(len(distinct), _MOST_BLOCKS), federated.compared
    parts = [rows[numbers % blocks != block] for block in range(blocks)]
    ours, theirs = (
        np.array([answers.figures(part).get(name, np.nan) for part in parts])
        for answers in (federated, alone)
    )
    margins = {
        lead + MARGIN: stdtrit(blocks - 1, 0.975)
        * np.sqrt((blocks - 1) * values.var() + 2 / len(distinct) ** 2)
        for lead, values in {"": ours, ALONE: theirs, GAIN: ours - theirs}.items()
    }
    return {key: float(margin) for key, margin in margins.items() if np.isfinite(margin)}
