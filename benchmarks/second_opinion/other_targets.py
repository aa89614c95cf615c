"""The tables for a number and for several labels."""

from collections.abc import Sequence
from statistics import fmean, median

from benchmarks.second_opinion.cases import OTHER_DATA, Draw
from benchmarks.second_opinion.tables import (
    CLEAN,
    checked_of,
    cost_of,
    print_counts,
    print_success,
    print_worst,
    success_of,
)
from benchmarks.speed.measuring import print_table
from fedthorn.runs.figures import headline


def print_tables(draws: Sequence[Draw]) -> None:
    counted = [one for one in draws if one.counts]
    by_target = {one.series.name: [o for o in counted if o.series == one.series] for one in counted}
    groups = {"All": counted, **by_target}
    print_counts(draws, OTHER_DATA)
    costs = {name: cost_of(own) for name, own in groups.items()}
    print_table(
        ["Series", "Draws", "Median points lost", "Nine in ten", "Worst"],
        (
            [
                name,
                c.draws,
                c.median.shown(100, 1),
                c.nine_in_ten.shown(100, 1),
                f"{100 * c.worst:z.1f}",
            ]
            for name, c in costs.items()
        ),
    )
    print_success(groups, "Series")
    by_data = {name: [one for one in counted if one.data == name] for name in OTHER_DATA}
    headings = (
        *(
            "Data",
            "Draws",
            "Trusted examples",
            "Federated, trusted model",
            "Points lost: median, worst",
        ),
        *(
            "Checked success under `fedavg`: median, worst",
            "The best attack, likewise",
            "Overruled",
        ),
    )
    print_table(headings, (_row(name, own) for name, own in by_data.items() if own))
    print_worst(counted)


def _row(name: str, draws: Sequence[Draw]) -> list[object]:
    clean, key = [checked_of(one, CLEAN) for one in draws], headline(draws[0].summary(CLEAN))
    federated = fmean(one.summary(CLEAN)[key] for one in draws)
    trusted = fmean([own[f"trusted_test_{key}"] for own in clean if own["examples"]] or [0])
    cost, left = cost_of(draws), success_of(draws, "fedavg")
    best = [
        max(0, checked_of(one, "fedavg").get("best_attack_success", 1) - one.success(CLEAN))
        for one in draws
    ]
    return [
        *(name, len(draws), round(median(own["examples"] for own in clean))),
        f"{federated:z.3f}, {trusted:z.3f}",
        f"{100 * cost.median.value:z.1f}, {100 * cost.worst:z.1f}",
        f"{left.median.value:.2f}, {left.worst:.2f}",
        f"{median(best):.2f}, {max(best):.2f}",
        f"{fmean(own.get('overruled', 0) for own in clean):.2f}",
    ]
