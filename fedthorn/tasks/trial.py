"""A real training step before a run starts, so that a model that cannot train says why."""

import numpy as np

from fedthorn.config.schema import Config
from fedthorn.data.examples import Examples, Shape
from fedthorn.errors import InputError, cause
from fedthorn.models.devices import one_torch_thread
from fedthorn.models.training import train_steps
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.learners import learner_for


def try_training(config: Config, shape: Shape, classes: int) -> None:
    try:
        with one_torch_thread():  # a pool of threads would not survive if this process is forked
            _step(config, shape, classes)
    except InputError:
        raise
    except Exception as error:  # a model may raise anything
        raise InputError(
            f"The model '{config.model}' cannot train on {task_of(config).name} of shape {shape}: "
            f"{cause(error)} {task_of(config).model.size_advice}"
        ) from error


def _step(config: Config, shape: Shape, classes: int) -> None:
    learner = learner_for(config, shape, classes)
    data = Examples(task_of(config).model.trial_inputs(shape), learner.target.trial_labels(classes))
    try:
        if not np.isfinite(train_steps(learner, data, seed=0, steps=1)):
            raise ArithmeticError("its first loss is not a finite number")
        learner.logits(data)
    finally:
        learner.load(learner.initial)
