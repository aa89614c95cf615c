"""The targets that the key `target` can name. Quick to import."""

from typing import Any

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data.targets.classification import Classification, DoubtedClasses
from fedthorn.data.targets.multilabel import MultiLabel
from fedthorn.data.targets.number import Number
from fedthorn.data.targets.target import Target

TARGETS: dict[str, type[Target[Any]]] = {
    "auto": DoubtedClasses,
    **{target.name: target for target in (Classification, Number, MultiLabel)},
}


def target_of(settings: Config | Site) -> Target[Any]:
    """For reading labels. A task's own `target` also has what was derived from them."""
    return TARGETS[settings.target](settings.label_column)
