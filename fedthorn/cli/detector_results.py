"""What `fedthorn detector train` and `evaluate` print. The tables are Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import typer

from fedthorn.detectors.gate.storage import Detector, load_detector
from fedthorn.detectors.gate.training.classifiers import CLASSIFIERS
from fedthorn.detectors.gate.training.evaluation import (
    Figures,
    by_condition,
    figures,
    gate_scores,
    importance,
)
from fedthorn.detectors.gate.training.fitting import Split, Trainer, train_best
from fedthorn.detectors.gate.training.tables import FILES, Table
from fedthorn.errors import InputError, printable, unknown

TOP_FEATURES = 8


def train_and_save(
    collections: Sequence[Path],
    out: Path,
    features: str,
    classifiers: str,
    false_alarms: float,
    seed: int,
) -> None:
    if features not in FILES:
        raise unknown("feature set", features, FILES)
    table = Table.read(collections, features)
    aucs = []

    def tell(name: str, auc: float) -> None:
        aucs.append(auc)
        typer.echo(f"{name}: AUC {auc:.3f} over the rounds of held-out runs")

    names = _choose("classifier", classifiers, list(CLASSIFIERS))
    detector = train_best(table, names, false_alarms, seed, tell)
    out.parent.mkdir(parents=True, exist_ok=True)
    detector.save(out)
    typer.echo(f"Saved {detector.classifier}, with threshold {detector.threshold:.3f}, to {out}")
    if max(aucs) < 0.7:
        typer.echo("It is little better than guessing on runs it has not seen. Do not rely on it.")


def print_held_out(source: str, collections: Sequence[Path], seed: int) -> None:
    detector = load_detector(source)
    table = Table.read(collections, detector.features)
    trained_on = detector.training.get("runs")
    if seen := [run for run in table.runs if isinstance(trained_on, list) and run in trained_on]:
        raise InputError(
            f"The detector was trained on {len(seen)} of these runs, such as {seen[0]}, so its "
            "figures would flatter it. Collect runs with other seeds, or leave out --detector "
            "to cross-validate."
        )
    scores = gate_scores(detector, table)
    labelled = {"true": table, "shuffled (control)": table.with_shuffled_labels(seed)}
    _print_table(
        f"{detector.classifier} on {detector.features}, threshold {detector.threshold:.3f}",
        (
            {"labels": name, **figures(t.rounds(scores), detector.threshold)}
            for name, t in labelled.items()
        ),
    )
    views = {"By kind of run, with 95% intervals over runs": table}
    if table.has_reference:
        views["The same runs, judged without their reference examples"] = table.without_reference()
    for title, view in views.items():
        _print_table(title, ({"kind": k, **row} for k, row in by_condition(detector, view).items()))
    _print_importance(detector, table, seed)


def print_cross_validation(
    collections: Sequence[Path], features: str, classifiers: str, shuffles: int, seed: int
) -> None:
    feature_sets = _choose("feature set", features, list(FILES))
    names = _choose("classifier", classifiers, list(CLASSIFIERS))
    for table in [Table.read(collections, name) for name in feature_sets]:
        splits: list[Split] = ["run"] if table.features == "paper-pooled" else ["run", "round"]
        controls = [table.with_shuffled_labels(seed + repeat) for repeat in range(shuffles)]
        rows: list[dict[str, object]] = []
        for split in splits:
            for name in names:
                control = [
                    _cross_validate(Trainer(t, name, seed, split))["accuracy"] for t in controls
                ]
                rows.append(
                    {"split_by": split, "classifier": name}
                    | _cross_validate(Trainer(table, name, seed, split))
                    | {"shuffled_accuracy": fmean(accuracy or 0 for accuracy in control)}
                )
        _print_table(f"{table.features} features of {len(table.runs)} runs", rows)
        forest = Trainer(table, "random-forest", seed)
        fitted = forest.fit_pipeline(np.arange(len(table.frame)))["classify"]
        ranked = sorted(zip(fitted.feature_importances_, table.names, strict=True), reverse=True)
        _print_table(
            "Feature importance in a random forest",
            ({"feature": name, "importance": value} for value, name in ranked[:TOP_FEATURES]),
        )


def _choose(kind: str, given: str, choices: list[str]) -> list[str]:
    names = choices if given == "all" else [name.strip().lower() for name in given.split(",")]
    for name in names:
        if name not in choices:
            raise unknown(kind, name, choices)
    return names


def _cross_validate(trainer: Trainer) -> Figures:
    return figures(trainer.table.rounds(trainer.held_out_scores()), threshold=0.5)


def _print_importance(detector: Detector, table: Table, seed: int) -> None:
    ranked = list(importance(detector, table, seed).items())[:TOP_FEATURES]
    _print_table("Feature importance", ({"feature": n, "auc_lost": lost} for n, lost in ranked))


def _print_table(title: str, rows: Iterable[Mapping[str, object]]) -> None:
    if not (rows := list(rows)):
        return
    lines = [[key.replace("_", " ") for key in rows[0]], *([*map(_cell, r.values())] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    typer.echo(f"{title}\n")
    for line in lines:
        typer.echo(f"| {' | '.join(map(str.ljust, line, widths))} |")
    typer.echo()


def _cell(value: object) -> str:
    return (
        "-" if value is None else f"{value:.3f}" if isinstance(value, float) else printable(value)
    )
