"""The default models of tables and of the made-up ECG strips, in plain PyTorch."""

from collections import OrderedDict

import torch
from torch import Tensor, nn


def perceptron(inputs: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(32, outputs))


class Binned(nn.Module):
    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.columns, self.bins = torch.tensor(columns), torch.arange(61)

    def forward(self, rows: Tensor) -> Tensor:
        places = (rows[:, self.columns, None].clamp(-3, 3) + 3) * 10
        return torch.cat([rows, (1 - (places - self.bins).abs()).relu().flatten(1)], dim=1)


class Signals(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        layers, widths = OrderedDict[str, nn.Module](), (2, 16, 32, 32, 64)
        for at, side in enumerate((9, 5, 5, 5), 1):
            layers[f"conv{at}"] = nn.Conv1d(widths[at - 1], widths[at], side, 2, side // 2)
            layers[f"norm{at}"], layers[f"relu{at}"] = nn.BatchNorm1d(widths[at]), nn.ReLU()
        self.body = nn.Sequential(layers)
        self.hidden, self.output = nn.Linear(64 * 18, 64), nn.Linear(64, outputs)

    def forward(self, signals: Tensor) -> Tensor:
        found = self.body(signals)
        pooled = torch.cat([found.mean(dim=2), found.amax(dim=2), found.flatten(1) / 4], dim=1)
        outputs: Tensor = self.output(self.hidden(pooled).relu())
        return outputs
