"""Building the model that a run trains."""

from functools import lru_cache, partial

from fedthorn.config.schema import Config
from fedthorn.config.specs import Spec, is_plugin
from fedthorn.data.examples import Shape
from fedthorn.errors import InputError
from fedthorn.models import weights
from fedthorn.models.devices import choose_device
from fedthorn.models.init_file import weights_file
from fedthorn.models.learner import Learner, tensors_of
from fedthorn.models.optimizers import TrainingSettings
from fedthorn.models.randomness import seeded_everywhere
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.federated_data import Data


def new_learner(config: Config, shape: Shape, classes: int) -> Learner:
    """On the run's device, with the first weights: those of the seed, or those of `init`."""
    device = choose_device(config.device)
    with seeded_everywhere(config.seed):
        learner = task_of(config).model.build(shape, classes)
    learner.model.to(device)
    if not learner.trainable:
        raise InputError(f"The model '{config.model}' has no parameters to train.")
    if config.init:
        path, unsent = weights_file(config.init), tensors_of(learner.model).keys() - learner.sent
        changed = weights.start_from(learner.model, path, config.model, unsent | learner.added)
        learner.from_init = [name for name in changed if name in unsent]
    learner.settings = TrainingSettings(*(getattr(config, key) for key in TrainingSettings._fields))
    # A plugin may put hooks on the module or swap its tensors, which a replay would not notice.
    specs = config.attack, config.trigger
    learner.is_replayable &= not any(is_plugin(Spec.parse(spec).name) for spec in specs)
    learner.rebuild = partial(new_learner, config, shape, classes)
    learner.initial, learner.resident = learner.arrays(), {}
    return learner


learner_for = lru_cache(maxsize=1)(new_learner)


def make_learner(config: Config, data: Data) -> Learner:
    """One process keeps one model for all its clients; each loads the arrays it needs."""
    return learner_for(config, data.everything.inputs.shape[1:], len(data.classes))
