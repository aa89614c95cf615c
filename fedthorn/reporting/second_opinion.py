"""What a run's second opinion knows, in plain words."""

from typing import Any

from fedthorn.reporting.cautions import class_name, figure_of, listed
from fedthorn.reporting.exposure import EXPOSURES, Exposure
from fedthorn.runs.figures import FIGURE_NAMES, shown
from fedthorn.runs.formats import Record
from fedthorn.runs.opinions import why_unchecked

# The trusted model does as well as the federated one if its main figure is within this.
AS_WELL = 0.005
NOTABLE_RECALL_LOSS = 0.1
_OF_EACH = {
    "recalls": "recall of these classes",
    "average_precisions": "average precision of these labels",
}
_UNCHECKED = "The model's answers are unchecked."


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
    return [_effect(summary, opinion), _cost(summary, opinion)]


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
            "tampered with them. The harm that a backdoor could do is therefore unknown. Give "
            "clean ones with reference=PATH."
        )
    if open_classes := opinion["open_classes"]:
        sentences.append(
            f"These {_exposure(summary).noun} have too few trusted examples to be ruled out, so a "
            f"backdoor can reach them freely: {listed(open_classes)}."
        )
    for key, whose in _OF_EACH.items():
        if worse := _worse(summary, opinion, key):
            sentences.append(f"Checking lowers the {whose}: {listed(worse)}.")
    if alone := trusted_alone(summary):
        sentences.append(alone)
    return sentences


def exposure_table(summary: Record) -> dict[str, Any] | None:
    if why_unchecked(summary) or not summary["second_opinion"]["exposure"]:
        return None
    return _exposure(summary).table()


def worst_exposure(summary: Record, *, brief: bool = False) -> str | None:
    """What a backdoor could still do to a checked run's answers, where that can be claimed."""
    if not (
        worst := summary["second_opinion"]["exposure"] and _exposure(summary).worst(brief=brief)
    ):
        return None
    caveat = " That is an estimate, for triggers that the trusted model ignores."
    return worst if brief else worst + caveat


def _exposure(summary: Record) -> Exposure:
    return EXPOSURES.get(summary.get("target", ""), Exposure)(summary)


def _main(summary: Record) -> str:
    """The figure in which the cost is counted. A run without a test set has only the trusted's."""
    return next(key for key in FIGURE_NAMES if f"trusted_{key}" in summary["second_opinion"])


def _effect(summary: Record, opinion: Record) -> str:
    text = f"A second opinion from {opinion['examples']:,} examples checks the model's answers."
    if opinion[main := _main(summary)] is None or (own := _own_figure(summary)) is None:
        return f"{text} It is expected to overrule {opinion['expected_overruled']:.1%} of them."
    rows = "the held-out examples" if opinion["private"] else "the test set"
    return (
        f"{text} It overrules {opinion['overruled']:.1%} on {rows}, for "
        f"{figure_of(main, opinion[main])} against the model's own {shown(main, own)}."
    )


def _own_figure(summary: Record) -> float | None:
    """A site's copy measured the model on that site's examples."""
    main = _main(summary)
    own: float | None = summary["second_opinion"].get(f"unchecked_{main}", summary.get(main))
    return own


def _cost(summary: Record, opinion: Record) -> str:
    points, name = 100 * opinion["cost_at_most"], FIGURE_NAMES[_main(summary)]
    text = f"With 95% confidence, checking costs at most {points:.1f} points of {name}."
    own, checked = _own_figure(summary), opinion[_main(summary)]
    if own is not None and checked is not None and own - checked > opinion["cost_at_most"]:
        return (
            f"Checking cost {100 * (own - checked):.1f} points of {name} on the test set, where "
            f"its own examples suggested at most {points:.1f}. The two may be of different kinds, "
            "or one may have been tampered with."
        )
    if (cost := opinion["cost"]) is None:
        return f"{text} Examples that the model never saw would measure that more closely."
    change = f"{'gained' if cost < 0 else 'cost'} {100 * abs(cost):.1f}"
    return f"{text} It {change} on the examples that set it, which tend to flatter it."


def _worse(summary: Record, opinion: Record, key: str) -> list[str]:
    """A small cost in the mean can fall wholly on one rare class or label."""
    if opinion["private"] or not (opinion.get(key) and summary.get(key)):
        return []
    return [
        f"{class_name(summary, at)} (from {own:.0%} to {checked:.0%})"
        for at, (own, checked) in enumerate(zip(summary[key], opinion[key], strict=True))
        if own is not None and checked is not None and own - checked > NOTABLE_RECALL_LOSS
    ]


def trusted_alone(summary: Record) -> str | None:
    """Said if a checked run's trusted model needs no federation."""
    opinion, main, where = summary["second_opinion"], _main(summary), ""
    own, alone = _own_figure(summary), opinion[f"trusted_test_{main}"]
    if alone is None:
        alone = opinion[f"trusted_{main}"]
        where = "" if f"unchecked_{main}" in opinion else ", though on other examples"
    if own is None or alone < own - AS_WELL:
        return None
    return (
        f"The trusted model alone does as well as the federated one: {shown(main, alone)} against "
        f"{shown(main, own)}{where}. The federation may add little to these "
        f"{opinion['examples']:,} examples."
    )
