"""Which of the data's classes or labels an attack's source-class and target-class name."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedthorn.config.positions import CLASS_KEYS, Position
from fedthorn.config.schema import Config
from fedthorn.data.targets import labels
from fedthorn.data.targets.catalog import target_of
from fedthorn.data.targets.target import Target
from fedthorn.errors import InputError

# With data that only sites hold, a typed class waits in these keys until they name their labels.
LABEL_KEYS = dict(zip(CLASS_KEYS, ("source-label", "target-label"), strict=True))


def wanted_classes(settings: Mapping[str, object]) -> dict[str, object]:
    """The classes as they were given. A label that waits stands before a stored position."""
    wanted = {key: settings[key] for key in CLASS_KEYS if key in settings}
    for key, label_key in LABEL_KEYS.items():
        if settings.get(label_key) and isinstance(wanted.get(key, Position()), Position):
            wanted[key] = settings[label_key]
    return wanted


def numbered(wanted: Mapping[str, object], classes: Sequence[str]) -> dict[str, object]:
    """The settings for those classes, once the data's labels are known."""
    every_class = "all" not in map(labels.tidy, classes)
    cleared: dict[str, object] = dict.fromkeys(LABEL_KEYS.values(), "")
    return cleared | {
        key: "all"
        if every_class and _is_all(key, name)
        else labels.class_number(key, name, classes)
        for key, name in wanted.items()
    }


def deferred(wanted: Mapping[str, object]) -> dict[str, object]:
    """The settings for those classes, while the data's labels are not known."""
    settings: dict[str, object] = {}
    for key, name in wanted.items():
        if _is_all(key, name):
            settings |= {key: "all", LABEL_KEYS[key]: ""}
        else:
            settings[key if isinstance(name, Position) else LABEL_KEYS[key]] = name
    return settings


def check_used(target: Target[Any], settings: Mapping[str, object]) -> None:
    """Refuse a backdoor's key that this target would ignore. A stored position is no choice."""
    for key in (*CLASS_KEYS, "target-value"):
        value = settings.get(key, "auto")
        if (
            key not in target.aim_keys
            and not isinstance(value, Position)
            and value not in ("auto", "all")
        ):
            raise InputError(
                f"With target={target.name}, a backdoor is set by {' and '.join(target.aim_keys)}. "
                f"Leave {key} out."
            )


def default_target(target: Target[Any], usual: int) -> dict[str, object]:
    """It must differ from the default source, if there is one."""
    return {"target-class": usual if "source-class" in target.aim_keys else 0}


def check_distinct(config: Config) -> None:
    if "source-class" not in target_of(config).aim_keys:
        return
    source = config.source_label or config.source_class
    if source == (config.target_label or config.target_class):
        raise InputError(f"source-class and target-class are both {source}. Choose two classes.")


def at_sites(config: Config, classes: Sequence[str]) -> dict[str, object]:
    """The settings of a run that has a trigger, now that the sites have named their labels."""
    settings = numbered(wanted_classes(config.to_dict()), classes)
    check_distinct(Config.checked(config.to_dict() | settings))
    return settings


def _is_all(key: str, name: object) -> bool:
    return key == "source-class" and labels.tidy(name) == "all"
