"""The tables of benchmarks/thorn.md."""

from pathlib import Path

import numpy as np
import pandas

from benchmarks.thorn.cases import ACCURACY, BACKDOOR, FINAL, HONEST
from benchmarks.thorn.results import ATTACKED, CLEAN, HARM, read
from benchmarks.thorn.rules import ABLATION, EARLIER, THORN

PASSED, LOSS, LOSS_OF_RECALL = 0.1, 0.01, 0.08


def paired(path: Path) -> pandas.DataFrame:
    """Each defended run beside the run of its draw that was never attacked."""
    runs, draw = pandas.DataFrame(read(path)), ["series", "kind", "number"]
    clean = runs[runs.rule == CLEAN][[*draw, "accuracy", "attack_success", "recalls"]]
    runs = runs[~runs.rule.isin([ATTACKED, CLEAN])].merge(clean, on=draw, suffixes=("", "_clean"))
    recalls = zip(runs.recalls_clean, runs.recalls, strict=True)
    return runs.assign(
        gain=runs.attack_success - runs.attack_success_clean,
        loss=runs.accuracy_clean - runs.accuracy,
        loss_of_recall=[np.max(np.subtract(clean, own or 0)) for clean, own in recalls],
    )


def row(runs: pandas.DataFrame) -> dict[str, str]:
    backdoors, harmful, honest = (runs[runs.kind == kind] for kind in (BACKDOOR, ACCURACY, HONEST))
    is_sound = (honest.loss <= LOSS) & (honest.loss_of_recall <= LOSS_OF_RECALL)

    def some(found: pandas.Series) -> str:
        return f"{found.sum()} of {len(found)}" if len(found) else ""

    def of_turns(column: str) -> str:
        return f"{honest[column].sum() / honest.honest_turns.sum():.1%}" if len(honest) else ""

    def mean_and_worst(losses: pandas.Series) -> str:
        return f"{100 * losses.mean():.1f} ({100 * losses.max():.1f})" if len(losses) else ""

    return {
        "Backdoors through": some(backdoors.gain > PASSED),
        "Their mean gain": f"{backdoors.gain.mean():.2f}" if len(backdoors) else "",
        "Attacks on accuracy held": some(harmful.loss <= HARM),
        "Honest draws unharmed": some(is_sound),
        "Points lost (worst)": mean_and_worst(honest.loss),
        "Turns left out": of_turns("honest_out"),
        "Turns under half weight": of_turns("honest_halved"),
        "Draws with a site out for good": some(honest.honest_for_good > 0),
    }


def print_table(rows: dict[str, dict[str, str]]) -> None:
    columns = list(next(iter(rows.values())))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *cells.values()] for name, cells in rows.items()]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")


def print_tables(path: Path) -> None:
    for series, runs in paired(path).groupby("series", sort=False):
        rules = [name for name in (*ABLATION, EARLIER) if name in set(runs.rule)]
        print(series)
        print_table({name: row(runs[runs.rule == name]) for name in rules})
        if series == FINAL.name:
            groups = {
                **dict(list(runs.groupby("data"))),
                "3 to 8 sites": runs[runs.clients <= 8],
                "10 to 40 sites": runs[runs.clients > 8],
                "With a reference": runs[runs.reference != 0],
                "Without": runs[runs.reference == 0],
            }
            print_table({name: _side_by_side(own) for name, own in groups.items()})


def _side_by_side(runs: pandas.DataFrame) -> dict[str, str]:
    rows = [row(runs[runs.rule == name]) for name in (THORN, EARLIER) if name in set(runs.rule)]
    shown = ("Backdoors through", "Attacks on accuracy held", "Honest draws unharmed")
    return {
        key: " / ".join(filter(None, (r[key] for r in rows))) for key in (*shown, "Turns left out")
    }
