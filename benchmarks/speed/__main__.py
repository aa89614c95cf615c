"""Every figure in benchmarks/speed.md: python -m benchmarks.speed --data-dir DIR [PART...]

Run it on an idle Linux machine with 20 GB of free memory. Each part prints Markdown tables.
"""

import argparse
from pathlib import Path

from benchmarks.speed import (
    aggregation,
    deployed,
    entrances,
    memory,
    reference,
    release,
    rivals,
    sorting,
    whole_runs,
)
from fedthorn.strategies.numerics.threads import cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {
        "aggregation": lambda: aggregation.measure(options.cases),
        "rivals": lambda: rivals.measure(options.only),
        "sorting": sorting.measure,
        "release": release.measure,
        "round": lambda: reference.round_time(options.data_dir, options.only),
        "colluding": lambda: reference.colluding(options.data_dir),
        "reference": lambda: reference.whole_command(options.data_dir),
        "clients": lambda: memory.measure(options.ways, options.rounds),
        "deployed": deployed.measure,
        "start": whole_runs.start_up,
        "engines": lambda: whole_runs.engines(options.other_checkout),
        # Last, since it keeps this process to one core.
        "entrances": lambda: entrances.measure(options.only, options.keep_in),
    }
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--cases", nargs="+", choices=aggregation.CASES, default=aggregation.CASES)
    parser.add_argument("--only", default="", help="Of rivals, round or entrances, what to time")
    parser.add_argument("--keep-in", type=Path, help="A new folder for the entrances' files")
    parser.add_argument("--ways", nargs="+", choices=memory.WAYS, default=memory.WAYS)
    parser.add_argument("--rounds", type=int, default=memory.ROUNDS, help="Of the part clients")
    parser.add_argument(
        "--data-dir", type=Path, help="With Fashion-MNIST's IDX files and adult.csv"
    )
    parser.add_argument("--other-checkout", type=Path, help="Another version, to time beside this")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"unknown part {unknown.pop()}; choose from {', '.join(parts)}")
    print(f"{cores()} cores")
    for name in options.parts or parts:
        print(f"\n## {name}\n", flush=True)
        parts[name]()


if __name__ == "__main__":
    main()
