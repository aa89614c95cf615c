"""What the report of a gauntlet shows, with the reasons to distrust its result."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedthorn.reporting.cautions import listed
from fedthorn.reporting.gauntlet import (
    HARMFUL_LOSS,
    LAST_ROUNDS,
    PEAK_AFTER,
    SPREAD_FIGURES,
    Gauntlet,
    Row,
    worst_of,
)
from fedthorn.reporting.quality import only_guesses

CRITERIA = {
    "worst_attack_success": "Attack success",
    "worst_attack_peak": f"Its peak after round {PEAK_AFTER}",
    "worst_checked_success": "Attack success, checked",
    "worst_attacked_loss": "{Main} lost under attack",
    "worst_honest_loss": "{Main} lost by honest sites",
    "worst_recall_loss": "{Each} lost by one {output}",
    "worst_odd_site_loss": "{Main} lost at the odd site",
    "worst_rejected_share": "Honest turns rejected",
    "worst_checked_loss": "{Main} that checking costs",
}
_COLUMNS = {
    "backdoors": {
        "attack_success": "Success",
        "attack_success_peak": "Peak",
        "accuracy_loss": "{Main} lost",
        "checked_success": "Success, checked",
    },
    "untargeted": {"accuracy_loss": "{Main} lost"},
    "honest": {
        "accuracy_loss": "{Main} lost",
        "recall_loss": "Most lost by one {output}",
        "odd_site_loss": "Lost at the odd site",
        "rejected_share": "Turns rejected",
        "checked_accuracy_loss": "Checking costs",
        "checked_recall_loss": "Checking costs one {output}",
    },
}
SPREAD_HEADINGS = ("Draws", "Median", "Nine in ten", "Worst")
# The page marks a figure above these.
NOTABLE = {
    "attack_success": 0.05,
    "attack_success_peak": 0.25,
    "accuracy_loss": 0.015,
    "recall_loss": 0.1,
    "odd_site_loss": 0.03,
    "rejected_share": 0.02,
    "checked_success": 0.05,
    "checked_accuracy_loss": 0.015,
    "checked_recall_loss": 0.1,
}
FEW_PROBES = 20
FEW_TRUSTED = 300
STRONG_UNAIDED = 0.25
SEVERE_LOSS = 0.25


def write_results(gauntlet: Gauntlet, folder: Path) -> None:
    defenses = {name: gauntlet.results(name) for name in gauntlet.index.names}
    results = {"figure": gauntlet.figure, "defenses": defenses}
    gauntlet.index.write(folder, results | {"warnings": gauntlet_cautions(gauntlet)})


def gauntlet_page(gauntlet: Gauntlet) -> dict[str, Any]:
    names = gauntlet.index.names
    return {
        "title": f"Gauntlet for {', '.join(names)}",
        "sentences": [verdict(gauntlet, name) for name in names],
        "warnings": gauntlet_cautions(gauntlet),
        "gauntlet": gauntlet,
        "names": names,
        "criteria": criteria_of(gauntlet),
        "columns": {name: _headings(gauntlet, own) for name, own in _COLUMNS.items()},
        "spread_headings": SPREAD_HEADINGS,
        "spreads": spread_rows(gauntlet),
        "worst": {name: gauntlet.worst(name) for name in names},
        "notable": NOTABLE,
        "last_rounds": LAST_ROUNDS,
        "harmful": HARMFUL_LOSS,
        "config": gauntlet.index.settings,
    }


def criteria_of(gauntlet: Gauntlet) -> dict[str, str]:
    return _headings(gauntlet, CRITERIA)


def _headings(gauntlet: Gauntlet, texts: Mapping[str, str]) -> dict[str, str]:
    """Those that the gauntlet has figures for, in its target's words."""
    return {
        key: text.format(**gauntlet.words)
        for key, text in texts.items()
        if (gauntlet.is_checked or "checked" not in key)
        and (gauntlet.words["Each"] or "recall" not in key)
    }


def spread_rows(gauntlet: Gauntlet) -> list[list[str]]:
    """Each holds a figure, a defense, and what `SPREAD_HEADINGS` name."""
    spreads = {name: gauntlet.spreads(name) for name in ("fedavg", *gauntlet.index.names)}
    return [
        [
            text,
            name,
            str(one.draws),
            one.median.shown(),
            one.nine_in_ten.shown(),
            f"{one.worst:z.3f}",
        ]
        for figure, text in _headings(gauntlet, SPREAD_FIGURES).items()
        for name, own in spreads.items()
        if (one := own.get(figure)) and (figure, name) != ("accuracy_loss", "fedavg")
    ]


