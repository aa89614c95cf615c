"""Labelled runs for training a detector, and the feature tables made from their sketches."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from fedthorn.config.schema import Config
from fedthorn.config.specs import Spec
from fedthorn.detectors.gate import confidence
from fedthorn.detectors.gate.features import peer
from fedthorn.detectors.gate.features.sketch import Sketch
from fedthorn.detectors.gate.features.statistics import FIRST_WEIGHT, layer_sizes
from fedthorn.detectors.gate.training import tables
from fedthorn.errors import InputError
from fedthorn.launch.plan import Plan, combinations, make_plan
from fedthorn.reporting.comparison import Comparison, stored_runs, write_csv
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.formats import DamagedError, write_json
from fedthorn.strategies.numerics.running_means import Sums
from fedthorn.workflows.training import Display, train_plan

_DEFAULTS = {"defense": "fedavg", "save-sketches": True}
_POISONED = {"attack": "label-flip", "malicious-fraction": 0.1, "poison-rate": 0.3}


def collect(arguments: Sequence[str], runs_each: int, out: Path, display: Display) -> None:
    found = [path for name in tables.FILES.values() if (path := out / name).exists()]
    if found and not stored_runs(out):
        raise InputError(f"{out} holds {found[0].name}, which a collection would overwrite.")
    plan = plan_collection(arguments, runs_each, out)
    train_plan(plan, out, "collection", display)
    used = write_tables(out, without={name for run in plan.runs for name in run.supersedes})
    display.say(f"Wrote nodes.csv, rounds.csv and runs.csv to {out}, from {len(used)} runs.")
    collected = Comparison.load(out)
    collected.raise_for([run for run in collected.runs if not run.completed])


def plan_collection(arguments: Sequence[str], runs_each: int, out: Path | None = None) -> Plan:
    """Every combination. Without `attack`, both normal and poisoned; without `seed`, new seeds."""
    settings: list[dict[str, object]] = []
    for given in combinations(arguments):
        kinds = [given] if "attack" in given else [given | {"attack": "none"}, given]
        for kind in kinds:
            run = {**_DEFAULTS, **_POISONED, **kind}
            if Spec.parse(str(run["attack"])).name == "none":
                del run["malicious-fraction"], run["poison-rate"]
            if run not in settings:
                settings.append(run)
    seeded = [
        {"seed": number * runs_each + repeat, **run}
        for number, run in enumerate(settings)
        for repeat in range(runs_each)
    ]
    return make_plan(seeded, out, with_controls=False)


def write_tables(folder: Path, without: Collection[str] = ()) -> dict[str, Any]:
    """Rebuild the tables from every finished run in the folder. Returns the runs' descriptions."""
    runs, nodes, rounds = {}, [], []
    for run in stored_runs(folder):
        if run.path.name in without or not (run.config().save_sketches and _is_completed(run)):
            continue
        history = peer.History()
        sums: Sums = {}
        for record in run.records():
            path = run.sketch_file(record["round"])
            if not (record["updated"] or path.is_file()):  # the round missed its quorum
                continue
            try:
                sketch, statistics = Sketch.load(path)
            except DamagedError as error:
                advice = f"Delete {run.path}, and the same command makes that run again."
                raise DamagedError(path, error.problem, advice) from None
            runs[run.path.name] = _describe(run.config()) | {"layers": layer_sizes(sketch.layout)}
            poisoned = [int(client in record["attackers"]) for client in sketch.ids]
            facts = {"run": run.path.name, "round": record["round"]}
            rounds.append(facts | {"poisoned": max(poisoned)} | statistics)
            if len(sketch.ids) >= peer.MIN_NODES:
                features, history = peer.features(sketch, history)
                found, sums = confidence.evidence(sketch, sums)
                rows = np.hstack([features, found]).round(4)
                for client, label, row in zip(sketch.ids, poisoned, rows, strict=True):
                    nodes.append([*facts.values(), label, client, *row.tolist()])
    write_csv(
        folder / "nodes.csv", [*tables.FACTS, "client", *peer.NAMES, *confidence.NAMES], nodes
    )
    by_round = pandas.DataFrame(rounds, columns=None if rounds else tables.FACTS)
    lengths = {"nodes.csv": len(nodes)}
    for name, frame in (("rounds.csv", by_round), ("runs.csv", _pool_rounds(by_round))):
        cells = frame.astype(object).where(frame.notna(), None)
        write_csv(folder / name, list(frame.columns), cells.to_numpy().tolist())
        lengths[name] = len(frame)
    write_json(folder / tables.INDEX, "collection", {"runs": runs, "rows": lengths})
    return runs


def _is_completed(run: RunFolder) -> bool:
    return bool(run.summary()["status"] == "completed")


def _pool_rounds(rounds: pandas.DataFrame) -> pandas.DataFrame:
    """The paper's one vector for a run: each statistic's mean, spread and range over the rounds."""
    by_run = rounds.groupby("run")
    names = [n for n in rounds.columns if n not in tables.FACTS and not n.endswith(FIRST_WEIGHT)]
    values = by_run[names]
    pools = {
        "mean": values.mean(),
        "std": values.std(ddof=0),
        "min": values.min(),
        "max": values.max(),
    }
    columns = [frame.add_suffix(f":{pool}") for pool, frame in pools.items()]
    return pandas.concat([by_run[["round", "poisoned"]].max(), *columns], axis=1).reset_index()


def _describe(config: Config) -> dict[str, Any]:
    dataset, model = Path(config.dataset).name, Path(config.model.removeprefix("hf:")).name
    setting = f"{dataset}, {model}, {config.clients} nodes, {config.partition}"
    attack = "clean"
    if config.attack != "none":
        attack = f"{config.attack} at {config.poison_rate:g} by {config.malicious_fraction:.0%}"
    return {"seed": config.seed, "setting": setting, "condition": f"{setting}; {attack}"}
