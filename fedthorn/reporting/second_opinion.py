"""What a run's second opinion knows, in plain words and as a table of exposure."""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from fedthorn.reporting.cautions import class_name, listed
from fedthorn.runs.formats import Record
from fedthorn.runs.opinions import why_unchecked

# The trusted model does as well as the federated one if its accuracy is within this.
AS_WELL = 0.005
NOTABLE_RECALL_LOSS = 0.1
MAX_CLASSES_IN_GRID = 20
MAX_PAIRS = 20
_UNCHECKED = "The model's answers are unchecked."


class Pair(NamedTuple):
    source: str
    target: str
    exposure: float


def opinion_lines(summary: Record) -> list[str]:
    """All that a terminal says of a finished run's second opinion."""
    return [*opinion_sentences(summary), *opinion_cautions(summary)]


def opinion_sentences(summary: Record) -> list[str]:
    """What the check did, what it costs and what it leaves exposed; or why there is none."""
    if unchecked := why_unchecked(summary):
        return [] if unchecked.is_unexpected else [f"{_UNCHECKED} {unchecked.reason}"]
    sentences = [*opinion_effect(summary), opinion_under_attack(summary), worst_exposure(summary)]
    return list(filter(None, sentences))


def opinion_effect(summary: Record) -> list[str]:
    """What the check does to a checked run's answers, and what that costs."""
    opinion = summary["second_opinion"]
    return [_effect(summary, opinion), _cost(opinion)]


def opinion_under_attack(summary: Record) -> str | None:
    """What is left of a simulation's backdoor in the checked answers."""
    if (opinion := summary["second_opinion"])["attack_success"] is None:
        return None
    return (
        f"With the second opinion, the trigger works on {opinion['attack_success']:.1%} of inputs, "
        f"and the best attack with it would reach {opinion['best_attack_success']:.1%}."
    )


def opinion_cautions(summary: Record) -> list[str]:
    if unchecked := why_unchecked(summary):
        is_news = unchecked.is_unexpected and summary["status"] == "completed"
        return [f"{_UNCHECKED} {unchecked.reason}"] if is_news else []
    opinion, sentences = summary["second_opinion"], []
    if opinion["private"]:
        sentences.append(
            "This copy is private. Its second opinion was fitted to a site's own examples and can "
            "reveal something of them, so do not hand it on."
        )
    if not opinion["trusted"]:
        sentences.append(
            "The second opinion's examples came from the clients' data, so an attacker may have "
            "tampered with them, and no exposure is claimed. Give clean ones with reference=PATH."
        )
    if open_classes := opinion["open_classes"]:
        sentences.append(
            "These classes have too few trusted examples to be ruled out, so a backdoor can reach "
            f"them freely: {listed(open_classes)}."
        )
    if worse := _worse_classes(summary, opinion):
        sentences.append(f"Checking lowers the recall of these classes: {listed(worse)}.")
    if alone := _trusted_alone(summary, opinion):
        sentences.append(alone)
    return sentences


def exposure_table(summary: Record) -> dict[str, Any] | None:
    """A grid where that is readable. Two classes, or very many, get a list of the worst pairs."""
    if why_unchecked(summary) or not (exposure := summary["second_opinion"]["exposure"]):
        return None
    pairs = _pairs(summary, exposure)
    names = [class_name(summary, at) for at in range(len(exposure))]
    is_grid = 2 < len(names) <= MAX_CLASSES_IN_GRID
    return {
        "grid": list(zip(names, exposure, strict=True)) if is_grid else None,
        "worst": pairs[:MAX_PAIRS],
        "pairs": len(pairs),
    }


def _effect(summary: Record, opinion: Record) -> str:
    text = f"A second opinion from {opinion['examples']:,} examples checks the model's answers."
    if opinion["accuracy"] is None or (own := _own_accuracy(summary, opinion)) is None:
        return f"{text} It is expected to overrule {opinion['expected_overruled']:.1%} of them."
    rows = "the held-out examples" if opinion["private"] else "the test set"
    return (
        f"{text} It overrules {opinion['overruled']:.1%} on {rows}, for an accuracy of "
        f"{opinion['accuracy']:.1%} against the model's own {own:.1%}."
    )


def _own_accuracy(summary: Record, opinion: Record) -> float | None:
    """A site's copy measured the model on that site's examples."""
    own: float | None = opinion.get("unchecked_accuracy", summary["accuracy"])
    return own


def _cost(opinion: Record) -> str:
    points = 100 * opinion["cost_at_most"]
    text = f"With 95% confidence, checking costs at most {points:.1f} points of accuracy."
    if (cost := opinion["cost"]) is None:
        return f"{text} Examples that the model never saw would measure that more closely."
    change = f"{'gained' if cost < 0 else 'cost'} {100 * abs(cost):.1f}"
    return f"{text} It {change} on the examples that set it, which tend to flatter it."


def _worse_classes(summary: Record, opinion: Record) -> list[str]:
    """A small cost in accuracy can fall wholly on one rare class."""
    if opinion["private"] or not (opinion["recalls"] and summary["recalls"]):
        return []
    return [
        f"{class_name(summary, at)} (from {own:.0%} to {checked:.0%})"
        for at, (own, checked) in enumerate(
            zip(summary["recalls"], opinion["recalls"], strict=True)
        )
        if own is not None and checked is not None and own - checked > NOTABLE_RECALL_LOSS
    ]


def worst_exposure(summary: Record) -> str | None:
    """What a backdoor could still do to a checked run's answers, where that can be claimed."""
    opinion = summary["second_opinion"]
    if not (pairs := _pairs(summary, opinion["exposure"] or ())):
        return None
    worst, usual = pairs[0], median(pair.exposure for pair in pairs)
    among = "Open classes aside, a" if opinion["open_classes"] else "A"
    others = f" (the worst pair; the median pair has {usual:.0%})" if len(pairs) > 2 else ""
    return (
        f"{among} backdoor could still turn {worst.exposure:.0%} of class {worst.source} into "
        f"{worst.target}{others}. That is an estimate, for triggers that the trusted model ignores."
    )


def _pairs(summary: Record, exposure: Sequence[Sequence[float | None]]) -> list[Pair]:
    """The worst is first. Open targets are left out, since each would fill the list with 100%."""
    open_classes = set(summary["second_opinion"]["open_classes"])
    names = [class_name(summary, at) for at in range(len(exposure))]
    pairs = [
        Pair(source, target, share)
        for source, row in zip(names, exposure, strict=True)
        for target, share in zip(names, row, strict=True)
        if share is not None and target not in open_classes
    ]
    return sorted(pairs, key=lambda pair: -pair.exposure)


def _trusted_alone(summary: Record, opinion: Record) -> str | None:
    own, alone, where = _own_accuracy(summary, opinion), opinion["trusted_test_accuracy"], ""
    if alone is None:
        alone = opinion["trusted_accuracy"]
        where = "" if "unchecked_accuracy" in opinion else ", though on other examples"
    if own is None or alone < own - AS_WELL:
        return None
    return (
        f"The trusted model alone does as well as the federated one: {alone:.1%} against "
        f"{own:.1%}{where}. The federation may add little to these {opinion['examples']:,} "
        "examples."
    )
