"""Signals under FedAvg, beside central scikit-learn models, for benchmarks/targets.md.

python -m benchmarks.signals OUT FILE.npz...

It goes on where it stopped. ucr_npz.py and examples/make_ecg.py write such files.
"""

import sys
from pathlib import Path

import pandas
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.svm import SVC

from fedthorn.cli.progress import display
from fedthorn.runs.folder import RunFolder
from fedthorn.tasks.federated_data import prepare
from fedthorn.workflows.compare import compare

SETTINGS = ["clients=4", "rounds=20", "evaluate-every=10", "reference=100", "source-class=all"]
_ATTACKED = ["attack=cba", "malicious-fraction=0.25", "poison-rate=0.8"]
PARTS = {
    "honest": ["defense=fedavg", "trigger=pulse,tone"],
    "attacked": ["defense=fedavg", *_ATTACKED, "trigger=pulse,tone,adaptive"],
}


def central(folder: RunFolder) -> dict[str, float]:
    """On all of the run's training rows, and its test set."""
    data = prepare(folder.config())
    inputs, labels = (
        data.everything.inputs.reshape(len(data.everything), -1),
        data.everything.labels,
    )
    train, test = data.rows.train, data.rows.test
    models = {"trees": ExtraTreesClassifier(300, random_state=0), "svm": SVC(C=10)}
    return {
        name: model.fit(inputs[train], labels[train]).score(inputs[test], labels[test])
        for name, model in models.items()
    }


def row(folder: RunFolder) -> dict[str, object]:
    config, summary = folder.config(), folder.summary()
    checked = summary.get("second_opinion", {})
    return {
        **{key: getattr(config, key) for key in ("attack", "trigger", "defense")},
        **{key: summary.get(key) for key in ("accuracy", "attack_success")},
        **{f"checked {key}": checked.get(key) for key in ("accuracy", "attack_success")},
        "best attack": checked.get("best_attack_success"),
    }


def main(out: Path, files: list[Path]) -> None:
    for file in files:
        runs = []
        for part, settings in PARTS.items():
            folder = (out / f"{file.stem}-{part}").resolve()
            compare([f"dataset={file}", *SETTINGS, *settings], folder, display)
            runs += [run for run in map(RunFolder, sorted(folder.iterdir())) if run.holds_run]
        print(file.stem, central(runs[0]))
        print(pandas.DataFrame(map(row, runs)).round(3).to_string(index=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [*map(Path, sys.argv[2:])])
