"""Figures from a run's records. This is the only place where verdicts meet the true roles."""

from collections import deque
from collections.abc import Collection, Iterable
from statistics import fmean

from fedthorn.runs.formats import Record

JUDGED = ("accepted", "pardoned", "rejected")
# Where a record keeps the metrics of a user's own app, and who measured them.
APP_METRICS = {
    "server_metrics": "the server",
    "evaluate_metrics": "clients' evaluation",
    "train_metrics": "clients' training",
}
FIGURE_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "r2": "R²",
    "average_precision": "average precision",
    "mae": "mean absolute error",
    "f1": "F1",
    "attack_success": "attack success",
}
# Lists, with a figure for each class or label.
OF_EACH_OUTPUT = ("recalls", "average_precisions")
_HEADLINES = ("accuracy", "r2", "average_precision")
_CURVES = (*FIGURE_NAMES, "class_recall", "auc")
_OF_LAST_EVALUATION = (
    *OF_EACH_OUTPUT,
    *("majority_share", "baseline_mae", "baseline_average_precision", "odd_site_accuracy"),
)


def headline(figures: Record) -> str | None:
    """The key of the one figure that says how good a model is, if a round or a run has it.

    Classes have an average precision only if one is rare. Accuracy would then reward its loss.
    """
    if None not in (figures.get("balanced_accuracy"), figures.get("average_precision")):
        return "balanced_accuracy"
    return next((key for key in _HEADLINES if figures.get(key) is not None), None)


def lowest(key: str | None) -> float:
    """What a wrecked model counts as. R² has no end of its own, and one run would swamp a mean."""
    return -1.0 if key == "r2" else 0.0


def quality(figures: Record) -> float | None:
    """The value of the `headline`, by which runs are compared."""
    return max(figures[key], lowest(key)) if (key := headline(figures)) else None


def shown(key: str, value: float) -> str:
    if key == "mae":  # in the user's units, so of any size
        return f"{value:,.0f}" if 1000 <= value < 1e15 else f"{value:.4g}"
    return f"{value:.1%}" if key.endswith(("accuracy", "attack_success")) else f"{value:.3f}"


class Figures:
    """A run's figures so far. It keeps no record, so a round costs the same in a run of any age."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.rounds, self._seconds = 0, 0.0
        self._recent = {key: deque[float](maxlen=5) for key in _CURVES}
        self._latest: Record = dict.fromkeys((*_OF_LAST_EVALUATION, "knowledge"))
        self._peak: float | None = None
        self._is_attacked = False
        self._caught = self._rejected = self._attacks = 0
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.rounds += 1
        self._seconds += record["seconds"]
        self._latest |= {key: record[key] for key in ("knowledge", *APP_METRICS) if key in record}
        # Before the attack starts, a barely trained model can give the target label by chance.
        if record.get("attackers") and not self._is_attacked:
            self._is_attacked, self._peak = True, None
        if headline(record) or record.get("mae") is not None:
            self._add_evaluation(record)
        if record.get("attackers") is not None:
            self._add_verdicts(record["clients"], set(record["attackers"]))

    def to_dict(self) -> Record:
        figures: Record = {"rounds": self.rounds}
        for key, values in self._recent.items():
            figures[key] = values[-1] if values else None
            figures[f"{key}_last5"] = fmean(values) if values else None
        figures |= self._latest
        return figures | {
            "attack_success_peak": self._peak,
            "seconds": round(self._seconds, 1),
            "detection_precision": self._caught / self._rejected if self._rejected else None,
            "detection_recall": self._caught / self._attacks if self._attacks else None,
        }

    def _add_evaluation(self, record: Record) -> None:
        for key, values in self._recent.items():
            if record.get(key) is not None:
                values.append(record[key])
        self._latest |= {key: record.get(key) for key in _OF_LAST_EVALUATION}
        if (success := record.get("attack_success")) is not None:
            self._peak = max(success, self._peak or 0.0)

    def _add_verdicts(self, verdicts: Iterable[Record], attacking: Collection[str]) -> None:
        """Only replies that were judged count, and as attacks only in rounds with an attack."""
        for verdict in verdicts:
            if verdict["status"] in JUDGED:
                is_rejected = verdict["status"] == "rejected"
                is_attack = verdict["client"] in attacking
                self._caught += is_rejected and is_attack
                self._rejected += is_rejected
                self._attacks += is_attack


def summarise(records: Iterable[Record]) -> Record:
    return Figures(records).to_dict()


def overall_score(run: Record, control: Record) -> float | None:
    """The paper's OPS: the relative gain in accuracy less the relative gain in attack success.

    A figure that can be negative has no relative gain.
    """
    if not (key := headline(control)) or lowest(key) or not control[key]:
        return None
    if run["attack_success"] is None or not control["attack_success"]:
        return None
    return float(run[key] / control[key] - run["attack_success"] / control["attack_success"])
