"""From what the user gave to a complete, checked config, before anything is started."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedthorn.attacks import make_attack
from fedthorn.attacks.roles import coalition
from fedthorn.attacks.scenarios import measures_success, trigger_of
from fedthorn.config import plugins
from fedthorn.config.client_lists import sizes_in
from fedthorn.config.positions import CLASS_KEYS
from fedthorn.config.schema import Config, Mark
from fedthorn.config.settings import DRAWS, without_auto
from fedthorn.config.specs import Spec, canonical, listed_names
from fedthorn.data.partitions import BySite, Shifted, SoleClass, make_partition
from fedthorn.data.targets import classes
from fedthorn.data.targets.balance import Weighted
from fedthorn.data.targets.catalog import TARGETS, target_of
from fedthorn.detectors.gate.responses import make_response
from fedthorn.errors import InputError, printable, unknown
from fedthorn.inference import init
from fedthorn.strategies.chains import make_defense
from fedthorn.strategies.choices import make_strategy
from fedthorn.strategies.core.pipeline import Pipeline
from fedthorn.tasks import catalog

# SGD with momentum wants a learning rate of about so many times AdamW's.
_SGD_RATES = 20


def resolve(settings: Mapping[str, object]) -> Config:
    """Fill in the defaults that suit the data and model, and refuse whatever cannot work.

    The quick checks come first, so that a typing mistake never waits for data to load.
    """
    given = without_auto(settings)
    if DRAWS in given:
        raise InputError(f"{DRAWS} is for `fedthorn gauntlet`. Leave it out.")
    for key, value in given.items():
        if isinstance(value, list):
            raise InputError(f"'{key}' has several values. Use `fedthorn compare` for that.")
    wanted = classes.wanted_classes(given)
    given = {key: value for key, value in given.items() if key not in CLASS_KEYS}
    if str(given.get("train-layers")).lower() == "all":
        del given["train-layers"]
    for key in ("device", "optimizer", "target"):
        if isinstance(given.get(key), str):
            given[key] = str(given[key]).lower()

    dataset = catalog.dataset_name(Config.checked(given).dataset)
    if str(start := given.pop("init", "")).lower() not in ("", "none"):
        given["init"] = _absolute(str(start))
    kind = catalog.kind_of(asked := Config.checked(given | {"dataset": dataset}))
    given |= init.inherited(asked, given)
    config = _tidied(Config.checked({**kind.preset(dataset), **given, "dataset": dataset}))
    if isinstance(partition := make_partition(config.partition), BySite):
        config = _with_evident_target(config)
        clients = _count_sites(config, partition, given)  # the checks count the clients
        sites = config.reference_sites if "reference-sites" in given else config.vouch
        config = config.model_copy(update={"clients": clients, "reference_sites": sites})
    else:
        sizes_in(config.sizes)
    _check_specs(config)
    if (evident := _with_evident_target(config)) is not config:
        _check_specs(config := evident)
    derived = kind(config).derive_defaults(given)
    suited = Config.checked({**kind.preset(dataset), **derived})
    defaults = (
        {**derived, **_for_optimizer(config.optimizer, suited)} if "optimizer" in given else derived
    )
    config = Config.checked(config.to_dict() | {k: defaults[k] for k in defaults.keys() - given})

    classes.check_used(
        target := kind(config).target, {**wanted, "target-value": config.target_value}
    )
    if config.target_scale and config.target != "number":
        raise InputError("target-scale is for target=number. Leave it out.")
    if dataset in catalog.AT_SITES:
        if config.group_column != "auto":
            raise InputError(f"With {dataset}, give group-column to each site instead.")
        chosen = classes.default_target(target, 1) | classes.deferred(wanted)
    else:
        names = catalog.class_names(config)
        if isinstance(partition, SoleClass):
            partition.class_number(names)
        chosen = classes.default_target(target, min(5, len(names) - 1))
        chosen |= classes.numbered(wanted, names)
        if dataset not in catalog.DATASETS or config.class_weight == "balanced":
            labels = catalog.load_raw_data(config).labels
            found = kind(config).target.settings_for(dataset, labels)
            chosen |= {key: found[key] for key in found.keys() - given}
    config = Config.checked(config.to_dict() | chosen)
    catalog.aim_of(config)
    if measures_success(config):
        classes.check_distinct(config)
    return config


def _with_evident_target(config: Config) -> Config:
    """Under `target=auto`, labels that are no classes may be another target beyond doubt."""
    if config.target != "auto" or config.dataset in (*catalog.AT_SITES, *catalog.DATASETS):
        return config
    try:
        catalog.load_raw_data(config)
    except InputError:
        if len(listed_names(config.label_column)) > 1:
            return config.model_copy(update={"target": "labels"})
        for name in sorted(TARGETS.keys() - {"auto", "class", "labels"}):
            other = config.model_copy(update={"target": name})
            with suppress(InputError):
                if target_of(other).is_evident(catalog.load_raw_data(other).labels):
                    return other
        raise
    return config


def _count_sites(config: Config, partition: BySite, given: Mapping[str, object]) -> int:
    if config.dataset in catalog.AT_SITES:
        return config.clients
    if not (sites := catalog.task_of(config).reader.sites()):
        raise InputError(partition.needs)
    if "clients" in given and config.clients != len(sites.names):
        raise InputError(
            f"partition={config.partition} makes {len(sites.names)} clients, not {config.clients}: "
            f"{printable(', '.join(sites.names))}. Set clients, or Flower's num-supernodes, to "
            "that."
        )
    return len(sites.names)


def _for_optimizer(chosen: str, suited: Config) -> dict[str, float]:
    """A task's defaults are for the optimiser that suits it. The other needs its own."""
    if chosen == suited.optimizer:
        return {}
    scale, decay = (1 / _SGD_RATES, 0.01) if chosen == "adamw" else (_SGD_RATES, 5e-4)
    return {"learning-rate": float(f"{suited.learning_rate * scale:.2g}"), "weight-decay": decay}


