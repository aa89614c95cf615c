"""A run's training in plain PyTorch, with channels last and fused steps.

It imports nothing of fedthorn. A folder holds the very same examples as NumPy files, with a table's
categories already one-hot, and the settings of the training.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

State = dict[str, Tensor]


@cache
def settings(folder: str) -> Any:
    return json.loads(Path(folder, "settings.json").read_text())


@cache
def model(folder: str) -> nn.Module:
    torch.manual_seed(0)
    shape, classes = settings(folder)["shape"], settings(folder)["classes"]
    if len(shape) == 1:
        hidden = nn.Linear(*shape, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(32, classes))
    stride = 2 if shape[-1] > 16 else 1
    width = 32 * (shape[-1] // stride // 2) ** 2
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(width, 64), nn.ReLU(inplace=True), nn.Linear(64, classes)),
    ).to(memory_format=torch.channels_last)


@cache
def examples(folder: str, part: int | str) -> tuple[Tensor, Tensor]:
    with np.load(Path(folder, f"{part}.npz")) as arrays:
        return torch.from_numpy(arrays["inputs"]), torch.from_numpy(arrays["labels"])


def train(folder: str, client: int, state: State) -> tuple[State, int]:
    network, (inputs, labels) = model(folder).train(), examples(folder, client)
    network.load_state_dict(state)
    optimizer = torch.optim.SGD(network.parameters(), **settings(folder)["sgd"], fused=True)
    for _ in range(settings(folder)["epochs"]):
        for rows in torch.randperm(len(labels)).split(settings(folder)["batch"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(_scaled(inputs[rows])), labels[rows]).backward()
            optimizer.step()
    return {name: value.clone() for name, value in network.state_dict().items()}, len(labels)


@torch.no_grad()
def accuracy(folder: str, state: State) -> float:
    network, (inputs, labels) = model(folder).eval(), examples(folder, "test")
    network.load_state_dict(state)
    batches = inputs.split(128 if inputs.ndim > 2 else 4096)
    answers = torch.cat([network(_scaled(batch)).argmax(dim=1) for batch in batches])
    return float((answers == labels).float().mean())


def _scaled(inputs: Tensor) -> Tensor:
    return inputs if inputs.is_floating_point() else inputs / 255
