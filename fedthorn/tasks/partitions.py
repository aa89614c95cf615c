"""Sharing the training rows among clients, with flwr-datasets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.specs import Positive, build
from fedthorn.errors import InputError
from fedthorn.tasks.examples import Rows


@dataclass(frozen=True)
class Iid:
    """Equal shares of the shuffled data."""

    def partitioner(self, clients: int, seed: int) -> Any:
        from flwr_datasets.partitioner import IidPartitioner

        return IidPartitioner(clients)


@dataclass(frozen=True)
class Dirichlet:
    """Each class is spread unevenly over the clients; a smaller alpha is more uneven."""

    alpha: Positive = 0.5

    def partitioner(self, clients: int, seed: int) -> Any:
        from flwr_datasets.partitioner import DirichletPartitioner

        return DirichletPartitioner(
            clients, "label", float(self.alpha), min_partition_size=0, seed=seed
        )


PARTITIONS = {"iid": Iid, "dirichlet": Dirichlet}


def make_partition(spec: str) -> Iid | Dirichlet:
    partition = build("partition", spec, PARTITIONS)
    if not isinstance(partition, Iid | Dirichlet):
        raise InputError("The partition must be iid or dirichlet(alpha=...).")
    return partition


def share_out(
    spec: str, rows: Rows, labels: NDArray[np.int64], clients: int, seed: int
) -> list[Rows]:
    """Disjoint shares that together hold all of `rows`. A share may be empty."""
    from datasets import Dataset

    partitioner = make_partition(spec).partitioner(clients, seed)
    partitioner.dataset = Dataset.from_dict({"row": rows, "label": labels[rows]})
    return [
        np.array(partitioner.load_partition(client).to_dict()["row"], dtype=np.intp)
        for client in range(clients)
    ]
