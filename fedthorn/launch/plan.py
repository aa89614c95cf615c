"""From lists of values to the checked runs of a comparison."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fedthorn.attacks import make_attack
from fedthorn.config.schema import KEYS, Config
from fedthorn.config.settings import read_arguments
from fedthorn.config.specs import split_outside_parentheses
from fedthorn.errors import InputError
from fedthorn.launch.resolve import resolve
from fedthorn.reporting.comparison import control_of

MAX_RUNS = 10_000
# Where files lie and how long to wait do not make a run another run.
_NOT_IDENTITY = ("data-dir", "plugin-dir", "round-timeout")
# These values stay out of a folder's name, so that a new key renames no stored run. If a default
# changes, its first value must be kept here.
_UNNAMED = Config(defense="feddlad").to_dict()


@dataclass(frozen=True)
class PlannedRun:
    config: Config
    name: str
    label: str


@dataclass(frozen=True)
class Plan:
    keys: tuple[str, ...]
    runs: tuple[PlannedRun, ...]


def combinations(arguments: Sequence[str]) -> list[dict[str, object]]:
    """Lists in the config file, and values with commas on the command line, are varied."""
    from_file, typed = read_arguments(arguments)
    choices = {key: v if isinstance(v, list) else [v] for key, v in from_file.items()}
    choices |= {key: split_outside_parentheses(value) for key, value in typed.items()}
    for key, values in choices.items():
        if not values or "" in values:
            raise InputError(f"'{key}' has an empty value. Write {key}=a,b,c with no spaces.")
    if (count := math.prod(map(len, choices.values()))) > MAX_RUNS:
        raise InputError(f"That makes {count:,} runs, and the limit is {MAX_RUNS:,}.")
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def make_plan(settings: Sequence[Mapping[str, object]], *, with_controls: bool) -> Plan:
    configs: list[Config] = []
    for config in map(resolve, settings):
        if with_controls and make_attack(config.attack).has_trigger:
            configs.append(control_of(config))
        configs.append(config)
    configs = list({_name(config): config for config in configs}.values())
    # Keys that merely follow from another, such as a dataset's batch size, are not varied keys.
    named = dict.fromkeys([*(key for given in settings for key in given), "defense", "gate"])
    keys = tuple(key for key in named if key in KEYS and _varies(key, configs)) or ("defense",)
    runs = (
        PlannedRun(c, _name(c), " ".join(f"{key}={c.to_dict()[key]}" for key in keys))
        for c in configs
    )
    return Plan(keys, tuple(runs))


def _varies(key: str, configs: Iterable[Config]) -> bool:
    return len({config.to_dict()[key] for config in configs}) > 1


def _name(config: Config) -> str:
    """The same settings always give the same folder, whatever else is being compared."""
    identity = {
        key: value
        for key, value in config.to_dict().items()
        if key not in _NOT_IDENTITY and value != _UNNAMED[key]
    }
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    words = re.sub(r"[^a-z0-9.]+", "-", f"{config.defense} {config.attack}".lower())
    return f"{words[:60].strip('-')}-seed{config.seed}-{digest}"
