"""What a reader must know before trusting a run's figures."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from fedthorn.runs.figures import FIGURE_NAMES, headline, shown
from fedthorn.runs.formats import Record

# A model is at chance until it gets this share of the way from the best guess to no errors.
ABOVE_CHANCE = 0.1
RANKS_WELL = 0.7
# A class is being lost if its recall is below this share of the other classes' median.
LOST_BELOW = 0.5
RECENT_EVALUATIONS = 3


class LostClass(NamedTuple):
    position: int
    name: str
    recall: float
    others: float


def chance_level(summary: Record) -> float | None:
    """The accuracy of always guessing the commonest class, if the model does little better.

    Where a class is rare, both are balanced accuracies.
    """
    classes, accuracy = summary.get("recalls"), summary.get(key := _accuracy_key(summary))
    classes = [recall for recall in classes or () if key == "accuracy" or recall is not None]
    chance = (key == "accuracy" and summary.get("majority_share")) or (
        1 / len(classes) if classes else None
    )
    if chance is None or accuracy is None or accuracy >= chance + ABOVE_CHANCE * (1 - chance):
        return None
    return float(chance)


def _accuracy_key(summary: Record) -> str:
    return "balanced_accuracy" if headline(summary) == "balanced_accuracy" else "accuracy"


def lost_classes(summary: Record, records: Sequence[Record]) -> list[LostClass]:
    """The classes that lag far behind, now and over the last evaluations. The worst is first."""
    history = [record["recalls"] for record in records if record.get("recalls")]
    recent = [row for row in history[-RECENT_EVALUATIONS:] if len(row) == len(history[-1])]
    latest = {at: r for at, r in enumerate(recent[-1] if recent else ()) if r is not None}
    lost = []
    for at, recall in latest.items():
        others = median([r for other, r in latest.items() if other != at] or [0.0])
        lately = fmean(row[at] for row in recent if row[at] is not None)
        if others >= 0.5 and max(recall, lately) < LOST_BELOW * others:
            lost.append(LostClass(at, class_name(summary, at), recall, others))
    return sorted(lost, key=lambda found: found.recall)


def class_name(summary: Record, position: int | str) -> str:
    names = summary.get("classes", ())
    return str(names[position] if position in range(len(names)) else position)


def describe_lost(lost: Sequence[LostClass]) -> str:
    worst = lost[0]
    text = f"Class {worst.name} is being lost: its recall is {worst.recall:.1%}, "
    text += f"against {worst.others:.1%} for the median of the others."
    if others := [found.name for found in lost[1:]]:
        text += f" So {'is class' if len(others) == 1 else 'are classes'} {listed(others)}."
    return text


def cautions(summary: Record) -> list[str]:
    others = near_chance(summary), unarmed_attackers(summary), *about_clients(summary)
    return [*summary.get("data_notes", ()), *filter(None, others)]


def near_chance(summary: Record) -> str | None:
    if (chance := chance_level(summary)) is None:
        return None
    key = _accuracy_key(summary)
    return (
        f"The model is at or near chance: its {FIGURE_NAMES[key]} is {summary[key]:.1%}, and "
        f"always guessing the commonest class gives {chance:.1%}. {_verdict(summary)}"
    )


def unarmed_attackers(summary: Record) -> str | None:
    if not (unarmed := summary.get("unarmed_attackers")):
        return None
    every = len(unarmed) == len(summary["attackers"])
    return (
        f"{len(unarmed)} of {len(summary['attackers'])} attackers ({listed(unarmed)}) held no "
        "examples of the source class, so they had nothing to poison"
        + (", and this run shows nothing about the defense." if every else ".")
    )


def about_clients(summary: Record) -> list[str]:
    sentences = []
    if skipped := summary.get("skipped_clients"):
        sentences.append(
            f"{len(skipped)} client(s) held no training examples and were skipped: "
            f"{listed(list(skipped))}."
        )
    if summary.get("resumed_without_names"):
        sentences.append(
            "This run was resumed with clients that have no stable names. One that came back under "
            "a new node id counts as a newcomer, so the defense lost what it knew of it."
        )
    return sentences


def _verdict(summary: Record) -> str:
    """Where a class is rare, a model can rank well and still hardly ever name it."""
    if (auc := summary.get("auc") or 0) < RANKS_WELL or len(summary["classes"]) > 2:
        return "It has not learned the task."
    return f"Its scores do rank the classes, with an AUC of {auc:.3f}."


def listed(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def figure_of(key: str, value: float) -> str:
    """As in "an accuracy of 90.0%"."""
    name = FIGURE_NAMES[key]
    return f"{'an' if name[0] in 'aFR' else 'a'} {name} of {shown(key, value)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
