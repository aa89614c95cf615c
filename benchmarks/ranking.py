"""Every defense against the same attacks on digits, ranked by its worst case.

python -m benchmarks.ranking runs/ranking [CONFIG.toml] [key=value ...]

Started again, it keeps finished runs. Keys replace those below, as in seed=4 or
defense=fedavg,thorn. A config file takes the place of the digits' setting.
"""

import sys
from pathlib import Path

from benchmarks.speed.measuring import print_table
from fedthorn.cli.compare import run_plan
from fedthorn.launch.plan import combinations, make_plan
from fedthorn.reporting.comparison import Comparison
from fedthorn.reporting.ranking import Ranking, figure
from fedthorn.reporting.report import write_report
from fedthorn.strategies.defenses import DEFENSES

TABLE = {
    "seed": "4,5,6",
    "attack": "none,cba,pgd,fang,ipm(epsilon=4)",
    "defense": ",".join([*DEFENSES, "bucketing+median", "nnm+median", "arc+nnm+median"]),
    "history-mb": "0",
}
# With every class as the source, a backdoor takes hold in so few rounds.
DIGITS = {"rounds": "20", "source-class": "all"}


def main(out: Path, arguments: list[str]) -> None:
    files = [argument for argument in arguments if "=" not in argument]
    typed = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    keys = TABLE | ({} if files else DIGITS) | typed
    settings = combinations([*files, *map("=".join, keys.items())])
    run_plan(make_plan(settings, out, with_controls=True), out, "ranking")
    write_report(out)
    ranking = Ranking.of(Comparison.load(out))
    print_table(
        [*ranking.headings, *(column.label for column in ranking.columns)],
        (
            [*ranking.shown(row), *(figure(cell.harm if cell else None) for cell in row.cells)]
            for row in ranking.rows
        ),
    )
    print(*ranking.notes(), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
