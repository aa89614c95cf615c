import numpy as np

from fedthorn.attacks.attack import AttackContext, Scenario
from fedthorn.attacks.triggers import make_trigger
from fedthorn.tasks.examples import Examples


def context(trigger="square", rank=0, attackers=4, dataset="mnist", rate=0.5, words=None, source=0):
    scenario = Scenario(dataset, 10, source, 5, rate, attackers, words, make_trigger(trigger))
    rngs = np.random.default_rng(1), np.random.default_rng(2)
    return AttackContext(scenario, 1, rank, *rngs, np.zeros(1), 5, 0.2, *[None] * 5)


def blank(side=28, count=40):
    return Examples(np.zeros((count, 1, side, side), "uint8"), np.arange(count) % 10)
