"""The kinds of data, and the names of their datasets and models. Quick to import."""

import os
from pathlib import Path

from fedthorn.config.schema import Config
from fedthorn.config.specs import is_plugin
from fedthorn.data.cache import default_data_dir as default_data_dir
from fedthorn.data.examples import RawData
from fedthorn.data.targets.aim import Aim
from fedthorn.errors import InputError, printable, unknown
from fedthorn.tasks.arrays.task import Arrays
from fedthorn.tasks.generation.task import Generation
from fedthorn.tasks.images.task import Images
from fedthorn.tasks.tables.task import Tables
from fedthorn.tasks.task import Task
from fedthorn.tasks.text.task import Text

# The first that recognises a dataset takes it.
TASKS: tuple[type[Task], ...] = (Arrays, Generation, Images, Tables, Text)

DATASETS = {name: about for task in TASKS for name, about in task.datasets.items()}
MODELS = {name: about for task in TASKS for name, about in task.models.items()}
# In a deployment where the server has no data at all.
AT_SITES = {
    task.site_dataset: f"Each deployed site's own {task.name}; the sites also evaluate"
    for task in TASKS
}


def task_of(config: Config) -> Task:
    return kind_of(config)(config)


def aim_of(config: Config) -> Aim:
    return task_of(config).target.aim(config.source_class, config.target_class, config.target_value)


def kind_of(config: Config) -> type[Task]:
    for task in TASKS:
        if config.dataset in (*task.datasets, task.site_dataset):
            return task
    return next(task for task in TASKS if task.recognises(config))


def dataset_name(given: str) -> str:
    """A standard name, `hf:...`, or an absolute path."""
    plain = given.lower().replace("_", "-").replace("cifar-10", "cifar10")
    if plain in DATASETS | AT_SITES:
        return plain
    if given.startswith("hf:"):
        return _hub_name(given)
    path = Path(os.path.expanduser(given))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return str(path.resolve())
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"The dataset {printable(path.absolute(), 500)} does not exist.")
    raise unknown("dataset", given, [*DATASETS, *AT_SITES, "hf:ORG/NAME", "a path"])


def model_name(config: Config) -> str:
    name, task = config.model, task_of(config)
    if name.startswith("hf:"):
        name = _hub_name(name)
    elif not is_plugin(name.partition("(")[0]):
        name = name.lower().replace("_", "-").replace("vgg-9", "vgg9")
        if name not in MODELS:
            raise unknown("model", config.model, [*MODELS, "hf:ORG/NAME"])
    if suited := task.model_name(name, config.dataset):
        return suited
    raise InputError(
        f"The model '{config.model}' cannot read {config.dataset}, which is {task.name}. "
        f"Try {next(iter(task.models))}."
    )


def _hub_name(given: str) -> str:
    folder = os.path.expanduser(given[3:])  # noqa: PTH111
    return f"hf:{Path(folder).resolve()}" if os.path.isdir(folder) else given  # noqa: PTH112


def is_path(dataset: str) -> bool:
    return Path(dataset).is_absolute()


def class_names(config: Config) -> tuple[str, ...]:
    task, refusal = task_of(config), f"{config.dataset} needs at least two classes, and has one."
    task.target.check_names(classes := task.reader.class_names(), InputError(refusal))
    return classes


def load_raw_data(config: Config) -> RawData:
    if config.dataset in AT_SITES:
        raise InputError(f"dataset={config.dataset} needs deployed sites: add --superlink NAME.")
    return task_of(config).reader.load()
