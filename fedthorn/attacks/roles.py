"""Who attacks in a simulation. Clients and the scoring ask here; defenses never do."""

from functools import partial

from fedthorn.attacks import make_attack
from fedthorn.attacks.attack import Scenario
from fedthorn.config.schema import Config
from fedthorn.config.specs import Spec
from fedthorn.strategies.numerics.sampling import sampled
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.data import Data


def coalition(config: Config) -> list[int]:
    """The attackers' partitions, by rank. Any share above zero gives at least one."""
    if Spec.parse(config.attack).name == "none" or not config.malicious_fraction:
        return []
    count = max(1, int(config.malicious_fraction * config.clients + 0.5))
    return [int(c) for c in stream(config.seed, "roles").permutation(config.clients)[:count]]


def attendance(config: Config, data: Data, round_: int) -> list[int]:
    """The ranks of the attackers that are sampled in a round. They share the server's seed."""
    present = sampled(data.active, config.sampled_of(len(data.active)), config.seed, round_)
    return [rank for rank, member in enumerate(coalition(config)) if member in present]


def attacking(config: Config, data: Data, round_: int) -> list[int]:
    """The partitions that attack in a round."""
    members = coalition(config)
    ranks = make_attack(config.attack).strikers(round_, partial(attendance, config, data))
    return sorted(members[rank] for rank in ranks)


def scenario_of(config: Config, data: Data) -> Scenario:
    return Scenario(
        dataset=config.dataset,
        classes=len(data.classes),
        source_class=config.source_class,
        target_class=config.target_class,
        poison_rate=config.poison_rate,
        attackers=len(coalition(config)),
        word_tokens=task_of(config).word_tokens(config),
    )
