"""The feature tables of a collection: written by `collect`, read by `train` and `evaluate`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas
from numpy.typing import NDArray

from fedthorn.detectors.gate import confidence
from fedthorn.detectors.gate.features import peer
from fedthorn.detectors.gate.features.statistics import FIRST_WEIGHT
from fedthorn.detectors.gate.node_score import NodeScore
from fedthorn.errors import InputError
from fedthorn.runs.formats import DamagedError, read_json, reading
from fedthorn.strategies.numerics.arrays import Matrix, Vector

INDEX = "collection.json"
FILES = {
    "peer": "nodes.csv",
    "paper": "rounds.csv",
    "first-weight": "rounds.csv",
    "paper-pooled": "runs.csv",
}
# Every table has these. nodes.csv also has the client and, unless it is from an earlier release,
# what the reference examples say. The other columns are features.
FACTS = ("run", "round", "poisoned")


@dataclass(frozen=True)
class Table:
    """Rows of features, each with its run, round and label. `runs` describes each run."""

    features: str
    names: list[str]
    frame: pandas.DataFrame
    runs: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, folders: Sequence[Path], features: str) -> Self:
        frames, runs = [], dict[str, Any]()
        for folder in folders:
            listed, lengths = _read_index(folder)
            frame = _read_csv(folder / FILES[features], lengths.get(FILES[features], 0))
            if unlisted := set(frame["run"]) - listed.keys():
                raise InputError(f"{folder / INDEX} does not list the run {min(unlisted)}.")
            frames.append(frame[~frame["run"].isin(runs)])
            runs |= listed
        frame = pandas.concat(frames).sort_values(
            ["run", "round"], kind="stable", ignore_index=True
        )
        runs = {run: runs[run] for run in frame["run"].unique()}
        if features != "peer" and len({json.dumps(run["layers"]) for run in runs.values()}) > 1:
            raise InputError(
                f"The {features} features describe one model, but these runs use several."
            )
        names = [
            name for name in frame.columns if name not in (*FACTS, "client", *confidence.NAMES)
        ]
        if features in ("paper", "first-weight"):
            names = [n for n in names if n.endswith(f":{FIRST_WEIGHT}") == (features != "paper")]
        if not len(frame):
            raise InputError(
                f"There are no rows of {features} features. Peer features need "
                f"{peer.MIN_NODES} nodes or more in a round."
            )
        if frame[names].isna().any(axis=None):
            raise InputError("The collections have different columns. Collect them again.")
        return cls(features, names, frame, runs)

    def rows(self, names: Sequence[str] | None = None) -> Matrix:
        if missing := set(names or ()) - set(self.names):
            raise InputError(
                f"The collection lacks the detector's feature '{min(missing)}'. If an earlier "
                "fedthorn made it, repeat its `detector collect` command: finished runs are kept."
            )
        rows: Matrix = self.frame[list(names or self.names)].to_numpy(float)
        return rows

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.asarray(self.frame["poisoned"], dtype=np.int64)

    def describe(self, fact: str) -> NDArray[Any]:
        """One fact about each row's run."""
        return np.array([self.runs[run][fact] for run in self.frame["run"]])

    def _reference(self) -> Matrix:
        rows: Matrix = self.frame.reindex(columns=confidence.NAMES).fillna(0).to_numpy(float)
        return rows

    @property
    def has_reference(self) -> bool:
        return bool(self._reference().any())

    def without_reference(self) -> Self:
        """As the gate would see these runs on a server with no reference examples."""
        return replace(self, frame=self.frame.drop(columns=[*confidence.NAMES], errors="ignore"))

    def at_gate(self, scores: Vector, threshold: float) -> Vector:
        """A classifier's score for each row, as the gate would have given it."""
        if self.features != "peer":
            return scores
        scores = confidence.adjusted(scores, self._reference(), threshold)
        given, nodes = [], dict[object, NodeScore]()
        turns = zip(self.frame["run"], self.frame["client"], strict=True)
        for node, own in zip(turns, scores.tolist(), strict=True):  # in the order of rounds
            nodes[node] = nodes.get(node, NodeScore()).after(own, threshold)
            given.append(nodes[node].score)
        return np.array(given)

    def rounds(self, scores: Vector) -> pandas.DataFrame:
        """One row for each round. It is poisoned if any node is, and scores as its worst node."""
        scored = self.frame[list(FACTS)].assign(score=scores, condition=self.describe("condition"))
        return scored.groupby(["condition", "run", "round"], as_index=False).max()

    def with_shuffled_labels(self, seed: int) -> Self:
        """The control: each run takes the label of a random run, and any node as its attacker."""
        rng, frame = np.random.default_rng(seed), self.frame.assign(poisoned=0)
        true_labels = self.frame.groupby("run")["poisoned"].max()
        for run in true_labels.index[rng.permutation(true_labels.to_numpy()) == 1]:
            rows = frame["run"] == run
            if "client" in frame:
                rows &= frame["client"] == rng.choice(frame["client"][rows].unique())
            frame.loc[rows, "poisoned"] = 1
        return replace(self, frame=frame)


def _read_index(folder: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Each run's description, and each table's length. Tables may pass through a spreadsheet."""
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder} is not a collection: it has no {INDEX}. "
            "`fedthorn detector collect` makes one."
        )
    index = read_json(folder / INDEX, "collection")
    with reading(folder / INDEX):
        return dict(index["runs"]), index.get("rows", {})


def _read_csv(path: Path, length: int) -> pandas.DataFrame:
    path = path if path.exists() else path.with_suffix(".csv.gz")
    advice = "Run `fedthorn detector collect` again to rebuild it."
    try:
        frame = pandas.read_csv(path, dtype={"run": str, "client": str}).dropna(how="all")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}. {advice}") from None
    if missing := [name for name in FACTS if name not in frame]:
        raise InputError(f"{path} has no column '{missing[0]}'. {advice}")
    for name in frame.columns.difference(["run", "client"]):
        numbers = pandas.to_numeric(frame[name], errors="coerce").astype(float)
        bad = ~(numbers.isin([0, 1]) if name == "poisoned" else np.isfinite(numbers))
        if bad.any():
            raise InputError(f"{path}, row {bad.idxmax() + 2} has a bad '{name}'. {advice}")
    if len(frame) < length:
        raise DamagedError(path, f"it holds {len(frame)} of its {length} rows", advice)
    return frame
