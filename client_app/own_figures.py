"""How the final model does on a site's held-out rows, and how the site would do alone."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from fedthorn.data.examples import Examples
from fedthorn.data.groups.grouping import hold_out
from fedthorn.data.groups.near_duplicates import firsts
from fedthorn.data.personal import FEWEST
from fedthorn.models.learner import Learner
from fedthorn.models.site_scores import Answers, Figures, site_scores
from fedthorn.models.training import steps_per_epoch, train_steps
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.federated_data import Data
from fedthorn.tasks.learners import make_learner
from fedthorn.tasks.site_rows import all_own_rows, own_test_rows, seen_test_set

_VALIDATION_SHARE = 0.2


def own_figures(data: Data, client: int, model: Model, *, with_baseline: bool) -> Figures:
    """The model that the site trains alone is measured here, and is neither kept nor sent."""
    if not len(own := own_test_rows(data, client)):
        return {}
    test, groups = seen_test_set(data, client).take(own), data.rows.group[data.rows.test[own]]
    learner, rows = make_learner(data.config, data), np.arange(len(own))
    learner.load(model)
    federated = Answers(learner, test)
    scores = site_scores(federated, rows, groups)
    if not (scores and with_baseline):
        return scores
    _train_alone(learner, data, client)
    return site_scores(federated, rows, groups, Answers(learner, test))


def _train_alone(learner: Learner, data: Data, client: int) -> None:
    """As a federation of one, with the same first weights and settings.

    A small site overfits in as many rounds as the federation took, which would flatter the
    federation. So a trial first finds the best number of rounds, on a part of the training rows.
    """
    config, rows = data.config, all_own_rows(data, client)

    def rounds_on(examples: Examples, rounds: int) -> Iterator[int]:
        steps = config.local_epochs * steps_per_epoch(len(examples), config.batch_size)
        learner.load(learner.initial)
        for number in range(1, rounds + 1):
            seed = int(stream(config.seed, "training", number, client).integers(2**63))
            train_steps(learner, examples, seed, steps)
            yield number

    examples, best = data.everything.take(rows), config.rounds
    groups, strata = firsts(data.rows.group[rows]), learner.target.strata(examples.labels)
    is_held = hold_out(groups, strata, _VALIDATION_SHARE, stream(config.seed, "alone", client))
    if len(np.unique(groups[is_held])) >= FEWEST:
        fitted, held = (examples.take(np.flatnonzero(part)) for part in (~is_held, is_held))
        losses = {number: _mean_loss(learner, held) for number in rounds_on(fitted, best)}
        best = min(losses, key=losses.__getitem__)
    deque(rounds_on(examples, best), maxlen=0)


def _mean_loss(learner: Learner, examples: Examples) -> float:
    losses = learner.map_batches(lambda x, y: learner.loss(x, y).expand(len(y)), examples)
    return float(np.nan_to_num(losses.mean(), nan=np.inf))
