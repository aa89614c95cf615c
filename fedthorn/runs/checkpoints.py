"""All that a run needs to go on after a round, in two files: the model, and the private rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedthorn.runs.formats import Arrays, read_arrays, reading, write_arrays


@dataclass(frozen=True)
class Checkpoint:
    """
    Attributes:
        parts: Named arrays: the "model", and the state of whatever else remembers past rounds.
        memory: The rest of that state, such as a secret seed.
    """

    round: int
    parts: Mapping[str, Arrays]
    memory: Mapping[str, Any] = field(default_factory=dict)
    format: int | None = None


@dataclass(frozen=True)
class Checkpoints:
    public: Path
    private: Path

    def file(self, round_: int) -> Path:
        return self.public / f"round-{round_}.safetensors"

    def rounds(self) -> list[int]:
        numbers = (file.stem.removeprefix("round-") for file in self.public.glob("round-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def save(self, checkpoint: Checkpoint) -> None:
        """Write the new one before removing any, and keep the one before it."""
        path, others = self.file(checkpoint.round), dict(checkpoint.parts)
        model = {"model": others.pop("model")}
        _write(self.private / path.name, others, checkpoint.memory)
        _write(path, model, {})
        for old in self.rounds():
            if old < checkpoint.round - 1:
                (self.private / self.file(old).name).unlink(missing_ok=True)
                self.file(old).unlink()

    def load(self, round_: int) -> Checkpoint:
        path = self.file(round_)
        parts, facts = _read(path)
        if facts["format"] > 1:
            others, facts = _read(self.private / path.name)
            parts |= others
        return Checkpoint(round_, parts, facts["memory"], facts["format"])


def _write(path: Path, parts: Mapping[str, Arrays], memory: Mapping[str, Any]) -> None:
    arrays = {f"{part}/{k}": v for part, named in parts.items() for k, v in named.items()}
    names = {part: list(named) for part, named in parts.items()}
    path.parent.mkdir(exist_ok=True)
    write_arrays(path, "checkpoint", arrays, {"names": names, "memory": memory})


def _read(path: Path) -> tuple[dict[str, Arrays], dict[str, Any]]:
    arrays, facts = read_arrays(path, "checkpoint")
    with reading(path):
        named = facts["names"].items()
        return {part: {k: arrays[f"{part}/{k}"] for k in names} for part, names in named}, facts
