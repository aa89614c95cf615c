"""Training detectors. Scaling, SMOTE and the grid search see only a fold's training runs."""

import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import pandas
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import Pipeline
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from fedthorn.detectors.gate.storage import Detector, FeatureSet
from fedthorn.detectors.gate.training.classifiers import CLASSIFIERS
from fedthorn.detectors.gate.training.tables import Table
from fedthorn.errors import InputError
from fedthorn.strategies.numerics.arrays import Vector

Rows = NDArray[np.intp]
Split = Literal["run", "round"]

FOLDS = 5
SEARCH_FOLDS = 3
AUC_TIE = 2e-4


@dataclass(frozen=True)
class Trainer:
    """`split="round"` is the paper's way, which lets a classifier recognise a run it has seen."""

    table: Table
    classifier: str
    seed: int = 0
    split: Split = "run"

    def groups(self) -> NDArray[Any]:
        frame = self.table.frame
        if self.split == "round":
            return np.asarray(frame["run"] + "/" + frame["round"].astype(str))
        # Runs with one seed share their clients' data and first weights, so they stay together.
        seeds = self.table.describe("seed")
        return seeds if len(set(seeds)) >= 3 else np.asarray(frame["run"])

    def folds(self, rows: Rows, count: int) -> Iterator[tuple[Rows, Rows]]:
        """Positions in `rows`, to train on and to hold out."""
        labels, groups = self.table.labels[rows], self.groups()[rows]
        count = min(count, *(len(set(groups[labels == label])) for label in (0, 1)))
        if count >= 2:
            folding = StratifiedGroupKFold(count, shuffle=True, random_state=self.seed)
            yield from folding.split(rows, labels, groups)

    def fit_pipeline(self, rows: Rows) -> Pipeline:
        inputs, labels = self.table.rows()[rows], self.table.labels[rows]
        folds = [
            fold
            for fold in self.folds(rows, SEARCH_FOLDS)
            if all(len(set(labels[side])) == 2 for side in fold)
        ]
        fitted_on = [labels, *(labels[training] for training, _ in folds)]
        rarest = min(np.bincount(part, minlength=2).min() for part in fitted_on)
        smote = SMOTE(k_neighbors=min(5, rarest - 1), random_state=self.seed)
        classifier = CLASSIFIERS[self.classifier]
        grid = {f"classify__{option}": values for option, values in classifier.grid.items()}
        pipeline = Pipeline(
            [
                ("scale", StandardScaler()),
                ("balance", smote if rarest > 1 else "passthrough"),
                ("classify", classifier.make(self.seed)),
            ]
        )
        if not folds:
            return pipeline.fit(inputs, labels)
        search = GridSearchCV(
            pipeline,
            grid,
            scoring="roc_auc",
            cv=folds,
            refit=_first_of_the_best,
            error_score="raise",
        )
        return search.fit(inputs, labels).best_estimator_

    def export(self, pipeline: Pipeline, threshold: float = 0.5, **training: Any) -> Detector:
        table, classifier = self.table, CLASSIFIERS[self.classifier]
        chosen = {option: getattr(pipeline["classify"], option) for option in classifier.grid}
        return Detector(
            features=cast(FeatureSet, table.features),
            classifier=self.classifier,
            threshold=threshold,
            training={"options": chosen, **training},
            layers={} if table.features == "peer" else next(iter(table.runs.values()))["layers"],
            names=table.names,
            mean=pipeline["scale"].mean_.tolist(),
            scale=pipeline["scale"].scale_.tolist(),
            predictor=classifier.export(pipeline["classify"]),
        )

    def held_out_scores(self) -> Vector:
        """Each row's score from a detector that never saw the row's group."""
        everything, labels = np.arange(len(self.table.frame)), self.table.labels
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            folds = list(self.folds(everything, FOLDS))
        if not folds or any(len(set(labels[training])) < 2 for training, _ in folds):
            raise InputError(
                "Training needs at least two normal and two poisoned runs, so that some can be "
                "held out. Collect more, with other seeds."
            )
        scores = np.empty(len(everything))
        for training, held_out in folds:
            detector = self.export(self.fit_pipeline(training))
            scores[held_out] = detector.scores(self.table.rows()[held_out])
        return scores


def _first_of_the_best(results: dict[str, Any]) -> int:
    """Grids start with their simplest setting, which carries over best to other models."""
    aucs = results["mean_test_score"]
    return int(np.argmax(aucs >= aucs.max() - AUC_TIE))


def train_best(
    table: Table,
    classifiers: Sequence[str],
    false_alarms: float,
    seed: int,
    tell: Callable[[str, float], object],
) -> Detector:
    """Keep the classifier with the best AUC over held-out rounds, and fit it to all runs."""
    held_out, aucs = {}, {}
    for name in classifiers:
        held_out[name] = Trainer(table, name, seed).held_out_scores()
        rounds = table.rounds(held_out[name])
        if rounds["poisoned"].all():
            raise InputError("The collection has no clean round. Add runs with attack=none.")
        aucs[name] = float(roc_auc_score(rounds["poisoned"], rounds["score"]))
        tell(name, aucs[name])
    best = max(classifiers, key=aucs.__getitem__)
    trainer = Trainer(table, best, seed)
    pipeline = trainer.fit_pipeline(np.arange(len(table.frame)))
    # The folds may choose softer options than the final fit, so its own scores must pass too.
    own = trainer.export(pipeline).scores(table.rows())
    # The detector may be used with reference examples or without.
    views = [table, table.without_reference()] if table.has_reference else [table]
    return trainer.export(
        pipeline,
        max(_threshold(t, scores, false_alarms) for t in views for scores in (held_out[best], own)),
        held_out_auc=aucs,
        false_alarms=false_alarms,
        seeds=sorted({run["seed"] for run in table.runs.values()}),
        conditions=dict(Counter(run["condition"] for run in table.runs.values())),
        runs=list(table.runs),
    )


def _threshold(table: Table, scores: Vector, false_alarms: float) -> float:
    """The lowest that every kind of clean run passes, so that easy ones cannot dilute the hard."""

    def clean_rounds(threshold: float) -> pandas.DataFrame:
        return table.rounds(table.at_gate(scores, threshold)).query("poisoned == 0")

    def passes(threshold: float) -> bool:
        clean = clean_rounds(threshold)
        return bool(
            (clean["score"] > threshold).groupby(clean["condition"]).mean().max() <= false_alarms
        )

    candidates = sorted(clean_rounds(1)["score"])
    return float(candidates[bisect_left(candidates, True, key=passes)])
