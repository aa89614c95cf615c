"""What happened in one run, in plain words."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fedthorn.reporting.cautions import counted, describe_lost, figure_of, listed, lost_classes
from fedthorn.reporting.run_facts import attackers_in
from fedthorn.runs.figures import FIGURE_NAMES, headline, shown
from fedthorn.runs.formats import Record

KNOWLEDGE = {
    "reference": "reference examples on the server",
    "clients": "a step that honest clients take on their own data",
    "none": "only the clients' updates",
}


def protection(settings: Mapping[str, Any]) -> str:
    defense, gate = settings["defense"], settings["gate"]
    if gate == "off":
        return str(defense)
    on_alarm = settings["on-alarm"]
    name = "the gate" if gate == "default" else f"the gate {gate}"
    return f"{defense} behind {name}" + (
        "" if on_alarm == "exclude" else f" (on alarm: {on_alarm})"
    )


def how_it_stopped(settings: Record, summary: Record) -> str | None:
    """None if the run is complete."""
    rounds = counted(summary["rounds"], "round")
    if summary["status"] == "failed":
        return f"The run failed after {rounds}. {summary.get('error', '')}"
    if summary["status"] != "completed":
        planned = f" of {settings['rounds']}" if "rounds" in settings else ""
        return f"The run has not finished: it has {rounds}{planned}."
    return None


def run_headline(settings: Record, summary: Record, records: Sequence[Record]) -> str:
    """A complete run in one paragraph."""
    rounds = counted(len(records), "round")
    text = f"With {_describe_clients(settings, summary, records)}, {protection(settings)} "
    if key := headline(summary):
        figure = figure_of(key, summary[key])
        if key.endswith("accuracy"):
            figure = f"{shown(key, summary[key])} {FIGURE_NAMES[key]}"
        text += f"reached {figure}{_further_figures(summary)} in {rounds}"
    else:
        text += f"ran {rounds}"
        text += ", but no site could evaluate the model" if summary.get("deployed") else ""
    if (success := summary["attack_success"]) is not None:
        is_unattacked = "attackers" in summary and not attackers_in(summary, records)
        what = "the trigger alone" if is_unattacked else "the backdoor"
        text += f", and {what} worked on {success:.1%} of triggered inputs"
        if (peak := summary["attack_success_peak"]) is not None:
            text += f" ({peak:.1%} at its peak)"
    if summary.get("knowledge") in KNOWLEDGE and settings["defense"] != "fedavg":
        text += f". The defense used {KNOWLEDGE[summary['knowledge']]}"
    if settings["gate"] != "off":
        alarms = sum(record["gate"]["alarm"] for record in records if "gate" in record)
        text += f". The gate raised an alarm in {alarms} of {len(records)} rounds"
    if repair := summary.get("repair"):
        text += f". The model was repaired in round {repair['round']}"
    if "attackers" not in summary:
        text += _most_rejected(records)
    lost = lost_classes(summary, records)
    return f"{text}. {describe_lost(lost)}" if lost else f"{text}."


def round_notes(records: Sequence[Record]) -> list[str]:
    noted: dict[str, list[int]] = defaultdict(list)
    for record in records:
        for note in record["notes"]:
            noted[note].append(record["round"])
    return [f"{_when(rounds)}: {note}" for note, rounds in noted.items()]


def _when(rounds: Sequence[int]) -> str:
    if len(rounds) == 1:
        return f"In round {rounds[0]}"
    return f"In {len(rounds)} rounds, from round {rounds[0]}"


def checks_that_ran(settings: Record, records: Sequence[Record]) -> str:
    """The rounds' notes say why one could not."""
    rounds = [record for record in records if record["clients"]]  # a repair has none

    def among(count: int) -> str:
        return "in every round" if count == len(rounds) else f"in {count} of {len(rounds)} rounds"

    ran = ["the check of each reply's form"]
    if settings["gate"] != "off":
        scored = sum(record.get("gate", {}).get("score") is not None for record in rounds)
        ran.append(f"the gate {among(scored)}")
    if settings["defense"] != "fedavg":
        complete = sum(bool(record.get("protected")) for record in rounds)
        ran.append(f"the full checks of {settings['defense']} {among(complete)}")
    if len(ran) == 1:
        return "In training, only each reply's form was checked, since fedavg judges no update."
    return f"What ran in training: {'; '.join(ran)}. An attack can pass them all."


def _further_figures(summary: Record) -> str:
    """Accuracy flatters a model where one class is much commoner, and R² has no units."""
    if summary.get("mae") is not None:
        return f" ({figure_of('mae', summary['mae'])})"
    if headline(summary) == "balanced_accuracy":
        return f" (an average precision of {summary['average_precision']:.3f})"
    share, balanced, auc = map(summary.get, ("majority_share", "balanced_accuracy", "auc"))
    if not (share and balanced and auc) or share * len(summary["recalls"]) < 1.2:
        return ""
    return f" ({balanced:.1%} balanced, AUC {auc:.3f})"


def _describe_clients(settings: Record, summary: Record, records: Sequence[Record]) -> str:
    """Never that there was no attack: any real data may have been tampered with."""
    count = len({turn["client"] for record in records for turn in record["clients"]})
    if attackers := len(attackers_in(summary, records)):
        trigger = (
            "" if settings["trigger"] == "auto" else f" with the trigger {settings['trigger']}"
        )
        text = f"{attackers} of {settings['clients']} clients running {settings['attack']}{trigger}"
    else:
        are_sites = summary.get("deployed") or summary.get("client_names")
        text = counted(count or settings.get("clients", 0), "site" if are_sites else "client")
    if rollback := summary.get("rollback"):
        to = f"round {rollback['to']}" if rollback["to"] else "the start"
        text += f", rolled back to {to} and then without {listed(rollback['without'])}"
    return text


def _most_rejected(records: Sequence[Record]) -> str:
    turns = (client for record in records for client in record["clients"])
    rejections = Counter(turn["client"] for turn in turns if turn["status"] == "rejected")
    named = ", ".join(f"{site} ({count})" for site, count in rejections.most_common(3))
    return f". Rejected in the most rounds: {named}" if named else ""
