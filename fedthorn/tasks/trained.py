"""A run's model, ready to answer."""

from dataclasses import dataclass

from fedthorn.config.schema import Config
from fedthorn.tasks.examples import Shape
from fedthorn.tasks.network import Network
from fedthorn.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Trained:
    """`config` is as `Task.kept` gave it, and `shape` is that of one encoded input."""

    task: Task
    config: Config
    shape: Shape
    classes: tuple[str, ...]
    network: Network
