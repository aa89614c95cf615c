"""What the report of one run shows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedthorn.reporting.charts import Line, chart
from fedthorn.reporting.samples import load_samples
from fedthorn.reporting.scoring import summarise
from fedthorn.reporting.sentences import run_headline
from fedthorn.runs.folder import Record, RunFolder
from fedthorn.strategies.core.verdicts import Status, client_order

MAX_CELLS = 60_000
CURVES = {
    "accuracy": "Accuracy",
    "attack_success": "Attack success",
    "class_recall": "Recall of the source class",
}


@dataclass(frozen=True)
class Cell:
    status: str
    text: str
    attacked: bool


@dataclass(frozen=True)
class ClientRow:
    client: str
    attacker: bool
    cells: Sequence[Cell | None]
    excluded: int
    turns: int


def curve(label: str, runs: Sequence[Sequence[Record]], key: str) -> Line:
    by_round = defaultdict(list)
    for records in runs:
        for record in records:
            if record[key] is not None:
                by_round[record["round"]].append(record[key])
    rounds = sorted(by_round)
    return Line(label, rounds, [by_round[round_] for round_ in rounds])


def verdict_map(records: Sequence[Record], attackers: Sequence[str]) -> dict[str, Any]:
    """A row for each client and a column for each round, or for the latest ones of a huge run."""
    turns: dict[str, dict[int, Cell]] = defaultdict(dict)
    for record in records:
        for verdict in record["clients"]:
            client = verdict["client"]
            text = f"Round {record['round']}, client {client}: {verdict['status']}. "
            attacked = client in record.get("attackers", ())
            turns[client][record["round"]] = Cell(
                verdict["status"], text + verdict["reason"], attacked
            )
    rounds = [record["round"] for record in records][-max(1, MAX_CELLS // max(1, len(turns))) :]
    rows = [
        ClientRow(
            client,
            client in attackers,
            [cells.get(round_) for round_ in rounds],
            sum(not Status(cell.status).counted for cell in cells.values()),
            len(cells),
        )
        for client, cells in turns.items()
    ]
    rows.sort(key=lambda row: (not row.attacker, client_order(row.client)))
    seen = {cell.status for cells in turns.values() for cell in cells.values()}
    return {
        "rounds": rounds,
        "rows": rows,
        "statuses": [status for status in Status if status in seen],
        "shortened": len(rounds) < len(records),
    }


def run_page(folder: RunFolder) -> dict[str, Any]:
    config, records = folder.config(), folder.records()
    summary = folder.summary() | summarise(records)
    charts = [
        chart(title, "round", [curve(title, [records], key)]) for key, title in CURVES.items()
    ]
    gates = [{"round": record["round"], **record["gate"]} for record in records if "gate" in record]
    notes = Counter(note for record in records for note in record["notes"])
    if gates:
        scores = curve("gate score", [gates], "score")
        charts.append(chart("Gate score", "round", [scores], gates[0]["threshold"]))
    return {
        "title": f"{config.defense} on {config.dataset}",
        "headline": run_headline(config, summary, records),
        "summary": summary,
        "config": config.to_dict(),
        "charts": list(filter(None, charts)),
        "map": verdict_map(records, summary.get("attackers", ())),
        "notes": notes,
        "alarms": [gate for gate in gates if gate["alarm"]],
        "samples": load_samples(folder.path),
    }
