"""The reference setting's training in plain PyTorch, with channels last and fused steps.

It imports nothing of fedthorn, and reads the very same examples from a folder of NumPy files.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

State = dict[str, Tensor]


@cache
def model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(inplace=True), nn.Linear(64, 10)),
    ).to(memory_format=torch.channels_last)


@cache
def examples(folder: str, part: int | str) -> tuple[Tensor, Tensor]:
    with np.load(Path(folder, f"{part}.npz")) as arrays:
        return torch.from_numpy(arrays["inputs"]), torch.from_numpy(arrays["labels"])


def train(folder: str, client: int, state: State) -> tuple[State, int]:
    network, (inputs, labels) = model().train(), examples(folder, client)
    network.load_state_dict(state)
    optimizer = torch.optim.SGD(network.parameters(), 0.02, 0.9, weight_decay=5e-4, fused=True)
    for rows in torch.randperm(len(labels)).split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs[rows] / 255), labels[rows]).backward()
        optimizer.step()
    return {name: value.clone() for name, value in network.state_dict().items()}, len(labels)


@torch.no_grad()
def accuracy(folder: str, state: State) -> float:
    network, (inputs, labels) = model().eval(), examples(folder, "test")
    network.load_state_dict(state)
    answers = torch.cat([network(batch / 255).argmax(dim=1) for batch in inputs.split(128)])
    return float((answers == labels).float().mean())
