"""All that a run needs to go on after a round: the model, and the defense's and gate's state."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedthorn.errors import InputError, RunError
from fedthorn.runs.files import replacing
from fedthorn.strategies.core.layout import Model

FORMAT = 1

log = logging.getLogger("flwr")


@dataclass(frozen=True)
class Checkpoint:
    """`parts` holds named arrays under "model", "defense" and "gate".

    `memory` is what a deployed server settled at the start, its private seed included.
    """

    round: int
    parts: Mapping[str, Model]
    memory: Mapping[str, Any] = field(default_factory=dict)


def save_arrays(path: Path, arrays: Model, metadata: dict[str, str]) -> None:
    with replacing(path) as scratch:
        save_file({k: np.asarray(v, order="C") for k, v in arrays.items()}, scratch, metadata)


def save_checkpoint(run: Path, checkpoint: Checkpoint) -> None:
    """Write the new one before removing any, and keep the one before it."""
    arrays = {
        f"{part}/{k}": v for part, named in checkpoint.parts.items() for k, v in named.items()
    }
    names = {part: list(named) for part, named in checkpoint.parts.items()}
    facts = {
        "format": FORMAT,
        "round": checkpoint.round,
        "names": names,
        "memory": checkpoint.memory,
    }
    (run / "checkpoints").mkdir(exist_ok=True)
    path = run / "checkpoints" / f"round-{checkpoint.round}.safetensors"
    save_arrays(path, arrays, {"fedthorn": json.dumps(facts)})
    for number, old in _saved(run):
        if number < checkpoint.round - 1:
            old.unlink()


def load_checkpoint(run: Path, recorded_rounds: int) -> Checkpoint | None:
    """The latest one that is whole and has its round's record."""
    saved = _saved(run)
    for number, path in saved:
        if number <= recorded_rounds:
            try:
                return _read(path)
            except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
                log.warning("Skipping the damaged checkpoint %s: %s", path, error)
    if recorded_rounds > 1 or any(number > 1 for number, _ in saved):
        raise RunError(f"{run} has no usable checkpoint for its records. Start a new run.")
    return None


def _saved(run: Path) -> list[tuple[int, Path]]:
    files = (run / "checkpoints").glob("round-*.safetensors")
    return sorted(((int(n), f) for f in files if (n := f.stem[6:]).isdecimal()), reverse=True)


def _read(path: Path) -> Checkpoint:
    with safe_open(path, "numpy") as file:
        facts = json.loads(file.metadata()["fedthorn"])
        if facts["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer fedthorn. Upgrade to resume it.")
        parts = {
            part: {name: file.get_tensor(f"{part}/{name}") for name in names}
            for part, names in facts["names"].items()
        }
    return Checkpoint(facts["round"], parts, facts["memory"])
