"""The figures of docs/tables.md: python benchmarks/adult.py data/adult.csv OUT [SEED [PARTITION]]

adult_csv.py writes the data. Started again, this keeps finished runs.
"""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pandas
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from fedthorn.reporting.comparison import stored_runs
from fedthorn.runs.folder import RunFolder

PARTITIONS = "iid,column(name=occupation)"


def central(path: Path, seed: int) -> dict[str, float]:
    """scikit-learn alone, with all rows in one place."""
    table = pandas.read_csv(path)
    labels, numbers = table.pop("income") == ">50K", table.select_dtypes("number").columns
    table[numbers] = StandardScaler().fit_transform(table[numbers])
    train, test, known, wanted = train_test_split(
        pandas.get_dummies(table), labels, test_size=0.2, stratify=labels, random_state=seed
    )
    model = MLPClassifier(early_stopping=True, random_state=seed).fit(train, known)
    return {
        "accuracy": model.score(test, wanted),
        "balanced": balanced_accuracy_score(wanted, model.predict(test)),
        "auc": roc_auc_score(wanted, model.predict_proba(test)[:, 1]),
    }


def row(folder: RunFolder) -> dict[str, object]:
    config, summary, records = folder.config().to_dict(), folder.summary(), folder.records()
    honest = (c for r in records for c in r["clients"] if c["client"] not in r["attackers"])
    return {
        **{key: config[key] for key in ("seed", "partition", "attack", "defense")},
        "accuracy": summary["accuracy_last5"],
        "balanced": summary["balanced_accuracy_last5"],
        "auc": summary["auc_last5"],
        "success": summary["attack_success_last5"],
        "peak after 10": max(record["attack_success"] for record in records[10:]),
        "honest rejected": fmean(client["status"] == "rejected" for client in honest),
    }


def main(data: str, out: str, seed: str = "4", partitions: str = PARTITIONS) -> None:
    settings = [f"dataset={data}", "label-column=income", "rounds=20", f"seed={seed}"]
    settings += ["trigger=columns", "attack=none,cba", "defense=fedavg,thorn"]
    compare = [sys.executable, "-m", "fedthorn", "compare", *settings, f"partition={partitions}"]
    subprocess.run([*compare, "--out", out], check=True)
    table = pandas.DataFrame(map(row, stored_runs(Path(out))))
    print(table.sort_values(list(table.columns[:4])).round(3).to_string(index=False))
    print(
        "Central:", {key: round(value, 3) for key, value in central(Path(data), int(seed)).items()}
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
