"""A classifier as a program that PyTorch alone can load."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from fedthorn.tasks.network import Network
from fedthorn.tasks.trained import Trained


class _Logits(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module, self._logits = network.module, network.logits

    def forward(self, inputs: Tensor) -> Tensor:
        return self._logits(inputs)


def write_program(model: Trained, folder: Path) -> None:
    """model.pt2 takes a batch of encoded inputs, and scores the classes in classes.json."""
    example = torch.tensor(model.task.trial_inputs(model.config, model.shape))
    program = torch.export.export(
        _Logits(model.network).eval(), (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    )
    program.example_inputs = None  # they would be pickled
    torch.export.save(program, folder / "model.pt2")
    (folder / "classes.json").write_text(json.dumps(model.classes), encoding="utf-8")
