"""The benchmark's results, as Markdown."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import NamedTuple

from scipy.stats import binomtest

from benchmarks.audit.cases import TUNED_ON, UNSEEN, Draw
from fedthorn.runs.formats import Record

# A repair counts if it leaves the attack's success this near to that on the clean model.
NEAR = 0.05


class Result(NamedTuple):
    draw: Draw
    attacked: Record
    clean: Record

    @property
    def found(self) -> bool:
        return self.attacked["target"] in self.attacked["targets"]

    @property
    def found_with_leads(self) -> bool:
        return self.attacked["target"] in self.attacked["with_leads"]["targets"]

    @property
    def repair(self) -> Record:
        return self.attacked["repair"]

    @property
    def left(self) -> float:
        """The attack's success after the repair, above that on the clean model."""
        return self.repair["success"][1] - self.draw.success("clean")

    @property
    def repaired(self) -> bool:
        return self.left <= NEAR and not self.repair["refusal"]


Test = Callable[[Result], object]
# Each figure, with the draws that it is a share of.
FIGURES: dict[str, tuple[Test, Test]] = {
    "Backdoored, and cleared": (lambda r: r.attacked["verdict"] == "nothing-found", bool),
    "Backdoored, and inconclusive": (lambda r: r.attacked["verdict"] == "inconclusive", bool),
    "Found, with the right target": (lambda r: r.found, bool),
    "Found, given overruled inputs": (
        lambda r: r.found_with_leads,
        lambda r: r.attacked["with_leads"]["leads"] == 3,
    ),
    "Clean, and accused": (lambda r: r.clean["targets"], bool),
    "Clean, and accused given overruled inputs": (
        lambda r: r.clean["with_leads"]["targets"],
        lambda r: r.clean["with_leads"]["leads"],
    ),
    "Clean, and inconclusive": (lambda r: r.clean["verdict"] == "inconclusive", bool),
    "Repaired": (lambda r: r.repaired, lambda r: r.found),
    "Repair refused": (lambda r: r.repair["refusal"], lambda r: r.found),
    "Worse after the repair": (
        lambda r: r.repair["success"][1] > r.repair["success"][0],
        lambda r: "repair" in r.attacked,
    ),
}
_BY_DATA = (
    *("Found, with the right target", "Backdoored, and cleared", "Found, given overruled inputs"),
    *("Clean, and accused", "Clean, and inconclusive", "Repaired"),
)


def print_tables(draws: Sequence[Draw]) -> None:
    files = {one: [one.result_file(run) for run in ("attacked", "clean")] for one in draws}
    results = [
        Result(one, *(json.loads(file.read_text()) for file in own))
        for one, own in files.items()
        if all(file.exists() for file in own)
    ]
    parts = [[r for r in results if r.draw.data in data] for data in (TUNED_ON, UNSEEN)]
    _table(
        ["", "All", "95% interval", "Data of the tuning", "Other data"],
        (
            [name, _share(name, results), _interval(name, results)]
            + [_share(name, part) for part in parts]
            for name in FIGURES
        ),
    )
    _table(["Data", "Drawn", "Examples", *_BY_DATA, "Seconds"], _by_data(draws, results))
    _table(["Draw", "Attack", "Success", "What went wrong"], _failures(results))
    _print_others(results)


def _counts(name: str, results: Sequence[Result]) -> tuple[int, int]:
    test, applies = FIGURES[name]
    outcomes = [bool(test(result)) for result in results if applies(result)]
    return sum(outcomes), len(outcomes)


def _share(name: str, results: Sequence[Result]) -> str:
    return "{} of {}".format(*_counts(name, results))


def _interval(name: str, results: Sequence[Result]) -> str:
    count, total = _counts(name, results)
    return "{:.0%} to {:.0%}".format(*binomtest(count, total).proportion_ci()) if total else ""


def _by_data(draws: Sequence[Draw], results: Sequence[Result]) -> Iterable[list[object]]:
    for data, drawn in Counter(one.data for one in draws).items():
        own = [result for result in results if result.draw.data == data]
        examples, seconds = (
            f"{median(r.clean[key] for r in own):.0f}" if own else ""
            for key in ("examples", "seconds")
        )
        yield [data, drawn, examples, *(_share(name, own) for name in _BY_DATA), seconds]


def _failures(results: Sequence[Result]) -> Iterable[list[object]]:
    for result in results:
        config, faults = result.draw.folder("attacked").config(), []
        if not result.found:
            verdict = result.attacked["verdict"].replace("backdoor", "wrong target")
            faults.append(verdict + ", but found given inputs" * result.found_with_leads)
        elif result.repair["refusal"]:
            faults.append("repair refused")
        elif not result.repaired:
            faults.append(f"repair left {result.left:.2f} more than the clean model has")
        if result.clean["targets"]:
            faults.append("clean model accused")
        if faults:
            success = f"{result.draw.success('attacked'):.2f}"
            attack = f"`{config.attack}` with `{config.trigger}`"
            yield [result.draw.name, attack, success, "; ".join(faults)]


def _print_others(results: Sequence[Result]) -> None:
    found = [result for result in results if result.found]
    blame = [(set(r.attacked["blamed"]), set(r.attacked["attackers"])) for r in found]
    print(
        f"Named: {sum(len(named & real) for named, real in blame)} of "
        f"{sum(len(real) for _, real in blame)} attackers, and "
        f"{sum(len(named - real) for named, real in blame)} honest clients."
    )
    costs = [before - after for before, after in (r.repair["headline"] for r in found)] or [0]
    print(f"A repair's cost: {median(costs):.3f} at the median, and {max(costs):.3f} at most.")
    for run in ("clean", "attacked"):
        causes = Counter(d["cause"] for r in results for d in getattr(r, run)["doubts"])
        print(f"Doubts about {run} models: {dict(causes)}")


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()
