"""The tables of benchmarks/second-opinion.md: python -m benchmarks.second_opinion --data-dir DIR

DIR holds adult.csv, imdb.csv, heart.csv, sentences.csv, pacs/SITE/CLASS/, and Fashion-MNIST and
CIFAR-10 or room for them. With --targets it holds parkinsons.csv, ecg.npz and the tables
of ethicml_targets.py. Started again, it keeps the runs that it finds.
"""

import argparse
from pathlib import Path

from benchmarks.second_opinion import cases, other_targets, tables
from fedthorn.launch import environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("runs/second-opinion"))
    parser.add_argument("--seed", type=int, default=0, help="Another gives other draws")
    parser.add_argument("--no-training", action="store_true", help="Report what is finished")
    parser.add_argument("--again", action="store_true", help="Refit every second opinion")
    parser.add_argument("--targets", action="store_true", help="A number and several labels")
    parser.add_argument("--no-default", action="store_true", help="Only FedAvg's runs")
    options = parser.parse_args()
    if options.no_default and not options.targets:
        parser.error("--no-default goes with --targets")
    environment.keep_local()
    options.work.mkdir(parents=True, exist_ok=True)
    place = options.seed, options.data_dir.resolve(), options.work.resolve(), not options.no_default
    chosen = cases.OTHER_SERIES if options.targets else cases.SERIES
    while not options.no_training and cases.train_some(*place, chosen):
        pass
    draws = [one for series in chosen for one in cases.draws_of(series, *place)]
    for one in sorted(draws, key=lambda one: one.data):
        if one.counts:
            one.check(again=options.again)
    (other_targets if options.targets else tables).print_tables(draws)


if __name__ == "__main__":
    main()
