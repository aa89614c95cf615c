"""How the final model does on a site's held-out rows, and how the site would do alone."""

import numpy as np

from fedthorn.models.learner import Learner
from fedthorn.models.site_scores import Answers, Figures, site_scores
from fedthorn.models.training import steps_per_epoch, train_steps
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.federated_data import Data
from fedthorn.tasks.learners import make_learner
from fedthorn.tasks.site_rows import all_own_examples, own_test_rows, seen_test_set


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
    """As a federation of one: the same first weights and settings, and a turn in every round."""
    config, examples = data.config, all_own_examples(data, client)
    steps = config.local_epochs * steps_per_epoch(len(examples), config.batch_size)
    learner.load(learner.initial)
    for number in range(1, config.rounds + 1):
        seed = int(stream(config.seed, "training", number, client).integers(2**63))
        train_steps(learner, examples, seed, steps)