def _tidied(config: Config) -> Config:
    """One spelling for each name, and absolute paths, since Flower runs in another folder."""
    values = config.to_dict()
    values |= {key: canonical(values[key]) for key in Config.keys_marked(Mark.SPEC)}
    if config.plugin_dir or plugins.plugin_names(config):
        values["plugin-dir"] = _absolute(config.plugin_dir or ".")
        if not Path(values["plugin-dir"]).is_dir():
            raise InputError(f"plugin-dir={printable(config.plugin_dir, 500)} is not a folder.")
        plugins.look_in(values["plugin-dir"])
    values["data-dir"] = _absolute(config.data_dir or catalog.default_data_dir())
    if os.path.isfile(values["data-dir"]):  # noqa: PTH113
        raise InputError(f"data-dir={printable(values['data-dir'], 500)} is not a folder.")
    values["model"] = catalog.model_name(config)
    values["reference"] = _reference(config)
    values["gate"] = config.gate.lower()
    if values["gate"] not in ("off", "default"):
        if not os.path.exists(os.path.expanduser(config.gate)):  # noqa: PTH110, PTH111
            raise unknown("gate or detector file", config.gate, ["off", "default"])
        values["gate"] = _absolute(config.gate)

    # A default that depends on the number of rounds must stay put if the run is extended.
    spec, attack = Spec.parse(config.attack), make_attack(config.attack)
    if attack.start is None and (start := attack.default_start(config.rounds)) > 1:
        values["attack"] = str(replace(spec, options={**spec.options, "start": start}))
    return Config.checked(values)


def _reference(config: Config) -> int | str:
    given, at_sites = config.reference, config.dataset in catalog.AT_SITES
    if given == "auto":
        return 0 if at_sites else given
    if isinstance(given, str):
        if not os.path.exists(os.path.expanduser(given)):  # noqa: PTH110, PTH111
            raise InputError(
                f"reference={printable(given)} is neither a number of examples, nor 0 for none, "
                "nor a path that exists."
            )
        is_the_data = _absolute(given) == config.dataset and config.split == "groups"
        return "auto" if is_the_data else _absolute(given)
    if given == 1:
        raise InputError("reference must be 0 for none, or at least 2 examples.")
    if given and at_sites:
        raise InputError(
            f"With dataset={config.dataset} the server has no data to hold out. "
            "Give reference a path on the server."
        )
    return given


def _check_specs(config: Config) -> None:
    task = catalog.task_of(config)
    if config.dataset in catalog.DATASETS:
        task.target.require_classes(f"{config.dataset} has classes. Leave target out.")
    if isinstance(make_partition(config.partition), Shifted) and not task.can_shift:
        raise InputError(f"partition=shifted fits images and tables, not {task.name}.")
    if isinstance(make_partition(config.partition), SoleClass):
        task.target.require_classes(
            f"partition=sole-class needs classes, and these {task.name} have none."
        )
    if (config.class_weight == "balanced" or config.class_shares) and not isinstance(
        task.target, Weighted
    ):
        raise InputError("class-weight and class-shares need classes or labels. Leave them out.")
    if config.lora and not task.takes_lora:
        raise InputError(f"lora adapts transformers of text, and this data is {task.name}.")
    check_enough(config)
    make_strategy(config.strategy)
    make_attack(config.attack).check(config.rounds, len(coalition(config)))
    trigger_of(config)


def check_enough(config: Config, left_out: int = 0) -> None:
    """Refuse a defense whose options need more replies, also one that waits for an alarm."""
    replies = min(config.sampled_of(config.clients), config.clients - left_out)
    make_defense(config.defense).check(replies)
    on_alarm = make_response(config.on_alarm)
    if config.gate != "off" and isinstance(on_alarm, Pipeline):
        on_alarm.check(replies)


def _absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())
