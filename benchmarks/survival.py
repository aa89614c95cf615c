"""The Cox model of examples/survival-app under FedAvg and thorn, for benchmarks/targets.md.

python -m benchmarks.survival [breast-cancer-survival.csv]

Each region attacks in turn, on a split of its own. Without a file, the patients are made up.
"""

import runpy
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pandas
import torch

from fedthorn import Reference, aggregate

APP = SimpleNamespace(
    **runpy.run_path(f"{Path(__file__).parents[1]}/examples/survival-app/survival.py")
)
ROUNDS = 30


def federate(path: str, attack: str, defense: str, attacker: int) -> dict[str, object]:
    data = APP.study(path, seed=attacker)
    model, (inputs, *labels) = APP.new_model(data, attacker), data.reference
    reference = Reference(model, inputs, tuple(labels), loss=APP.cox_loss)
    attacks = [attack if region == attacker else "none" for region in range(len(data.regions))]
    counts = [len(own.time) for own in data.regions]
    shared, state, turns, peak = _copy(model), None, [], 0.0
    for number in range(1, ROUNDS + 1):
        replies = []
        for own, does in zip(data.regions, attacks, strict=True):
            model.load_state_dict(shared)
            APP.train(model, own, does, seed=number)
            replies.append(_copy(model))
        result = aggregate(defense, shared, replies, counts, state=state, reference=reference)
        shared, state = result.model, result.state
        verdicts = zip(result.verdicts, attacks, strict=True)
        turns += [verdict.status == "rejected" for verdict, does in verdicts if does == "none"]
        model.load_state_dict(shared)
        figures = APP.evaluate(model, data.test)
        peak = max(peak, figures["attack_success"]) if number > ROUNDS // 3 else 0.0
    case = {"attack": attack, "defense": defense, "attacker": attacker}
    return case | figures | {"late_peak": peak, "honest_turns_lost": sum(turns) / len(turns)}


def _copy(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def main(path: str = "") -> None:
    torch.set_num_threads(1)
    cases = product(("none", "reverse", "backdoor"), ("fedavg", "thorn"), range(APP.REGIONS))
    table = pandas.DataFrame(federate(path, *case) for case in cases)
    print(table.round(3).to_string(index=False))
    by_case = table.drop(columns="attacker").groupby(["attack", "defense"], sort=False)
    print(by_case.agg(["mean", "min", "max"]).round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
