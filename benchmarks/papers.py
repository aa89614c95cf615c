"""Both papers' experiments at full size, with our figures beside theirs. It needs a GPU.

python -m benchmarks.papers runs/papers data-dir=DATA_DIR [key=value ...]

Started again, it keeps finished runs, and the others go on after their last finished round.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.measuring import print_table
from fedthorn.cli.detector_results import print_held_out
from fedthorn.cli.progress import display
from fedthorn.config.specs import Spec
from fedthorn.detectors.gate.training.evaluation import figures
from fedthorn.detectors.gate.training.fitting import Split, Trainer
from fedthorn.detectors.gate.training.tables import Table
from fedthorn.errors import InputError, RunError
from fedthorn.launch import environment
from fedthorn.launch.plan import combinations, make_plan
from fedthorn.reporting.comparison import INDEX, Comparison, Group
from fedthorn.workflows.collect import collect, write_tables
from fedthorn.workflows.training import train_plan

CONFIGS = Path(__file__).parents[1] / "examples/paper"
# Neither paper has a second opinion or an audit, so no time goes into them.
COMMON = ["second-opinion=off", "history-mb=0"]
# With `device=auto`, a card that PyTorch cannot see would leave the runs on the CPU for months.
FULL = ["device=cuda", "precision=mixed"]
FEDDLAD = ["defense=feddlad", "reference=0"]
# The gate's figures need no accuracy, and the test set is as large as the training set.
GATE = ["evaluate-every=10"]

# Attack success and accuracy on CIFAR-10, from the FedDLAD paper's tables 2 and 1.
FEDDLAD_PAPER = {
    ("iid", "cba", "fedavg"): (0.866, 0.802),
    ("iid", "cba", "feddlad"): (0.033, 0.793),
    ("iid", "dba", "fedavg"): (0.860, 0.800),
    ("iid", "dba", "feddlad"): (0.002, 0.791),
    ("iid", "spa", "fedavg"): (0.764, 0.801),
    ("iid", "spa", "feddlad"): (0.002, 0.795),
    ("dirichlet(alpha=0.5)", "cba", "fedavg"): (0.854, 0.778),
    ("dirichlet(alpha=0.5)", "cba", "feddlad"): (0.025, 0.746),
}
# Accuracy, from tables II and I of Berns, Akai and Kuribayashi.
CLASSIFIERS = ("random-forest", "logistic-regression", "svm", "gradient-boosting", "xgboost")
GATE_PAPER = {
    "paper": (0.96, 0.97, 0.98, 0.96, 0.93),
    "first-weight": (0.69, 0.74, 0.82, 0.69, 0.69),
}

TINY = ["rounds=3", "clients=10", "samples-per-client=16", "test-samples=50"]
TINY_FEDDLAD = [*TINY, "local-epochs=1"]
TINY_GATE = [*TINY, "max-tokens=16", "model=hf:google/bert_uncased_L-2_H-128_A-2"]
RUNS_OF_EACH_KIND, TINY_RUNS = 10, 3


def merged(*arguments: str) -> list[str]:
    """The last value of each key."""
    return list({argument.partition("=")[0]: argument for argument in arguments}.values())


def train_feddlad(out: Path, settings: Sequence[str]) -> None:
    runs = [
        run
        for config in ("table2.toml", "cifar10.toml")
        for run in combinations([str(CONFIGS / config), *settings])
    ]
    train_plan(make_plan(runs, out, with_controls=True), out, "feddlad", display)


def show_feddlad(comparison: Comparison) -> None:
    def row(group: Group) -> list[str]:
        config = group.config
        case = config.partition, Spec.parse(config.attack).name, config.defense
        rounds = min(run.summary.get("rounds", 0) for run in group.runs)
        return [
            *case,
            f"{rounds} of {config.rounds}",
            " / ".join(f"{value:.3f}" for value in FEDDLAD_PAPER.get(case, ())) or "-",
            f"{group.shown('attack_success')} / {group.shown('accuracy')}",
            group.shown("attack_success_peak"),
        ]

    print("FedDLAD: attack success / accuracy\n")
    print_table(
        ["Partition", "Attack", "Defense", "Rounds", "Paper", "Ours", "Our peak success"],
        map(row, comparison.groups),
    )


def show_gate(out: Path) -> None:
    def accuracy(table: Table, classifier: str, split: Split) -> float:
        scores = Trainer(table, classifier, split=split).held_out_scores()
        return figures(table.rounds(scores), threshold=0.5)["accuracy"] or 0.0

    def cell(table: Table, classifier: str, split: Split) -> str:
        control = accuracy(table.with_shuffled_labels(0), classifier, split)
        return f"{accuracy(table, classifier, split):.2f} ({control:.2f})"

    finished = write_tables(out)
    print(f"The gate: {len(finished)} finished run(s)\n")
    if not finished:
        return
    print_held_out("default", [out], seed=0)
    rows = []
    splits: list[Split] = ["round", "run"]
    for features, theirs in GATE_PAPER.items():
        table = Table.read([out], features)
        if min((table.frame.groupby("run")["poisoned"].max() == n).sum() for n in (0, 1)) < 2:
            print("The paper's table needs two normal and two poisoned runs.")
            return
        rows.append([features, "Paper", *(f"{value:.2f}" for value in theirs)])
        rows += [
            [features, f"Ours, split by {split}", *(cell(table, n, split) for n in CLASSIFIERS)]
            for split in splits
        ]
    print("Accuracy, and in brackets the same with shuffled run labels\n")
    print_table(["Features", "", *CLASSIFIERS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", help="key=value, for every run")
    parser.add_argument("--only", choices=["feddlad", "gate"])
    parser.add_argument("--tiny", action="store_true", help="a trial that fits a CPU")
    parser.add_argument("--show", action="store_true", help="print what is there; train nothing")
    given = parser.parse_intermixed_args()
    # A trial's runs must never count among the real ones.
    out = given.out.resolve() / ("tiny" if given.tiny else "full")
    feddlad, gate = out / "feddlad", out / "gate"
    if given.show and not out.is_dir():
        raise InputError(f"{out} holds no runs yet.")

    def settings(own: list[str], tiny: list[str]) -> list[str]:
        return merged(*COMMON, *own, *(tiny if given.tiny else FULL), *given.settings)

    comparison = None
    if given.only != "gate":
        if not given.show:
            train_feddlad(feddlad, settings(FEDDLAD, TINY_FEDDLAD))
        if (feddlad / INDEX).is_file():
            show_feddlad(comparison := Comparison.load(feddlad))
    if given.only != "feddlad":
        if not given.show:
            arguments = [str(CONFIGS / "imdb-distilbert.toml"), *settings(GATE, TINY_GATE)]
            collect(arguments, TINY_RUNS if given.tiny else RUNS_OF_EACH_KIND, gate, display)
        if (gate / INDEX).is_file():
            show_gate(gate)
    if comparison and not given.show:
        comparison.raise_for(comparison.without_result)


if __name__ == "__main__":
    environment.keep_local()
    try:
        main()
    except (InputError, RunError) as error:
        raise SystemExit(str(error)) from None
