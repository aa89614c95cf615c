"""How an exported folder's predict.py reads arrays."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .schema import ArraySchema


class ExportedModel:
    def __init__(self, folder: Path, *, checked: bool) -> None:
        self.schema = ArraySchema.parse((folder / "arrays.json").read_text(encoding="utf-8"))
        program = folder / ("answers.pt2" if checked else "model.pt2")
        self.model, self.checked = torch.export.load(program).module(), checked

    def prepare(self, inputs: object) -> torch.Tensor:
        """What model.pt2 takes, from an .npz or .npy file, or an array."""
        return torch.from_numpy(self.schema.prepare(inputs))

    def outputs(self, inputs: object) -> Iterator[Any]:
        return map(self.model, filter(len, torch.split(self.prepare(inputs), 128)))

    def given(self, arguments: list[str]) -> list[str]:
        return arguments if len(arguments) == 1 else []
