"""How well the gate's score in the last round tells a comparison's attacked runs from clean ones.

python benchmarks/highest_scores.py runs/gate-reference
"""

import sys
from pathlib import Path

from sklearn.metrics import roc_auc_score

from fedthorn.runs.folder import RunFolder


def main(folder: Path) -> None:
    runs = [run for run in map(RunFolder, sorted(folder.iterdir())) if run.holds_run]
    last = [run.records()[-1] for run in runs]
    for run, record in zip(runs, last, strict=True):
        print(f"{run.path.name}: {record['gate']['score']:.3f}")
    attacked = [bool(record["attackers"]) for record in last]
    print(f"AUC {roc_auc_score(attacked, [record['gate']['score'] for record in last]):.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
