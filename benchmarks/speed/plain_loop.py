"""The training and evaluation of a run's rounds, with no Flower, defense or records."""

import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.speed import plain_training
from benchmarks.speed.measuring import seconds
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.numerics.threads import cores

Trained = tuple[Model, int]
Starmap = Callable[[Callable[..., Trained], Iterable[Any]], Iterable[Trained]]
Schedule = Sequence[Sequence[int]]


def round_times(folder: str, schedule: Schedule) -> list[float]:
    """With a process for each core. `schedule` has each round's clients."""
    with multiprocessing.get_context("spawn").Pool(cores(), torch.set_num_threads, (1,)) as pool:
        return _rounds(folder, schedule, partial(pool.starmap, chunksize=1))


def _train(folder: str, client: int, model: Model) -> Trained:
    """Arrays travel between processes faster than tensors do."""
    state, count = plain_training.train(folder, client, _tensors(model))
    return _arrays(state), count


def _rounds(folder: str, schedule: Schedule, run_all: Starmap) -> list[float]:
    model = _arrays(plain_training.model(folder).state_dict())

    def one_round(clients: Sequence[int]) -> None:
        trained, counts = zip(*run_all(_train, [(folder, c, model) for c in clients]), strict=True)
        for name in model:
            model[name] = np.average([own[name] for own in trained], axis=0, weights=counts)
        plain_training.accuracy(folder, _tensors(model))

    return [seconds(partial(one_round, clients)) for clients in schedule]


def _arrays(state: plain_training.State) -> dict[str, Any]:
    return {name: value.numpy().copy() for name, value in state.items()}


def _tensors(model: Model) -> plain_training.State:
    return {name: torch.as_tensor(array) for name, array in model.items()}
