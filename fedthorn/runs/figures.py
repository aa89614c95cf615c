"""Figures from a run's records. This is the only place where verdicts meet the true roles."""

from collections.abc import Collection, Iterable, Sequence
from statistics import fmean

from fedthorn.runs.formats import Record

JUDGED = ("accepted", "pardoned", "rejected")
# Where a record keeps the metrics of a user's own app, and who measured them.
APP_METRICS = {
    "server_metrics": "the server",
    "evaluate_metrics": "clients' evaluation",
    "train_metrics": "clients' training",
}


def summarise(records: Sequence[Record]) -> Record:
    evaluated = [record for record in records if record.get("accuracy") is not None]
    figures: Record = {"rounds": len(records)}
    for key in ("accuracy", "attack_success", "class_recall", "balanced_accuracy", "auc"):
        values = [record[key] for record in evaluated if record.get(key) is not None]
        figures[key] = values[-1] if values else None
        figures[f"{key}_last5"] = fmean(values[-5:]) if values else None
    for key in ("recalls", "majority_share", "odd_site_accuracy"):
        figures[key] = evaluated[-1].get(key) if evaluated else None
    figures["knowledge"] = next(
        (r["knowledge"] for r in reversed(records) if "knowledge" in r), None
    )
    for key in filter(lambda key: any(key in record for record in records), APP_METRICS):
        figures[key] = next(record[key] for record in reversed(records) if key in record)
    # Before the attack starts, a barely trained model can give the target label by chance.
    start = next((record["round"] for record in records if record.get("attackers")), 1)
    since = (record.get("attack_success") for record in evaluated if record["round"] >= start)
    successes = [success for success in since if success is not None]
    figures["attack_success_peak"] = max(successes, default=None)
    figures["seconds"] = round(sum(record["seconds"] for record in records), 1)
    return figures | detection(records)


def detection(records: Iterable[Record]) -> Record:
    """Precision and recall of rejections, over every turn on which a client was judged.

    A turn is an attacker's only if it attacked in that round. With nothing to count, None.
    """
    caught = rejected = attacks = 0
    for record in records:
        attacking: Collection[str] | None = record.get("attackers")
        if attacking is None:
            continue
        for client in record["clients"]:
            if client["status"] in JUDGED:
                is_rejected, is_attack = (
                    client["status"] == "rejected",
                    client["client"] in attacking,
                )
                caught += is_rejected and is_attack
                rejected += is_rejected
                attacks += is_attack
    return {
        "detection_precision": caught / rejected if rejected else None,
        "detection_recall": caught / attacks if attacks else None,
    }


def overall_score(run: Record, control: Record) -> float | None:
    """The paper's OPS: the relative gain in accuracy less the relative gain in attack success."""
    if run["attack_success"] is None or not control["attack_success"] or not control["accuracy"]:
        return None
    return float(
        run["accuracy"] / control["accuracy"] - run["attack_success"] / control["attack_success"]
    )
