"""The training and evaluation of a run's rounds, with no Flower, validation or records."""

import multiprocessing
from collections.abc import Callable, Iterable
from functools import partial
from itertools import starmap
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.speed.measuring import seconds
from fedthorn.config.schema import Config
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.numerics.sampling import sampled
from fedthorn.strategies.numerics.threads import cores
from fedthorn.tasks.data import prepare
from fedthorn.tasks.learner import make_learner, steps_per_epoch

Starmap = Callable[[Callable[..., Model], Iterable[Any]], Iterable[Model]]


def round_times(config: Config) -> dict[str, float]:
    """The median round, for both ways of using every core."""
    with multiprocessing.get_context("spawn").Pool(cores(), torch.set_num_threads, (1,)) as pool:
        in_processes = _median_round(config, partial(pool.starmap, chunksize=1))
    return {"a process": in_processes, "a thread": _median_round(config, starmap)}


def _train(config: Config, model: Model, client: int) -> Model:
    data = prepare(config)
    learner, share = make_learner(config, data), data.share(client)
    learner.load(model)
    learner.train(share, 0, config.local_epochs * steps_per_epoch(len(share), config.batch_size))
    return learner.arrays()


def _median_round(config: Config, run_all: Starmap) -> float:
    data = prepare(config)
    learner = make_learner(config, data)
    model = dict(learner.initial)

    def one_round(number: int) -> None:
        clients = sampled(data.active, config.sampled_of(config.clients), config.seed, number)
        trained = list(run_all(_train, [(config, model, client) for client in clients]))
        counts = [len(data.shares[client]) for client in clients]
        for name in model:
            model[name] = np.average([own[name] for own in trained], axis=0, weights=counts)
        learner.load(model)
        learner.logits(data.test)

    times = [seconds(partial(one_round, number + 1)) for number in range(config.rounds)]
    return median(times[2:])
