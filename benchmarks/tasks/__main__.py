"""The figures of benchmarks/tasks.md: python -m benchmarks.tasks PART [CASE...] --data-dir DIR

DIR holds adult.csv and imdb.csv (see the scripts of those names), cifar10/{train,test}/CLASS/,
and Fashion-MNIST or room for it. Started again, a part keeps the files and runs that it finds.
"""

import argparse
from contextlib import chdir
from pathlib import Path

from benchmarks.tasks import backdoors, memory, sites, speed
from fedthorn.launch import environment

PARTS = {
    "backdoors": backdoors.attacked_and_honest,
    "central": backdoors.beside_scikit_learn,
    "sites": sites.beside_training_alone,
    "run": speed.training,
    "predict": speed.predicting,
    "images": memory.large_folder,
    "adapters": memory.large_adapters,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="Only rows that begin so")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("runs/tasks"))
    options = parser.parse_args()
    environment.keep_local()
    data = options.data_dir.resolve()
    options.work.mkdir(parents=True, exist_ok=True)
    with chdir(options.work):
        PARTS[options.part](data, tuple(options.cases or [""]))


if __name__ == "__main__":
    main()
