"""From a config to its trigger, its scenario, and the inputs that measure attack success."""

import numpy as np

from fedthorn.attacks import make_attack
from fedthorn.attacks.attack import Honest
from fedthorn.attacks.backdoor import Backdoor
from fedthorn.attacks.deferred import learners
from fedthorn.attacks.roles import learns_trigger, members_of
from fedthorn.attacks.trigger import Memory, Scenario, Trigger
from fedthorn.attacks.triggers import TRIGGERS, make_trigger
from fedthorn.config.schema import Config
from fedthorn.config.specs import Spec
from fedthorn.data.examples import Examples
from fedthorn.errors import InputError, cause
from fedthorn.tasks.catalog import aim_of, task_of
from fedthorn.tasks.federated_data import Data


def trigger_spec(config: Config) -> str:
    """The run's trigger, with `auto` spelled out."""
    if config.trigger != "auto":
        return config.trigger
    attack, fitting = make_attack(config.attack), task_of(config).triggers
    own = (attack if isinstance(attack, Backdoor) else Backdoor).own_triggers
    return next((spec for spec in own if Spec.parse(spec).name in fitting), fitting[0])


def trigger_of(config: Config) -> Trigger:
    """Refuses a trigger that the attack would ignore, or that does not fit the data."""
    spec, attack, task = trigger_spec(config), make_attack(config.attack), task_of(config)
    trigger, name = make_trigger(spec), Spec.parse(spec).name
    if config.trigger != "auto" and not isinstance(attack, Backdoor | Honest):
        why = "has a trigger of its own" if attack.has_trigger else "is untargeted"
        raise InputError(
            f"The attack '{config.attack}' {why}, so it cannot carry trigger={spec}. Leave the "
            "trigger out, or use a backdoor, such as cba or a subclass of fedthorn.Backdoor."
        )
    if name in TRIGGERS and name not in task.triggers:
        raise InputError(
            f"The trigger '{name}' does not fit {task.name}. "
            f"Choose from: {', '.join(task.triggers)}."
        )
    return trigger


def measures_success(config: Config) -> bool:
    """A trigger is measured even when nobody attacks, which shows what it does unaided."""
    return config.trigger != "auto" or make_attack(config.attack).has_trigger


def scenario_of(config: Config, data: Data, memory: Memory | None = None) -> Scenario:
    rare, take = data.edge_cases, data.everything.take
    return Scenario(
        dataset=config.dataset,
        classes=len(data.classes),
        source_class=config.source_class,
        target_class=config.target_class,
        poison_rate=config.poison_rate,
        attackers=len(members_of(config)),
        word_tokens=task_of(config).inputs.word_tokens(),
        table=task_of(config).inputs.table(),
        trigger=trigger_of(config),
        seed=config.seed,
        edge_cases=(take(rare.for_attackers), take(rare.held_out)) if rare else None,
        memory=memory or {},
        target=task_of(config).target,
        target_value=config.target_value,
    )


def probe_of(config: Config, data: Data, memory: Memory | None = None) -> Examples | None:
    """Inputs with the labels that an attacker wants, or None if the run has no trigger."""
    if not measures_success(config):
        return None
    attack, scenario = make_attack(config.attack), scenario_of(config, data, memory)
    return (scenario.trigger if isinstance(attack, Honest) else attack).probe(data.test, scenario)


def check_deployable(config: Config) -> None:
    if learns_trigger(config):
        raise InputError(
            f"trigger={config.trigger} is learned by the attackers, so only a simulation can "
            "measure it. Use a fixed trigger, such as patch."
        )


def check_probe(config: Config, data: Data) -> None:
    """Make the probe once before the run, so that a backdoor that cannot work is refused."""
    _check_model(config, data)
    name = f"The trigger of attack={config.attack} trigger={config.trigger}"
    try:
        probe = probe_of(config, data)
    except InputError:
        raise
    except Exception as error:  # the user's own code may raise anything
        raise InputError(f"{name} fails: {cause(error)}") from error
    if probe is None:
        return
    if not len(probe):
        raise InputError(
            f"The test set has no example of {aim_of(config).sources(data.classes)}, so attack "
            "success cannot be measured. Raise test-samples or test-fraction."
        )
    if config.trigger == "auto":
        return
    made, clean = np.asarray(probe.inputs[:2]), data.test.inputs
    if (made.shape[1:], made.dtype) != (clean.shape[1:], clean.dtype):
        raise InputError(
            f"{name} turns inputs of {clean.dtype} {clean.shape[1:]} into {made.dtype} "
            f"{made.shape[1:]}. It must keep their type and shape."
        )


def _check_model(config: Config, data: Data) -> None:
    if (attack := make_attack(config.attack)).checks_model:
        learner, scenario = learners.make_learner(config, data), scenario_of(config, data)
        try:
            attack.check_model(learner, scenario)
        except InputError as lack:
            raise InputError(
                f"The attack '{config.attack}' does not fit the model '{config.model}': {lack}."
            ) from None
