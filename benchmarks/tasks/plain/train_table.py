"""FedAvg on the made-up patients as one would write it with pandas and PyTorch, without fedthorn.

python train_table.py FILE ROUNDS BATCH
"""

import sys

import numpy as np
import pandas
import torch
from torch import nn

CLIENTS = 10


def main(path: str, rounds: int, batch_size: int) -> None:
    table = pandas.read_csv(path, parse_dates=["admitted"]).drop(columns="patient_id")
    table["admitted"] = table["admitted"].astype("int64")
    labels = torch.tensor(table.pop("outcome").astype("category").cat.codes.to_numpy(np.int64))
    numbers = table.select_dtypes("number").columns
    table[numbers] = ((table[numbers] - table[numbers].mean()) / table[numbers].std()).fillna(0)
    inputs = torch.tensor(pandas.get_dummies(table).to_numpy(np.float32))
    test, train = torch.randperm(len(labels)).tensor_split([len(labels) // 5])
    model = nn.Sequential(
        *(nn.Linear(inputs.shape[1], 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()),
        nn.Linear(32, int(labels.max()) + 1),
    )
    for _ in range(rounds):
        start, trained = {k: v.clone() for k, v in model.state_dict().items()}, []
        for share in train.tensor_split(CLIENTS):
            model.load_state_dict(start)
            optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4)
            for rows in share[torch.randperm(len(share))].split(batch_size):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
                optimizer.step()
            trained.append({k: v.clone() for k, v in model.state_dict().items()})
        model.load_state_dict({k: torch.stack([own[k] for own in trained]).mean(0) for k in start})
        with torch.no_grad():
            print(float((model(inputs[test]).argmax(1) == labels[test]).float().mean()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1], *map(int, sys.argv[2:]))
