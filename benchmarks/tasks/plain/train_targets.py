"""FedAvg for a number, labels, a rare class or signals, as one would write it without fedthorn.

python train_targets.py KIND FILE ROUNDS BATCH
"""

import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.tasks.plain.networks import Binned, Signals, perceptron

CLIENTS = 10
Problem = tuple[Tensor, Tensor, nn.Module, Callable[[Tensor, Tensor], Tensor]]


def table(kind: str, path: str) -> Problem:
    import pandas

    rows = pandas.read_csv(path)
    if kind == "rare":
        labels = torch.tensor((rows.pop("outcome") == "fraud").to_numpy(np.int64))
    else:
        days, found = rows.pop("days"), rows.pop("complications")
        wanted = (days - days.mean()) / days.std() if kind == "number" else found.str.get_dummies()
        labels = torch.tensor(wanted.to_numpy(np.float32)).reshape(len(rows), -1)
    numbers = rows.select_dtypes("number").columns
    rows[numbers] = (rows[numbers] - rows[numbers].mean()) / rows[numbers].std()
    inputs = torch.tensor(pandas.get_dummies(rows).to_numpy(np.float32))
    if kind == "rare":
        loss = nn.CrossEntropyLoss(labels.bincount() ** -0.5)
        return inputs, labels, perceptron(inputs.shape[1], 2), loss
    binned = Binned(list(range(len(numbers))))
    model = nn.Sequential(binned, perceptron(binned(inputs[:1]).shape[1], labels.shape[1]))
    return inputs, labels, model, nn.HuberLoss() if kind == "number" else nn.BCEWithLogitsLoss()


def signals(path: str) -> Problem:
    with np.load(path) as file:
        inputs, (classes, labels) = file["inputs"], np.unique(file["labels"], return_inverse=True)
    inputs = (inputs - inputs.mean((0, 2), keepdims=True)) / inputs.std((0, 2), keepdims=True)
    model = Signals(len(classes))
    return torch.tensor(inputs), torch.tensor(labels), model, functional.cross_entropy


def main(kind: str, path: str, rounds: int, batch_size: int) -> None:
    inputs, labels, model, loss = signals(path) if kind == "signals" else table(kind, path)
    test, train = torch.randperm(len(labels)).tensor_split([len(labels) // 5])
    for _ in range(rounds):
        start, trained = {k: v.clone() for k, v in model.train().state_dict().items()}, []
        for share in train.tensor_split(CLIENTS):
            model.load_state_dict(start)
            optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=5e-4)
            for rows in share[torch.randperm(len(share))].split(batch_size):
                optimizer.zero_grad()
                loss(model(inputs[rows]), labels[rows]).backward()
                optimizer.step()
            trained.append({k: v.clone() for k, v in model.state_dict().items()})
        model.load_state_dict({k: sum(own[k] for own in trained) / CLIENTS for k in start})
        with torch.no_grad():
            outputs = torch.cat([model.eval()(part) for part in inputs[test].split(1024)])
            print(float(loss(outputs, labels[test])))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
