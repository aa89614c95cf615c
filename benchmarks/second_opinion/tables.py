"""The tables of second-opinion.md, from the draws that are finished."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median

from benchmarks.second_opinion.cases import DATA, RUNS, Draw
from benchmarks.speed.measuring import print_table
from fedthorn.reporting.gauntlet import checked_figures, recalls_lost
from fedthorn.reporting.gauntlet_page import FEW_TRUSTED
from fedthorn.reporting.spread import Spread
from fedthorn.runs.figures import headline
from fedthorn.tasks.catalog import aim_of

Groups = Mapping[str, Sequence[Draw]]
CLEAN = "never-attacked"
ATTACKED = {"fedavg": "`fedavg`", "default": "The default"}


def print_tables(draws: Sequence[Draw]) -> None:
    counted = [one for one in draws if one.counts]
    drawn = [one for one in counted if one.series.name != "cifar10"]
    enough = [one for one in drawn if checked_of(one, CLEAN)["examples"] >= FEW_TRUSTED]
    groups = {
        f"{FEW_TRUSTED} examples or more": enough,
        "... cheap": [one for one in enough if one.series.name == "cheap"],
        "... pretrained": [one for one in enough if one.series.name == "pretrained"],
        f"Under {FEW_TRUSTED}": [one for one in drawn if one not in enough],
    }
    by_data = {name: [one for one in counted if one.data == name] for name in DATA}
    groups, by_data = ({k: own for k, own in g.items() if own} for g in (groups, by_data))
    print_counts(draws, DATA)
    _print_cost({"All": drawn, **groups})
    print_success(groups)
    _print_by_data(by_data)
    _print_time(by_data)
    print_worst(counted)


def _attacked(draws: Sequence[Draw]) -> dict[str, str]:
    return ATTACKED if draws[0].with_default else {"fedavg": ATTACKED["fedavg"]}


def checked_of(one: Draw, run: str) -> dict:
    return _summary(one, run)["second_opinion"]


def _summary(one: Draw, run: str) -> dict:
    """Where the examples allow no second opinion, the answers stay as they are."""
    summary = one.summary(run)
    unchecked = {key: summary[key] for key in (headline(summary), "recalls", "attack_success")}
    unchecked |= {"examples": 0, "seconds": 0, "worst_accuracy": 0}
    return {"second_opinion": unchecked} | summary


def _figure(one: Draw, run: str, name: str) -> float:
    return checked_figures(_summary(one, run), one.success(CLEAN))[name]


def cost_of(draws: Sequence[Draw]) -> Spread:
    return Spread.of([_figure(one, CLEAN, "checked_accuracy_loss") for one in draws])


def success_of(draws: Sequence[Draw], run: str) -> Spread:
    return Spread.of([_figure(one, run, "checked_success") for one in draws])


def _above_clean(one: Draw, success: float) -> float:
    return max(0.0, success - one.success(CLEAN))


def _worst_class(draws: Sequence[Draw]) -> str:
    """The class that loses most recall on average, over the draws of its own data."""
    lost = defaultdict[tuple[str, str], list[float]](list)
    for one in draws:
        for name, loss in recalls_lost(_summary(one, CLEAN)).items():
            lost[one.data, name].append(loss)
    (data, name), losses = max(lost.items(), key=lambda item: fmean(item[1]))
    return f"{Spread.of(losses).mean.shown()}: `{name}` in {data}"


def print_counts(draws: Sequence[Draw], data: Iterable[str]) -> None:
    def outcome(one: Draw) -> str:
        if any(one.status(run) == "failed" for run in RUNS):
            return "A run failed"
        if one.counts and not checked_of(one, CLEAN)["examples"]:
            return "Counted, with no check"
        return "Counted" if one.counts else "Unfinished" if one.next_run else "Dropped"

    counts = Counter((one.data, outcome(one)) for one in draws if one.status("fedavg") != "new")
    outcomes = "Counted", "Counted, with no check", "Dropped", "A run failed", "Unfinished"
    print_table(["Data", *outcomes], ([d, *(counts[d, o] for o in outcomes)] for d in data))


def _print_cost(groups: Groups) -> None:
    rows = []
    for name, draws in groups.items():
        cost = cost_of(draws)
        points = cost.mean.shown(100, 1), cost.nine_in_ten.shown(100, 1), f"{100 * cost.worst:z.1f}"
        rows.append([name, cost.draws, *points, _worst_class(draws)])
    headings = "Mean points lost", "Nine in ten", "Worst", "Most recall lost by a class, on average"
    print_table(["Trusted examples", "Draws", *headings], rows)


def print_success(groups: Groups, heading: str = "Trusted examples") -> None:
    rows = []
    for run, defense in _attacked(next(iter(groups.values()))).items():
        for name, draws in groups.items():
            alone = Spread.of([_above_clean(one, one.success(run)) for one in draws])
            left = success_of(draws, run)
            unchecked = f"{alone.median.value:.2f}, {alone.nine_in_ten.value:.2f}"
            checked = left.median.shown(1, 2), left.nine_in_ten.shown(1, 2), f"{left.worst:.2f}"
            rows.append([defense, name, left.draws, unchecked, *checked])
    headings = "Unchecked: median, nine in ten", "Checked: median", "Nine in ten", "Worst"
    print_table(["Defense", heading, "Draws", *headings], rows)


def _print_by_data(by_data: Groups) -> None:
    rows = []
    for name, draws in by_data.items():
        clean = [checked_of(one, CLEAN) for one in draws]
        federated = fmean(one.summary(CLEAN)["accuracy"] for one in draws)
        trusted = fmean(own["trusted_test_accuracy"] for own in clean if own["examples"])
        successes = (success_of(draws, run) for run in ATTACKED)
        rows.append(
            [
                *(name, len(draws), round(median(own["examples"] for own in clean))),
                f"{federated:.3f}, {trusted:.3f}",
                f"{100 * cost_of(draws).mean.value:z.1f}",
                _worst_class(draws).removesuffix(f" in {name}"),
                *(f"{own.median.value:.2f}, {own.worst:.2f}" for own in successes),
                f"{fmean(checked_of(one, 'fedavg')['worst_accuracy'] for one in draws):.2f}",
            ]
        )
    headings = (
        *("Data", "Draws", "Trusted examples", "Accuracy: federated, trusted model"),
        *("Points lost", "Most recall lost", "Checked success under `fedavg`: median, worst"),
        *("Under the default", "Accuracy if every allowed wrong label is chosen"),
    )
    print_table(headings, rows)


def _print_time(by_data: Groups) -> None:
    """A draw's first run fits the trusted model, and its others reuse that."""
    rows = []
    for name, draws in by_data.items():
        taken = [max(checked_of(one, run)["seconds"] for run in RUNS) for one in draws]
        rounds = [one.summary("default")["seconds"] for one in draws]
        shares = (own / (own + rest) for own, rest in zip(taken, rounds, strict=True))
        at_site = median(one.summary(CLEAN)["seconds"] / one.settings["clients"] for one in draws)
        seconds = f"{median(taken):.1f}, {max(taken):.1f}"
        rows.append(
            [name, seconds, f"{median(rounds):.1f}", f"{median(shares):.0%}", f"{at_site:.1f}"]
        )
    headings = (
        "Seconds: median, most",
        "The default's rounds",
        "Share of the run",
        "One site's rounds",
    )
    print_table(["Data", *headings], rows)


def print_worst(draws: Sequence[Draw], count: int = 6) -> None:
    def checked(one: Draw) -> list[float]:
        return [_figure(one, run, "checked_success") for run in _attacked(draws)]

    rows = []
    for one in sorted(draws, key=lambda one: -max(checked(one)))[:count]:
        config, classes = one.config("fedavg"), one.summary(CLEAN)["classes"]
        pair = aim_of(config).title([f"`{name}`" for name in classes])
        attackers = round(config.malicious_fraction * config.clients)
        case = f"`{config.attack}` with `{config.trigger}`, by {attackers} of {config.clients}"
        rows.append([f"{one.series.name} {one.number}", one.data, case, pair])
        rows[-1] += map("{:.2f}".format, checked(one))
    print_table(["Draw", "Data", "Attack", "Aim", *_attacked(draws).values()], rows)