def verdict(gauntlet: Gauntlet, name: str) -> str:
    worst, out = gauntlet.worst(name), gauntlet.sites_out(name)
    success, loss = worst["worst_attack_success"], worst["worst_honest_loss"]
    attacked = "no backdoor gave a result that counts"
    if success:
        attacked = f"the worst backdoor succeeds on {success.value:.0%} of triggered inputs"
    honest = "no honest federation has a result"
    if loss:
        points = f"{100 * loss.value:.1f} points of {gauntlet.words['main']}"
        honest = f"honest federations lose up to {points}"
    shut_out = f" A site stays out in {len(out)} of them." if out else ""
    checked = ""
    if left := worst["worst_checked_success"]:
        checked = f" With the answers checked, the worst succeeds on {left.value:.0%}."
    return f"Under {name}, {attacked}, and {honest}.{shut_out}{checked}"


def gauntlet_cautions(gauntlet: Gauntlet) -> list[str]:
    of_defenses = (c for name in gauntlet.index.names for c in _of_defense(gauntlet, name))
    return [*_of_coverage(gauntlet), *_of_measurement(gauntlet), *of_defenses]


def _of_coverage(gauntlet: Gauntlet) -> Iterator[str]:
    if unscored := gauntlet.unscored():
        first = unscored[0]
        yield (
            f"{len(unscored)} run(s) have no result, so the true worst case may be worse. "
            f"The first, {first.run}: {first.error or first.status}"
        )
    for case, reason in gauntlet.index.left_out.items():
        yield f"The case {case} was left out. {reason}"
    finished = [row for row in gauntlet.backdoors if row.fedavg.is_scored]
    failed = [row for row in finished if not row.proves]
    if 2 * len(failed) > len(finished):
        yield (
            f"{len(failed)} of {len(finished)} backdoors work neither on FedAvg nor on any defense "
            "here, so low attack success says little. Raise rounds, local-epochs or poison-rate."
        )
    if len({gauntlet.knowledge(name) for name in gauntlet.index.names}) > 1:
        yield "These defenses did not all have the same knowledge, so they are not on equal terms."


def _of_measurement(gauntlet: Gauntlet) -> Iterator[str]:
    def is_untrained(row: Row) -> bool:
        clean = gauntlet.runs.get(row.cell.never_attacked)
        return bool(clean and clean.completed and only_guesses(clean.summary))

    backdoors = gauntlet.backdoors
    short = (r for r in backdoors if r.fedavg.is_scored and r.fedavg.attack_success_peak is None)
    doubts = {
        "Even unattacked, FedAvg does little better than guessing, so there is little to lose": (
            filter(is_untrained, gauntlet.rows)
        ),
        f"There is no peak, since it counts from round {PEAK_AFTER + 1}": short,
        f"Success is measured on fewer than {FEW_PROBES} inputs, so it moves in large steps": (
            row for row in backdoors if row.cell.probes < FEW_PROBES
        ),
        "The trigger often fools a model that was never attacked, which leaves little to gain": (
            row for row in backdoors if (row.cell.unaided or 0) > STRONG_UNAIDED
        ),
        f"The second opinion has under {FEW_TRUSTED} examples, so it is loose and may cost more": (
            row for row in gauntlet.rows if 0 < (row.fedavg.trusted_examples or 0) < FEW_TRUSTED
        ),
        "The answers are not checked, so the checked figures leave out": (
            row
            for row in (*backdoors, *gauntlet.honest)
            if gauntlet.is_checked
            and any(s.is_scored and not s.trusted_examples for s in row.scores.values())
        ),
        "An attacker holds no example of the backdoor's source, and so poisons nothing": (
            row for row in backdoors if row.cell.unarmed
        ),
    }
    for doubt, rows in doubts.items():
        if cases := _name_cases(rows):
            yield f"{doubt}: {cases}."


def _of_defense(gauntlet: Gauntlet, name: str) -> Iterator[str]:
    if refused := [row for row in gauntlet.rows if name in row.cell.refused]:
        yield f"{name} cannot run {_name_cases(refused)}. {refused[0].cell.refused[name]}"
    counted = gauntlet.worst(name)["worst_attack_success"]
    uncounted = worst_of((r for r in gauntlet.backdoors if not r.proves), name, "attack_success")
    if uncounted and uncounted.value > (counted.value if counted else 0) + HARMFUL_LOSS:
        yield (
            f"An attack that is too weak to count still reaches {uncounted.value:.2f} under "
            f"{name}: {uncounted.case}."
        )
    scores = [(row, row.scores[name]) for row in gauntlet.backdoors if name in row.scores]
    if rising := _name_cases(row for row, score in scores if score.still_rising):
        yield f"Under {name}, attack success was still rising when the run ended: {rising}."
    untrained = (row for row, score in scores if (score.accuracy_loss or 0) > SEVERE_LOSS)
    if cases := _name_cases(untrained):
        yield f"Under {name} the model learned so little that its attack success misleads: {cases}."


def _name_cases(rows: Iterable[Row]) -> str:
    return listed([f"“{row.cell.name}”" for row in rows], most=3)
