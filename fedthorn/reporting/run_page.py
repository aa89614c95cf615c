"""What the report of one run shows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedthorn.config.applicable import applicable
from fedthorn.reporting.audit_page import audit_page, repair_sentences
from fedthorn.reporting.cautions import cautions, class_name, lost_classes
from fedthorn.reporting.charts import Chart, Line, chart
from fedthorn.reporting.conclusion import Conclusion
from fedthorn.reporting.quality import MEASURES
from fedthorn.reporting.run_facts import COUNTED, EXCLUDED, RunFacts
from fedthorn.reporting.run_sections import conclusion_blocks, run_sections, simulation, title
from fedthorn.reporting.run_sentences import round_notes
from fedthorn.reporting.second_opinion import exposure_table
from fedthorn.runs.figures import APP_METRICS
from fedthorn.runs.formats import DamagedError, Record
from fedthorn.runs.local_paths import has_own_data
from fedthorn.runs.records import WHOLE_VERDICTS

STATUSES = (*COUNTED, "unused", *EXCLUDED)
MAX_METRIC_CHARTS = 24
MAX_CLASS_LINES = 50
MAX_NAMED_CLASSES = 7
MAX_CELLS = WHOLE_VERDICTS
CURVES = {
    "accuracy": "Accuracy",
    "attack_success": "Attack success",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "Area under the ROC curve",
    "class_recall": "Recall of the source class",
    "odd_site_accuracy": "Accuracy at the odd site",
}


class VerdictCell(NamedTuple):
    status: str
    text: str
    attacked: bool


@dataclass(frozen=True)
class ClientRow:
    client: str
    attacker: bool
    cells: Sequence[VerdictCell | None]
    excluded: int
    turns: int


def curve(label: str, runs: Sequence[Sequence[Mapping[Any, Any]]], key: str | int) -> Line:
    by_round = defaultdict(list)
    for records in runs:
        for record in records:
            if record.get(key) is not None:
                by_round[record["round"]].append(record[key])
    rounds = sorted(by_round)
    return Line(label, rounds, [by_round[round_] for round_ in rounds])


def verdict_map(
    records: Sequence[Record], attackers: Sequence[str], name: Callable[[str], str] = str
) -> dict[str, Any]:
    """A row for each client and a column for each round, or for the latest ones of a huge run."""
    tally = Counter((v["client"], v["status"]) for record in records for v in record["clients"])
    cells: dict[str, dict[int, VerdictCell]] = {client: {} for client, _ in tally}
    shown = records[-max(1, MAX_CELLS // max(1, len(cells))) :]
    for record in shown:
        attacking = set(record.get("attackers", ()))
        for verdict in record["clients"]:
            client, status = verdict["client"], verdict["status"]
            text = f"Round {record['round']}, client {client}: {status}. {verdict['reason']}"
            cells[client][record["round"]] = VerdictCell(status, text, client in attacking)
    rounds = [record["round"] for record in shown]
    rows = [
        ClientRow(
            name(client),
            client in attackers,
            [own.get(round_) for round_ in rounds],
            sum(tally[client, status] for status in EXCLUDED),
            sum(tally[client, status] for status in STATUSES),
        )
        for client, own in cells.items()
    ]
    rows.sort(key=lambda row: (not row.attacker, len(row.client), row.client))
    seen = {status for _, status in tally}
    return {
        "rounds": rounds,
        "rows": rows,
        "statuses": [status for status in STATUSES if status in seen],
        "shortened": len(rounds) < len(records),
    }


def run_page(run: RunFacts) -> dict[str, Any]:
    summary, settings, records, samples = run.summary, run.settings, run.records, []
    with suppress(DamagedError):  # it is among the damage, and the page does without
        samples = run.folder.samples()
    gates = [{"round": record["round"], **record["gate"]} for record in records if "gate" in record]
    usual = {} if run.is_own_app else CURVES
    curves = {
        key: chart(name, "round", [curve(name, [records], key)]) for key, name in usual.items()
    }
    of_attack = [curves.pop(key, None) for key in ("attack_success", "class_recall")]
    has_trigger, conclusion = summary["attack_success"] is not None, Conclusion.of(run)
    return {
        "title": title(run),
        "run": run,
        "conclusion": conclusion,
        "reasons": conclusion_blocks(conclusion),
        "sections": run_sections(run, conclusion),
        "simulation": simulation(run),
        "attack_charts": of_attack,
        "charts": [
            *curves.values(),
            *(
                chart(name, "round", [curve(name, [records], key)], shares=key not in ("mae", "r2"))
                for key, (name, _, _) in MEASURES.items()
                if key not in CURVES
            ),
            _recall_chart(summary, records),
            _gate_chart(gates),
            *_metric_charts(records),
        ],
        "exposure": exposure_table(summary),
        "audit": run.audit and audit_page(run.audit) | {"cautions": [], "commands": {}},
        "repair": repair_sentences(summary["repair"]) if "repair" in summary else None,
        "config": settings
        if run.is_own_app
        else applicable(settings, run.kind, has_trigger=has_trigger),
        "source": _class_of("source", settings, summary),
        "target": _class_of("target", settings, summary),
        "map": verdict_map(records, run.attackers, run.name),
        "alarms": [gate for gate in gates if gate["alarm"]],
        "samples": samples,
        "has_private_samples": has_own_data(settings) and has_trigger,
    }


def run_warnings(summary: Record, records: Sequence[Record]) -> list[str]:
    return [*cautions(summary), *round_notes(records)]


def _class_of(role: str, settings: Record, summary: Record) -> str:
    return settings.get(f"{role}-label") or class_name(summary, settings.get(f"{role}-class", ""))


def _recall_chart(summary: Record, records: Sequence[Record]) -> Chart | None:
    """A few classes are all named. Of many, only those that are being lost stand out."""
    rows = [{"round": r["round"]} | dict(enumerate(r.get("recalls") or ())) for r in records]
    latest = summary["recalls"] or []
    lost = [found.position for found in lost_classes(summary, records)]
    worst_first = sorted(range(len(latest)), key=lambda at: (at not in lost, latest[at] or 0))
    named = range(len(latest)) if len(latest) <= MAX_NAMED_CLASSES else lost or worst_first[:1]
    labels = {
        at: f"class {class_name(summary, at)}{', being lost' * (at in lost)}"
        for at in named[:MAX_NAMED_CLASSES]
    }
    shown = dict.fromkeys([*labels, *worst_first[:MAX_CLASS_LINES]])
    lines = [curve(labels.get(at, ""), [rows], at) for at in shown]
    return chart("Recall of each class", "round", lines)


def _gate_chart(gates: Sequence[Record]) -> Chart | None:
    lines = [curve(key, [gates], key) for key in ("score", "threshold")]
    return chart("Gate score", "round", lines) if lines[0].points else None


def _metric_charts(records: Sequence[Record]) -> list[Chart | None]:
    """A chart for each metric of a user's own app, with a line for each side that measured it."""
    points: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for key, source in APP_METRICS.items():
        for record in records:
            for name, value in record.get(key, {}).items():
                if not isinstance(value, list):
                    points[name][source].append({"round": record["round"], "value": value})
    return [
        chart(name, "round", [curve(s, [rows], "value") for s, rows in found.items()], shares=False)
        for name, found in list(points.items())[:MAX_METRIC_CHARTS]
    ]
