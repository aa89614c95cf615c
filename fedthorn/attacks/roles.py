"""Who attacks in a simulation. Clients and the scoring ask here; defenses never do."""

from functools import lru_cache, partial

from fedthorn.attacks import make_attack
from fedthorn.attacks.attack import Honest
from fedthorn.attacks.backdoor import Backdoor
from fedthorn.attacks.triggers import make_trigger
from fedthorn.attacks.triggers.learned import LearnedTrigger
from fedthorn.config.schema import Config
from fedthorn.data.partitions import ODD_SITE, make_partition
from fedthorn.strategies.numerics.sampling import sampled
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import aim_of
from fedthorn.tasks.federated_data import Data


@lru_cache(maxsize=8)
def coalition(config: Config) -> list[int]:
    """The attackers' partitions, by rank. Any share above zero gives at least one."""
    attacked = config.malicious_fraction and not isinstance(make_attack(config.attack), Honest)
    return _draw_members(config) if attacked else []


@lru_cache(maxsize=8)
def members_of(config: Config) -> list[int]:
    """Who shares the attackers' memory, by rank.

    Under `attack=none` those who would have attacked still learn a trigger, but train honestly.
    """
    return _draw_members(config) if is_control(config) else coalition(config)


def is_control(config: Config) -> bool:
    return isinstance(make_attack(config.attack), Honest) and learns_trigger(config)


def learns_trigger(config: Config) -> bool:
    return config.trigger != "auto" and isinstance(make_trigger(config.trigger), LearnedTrigger)


def _draw_members(config: Config) -> list[int]:
    attack = make_attack(config.attack)
    count = max(1, int(config.malicious_fraction * config.clients + 0.5))
    order = [int(c) for c in stream(config.seed, "roles").permutation(config.clients)]
    if attack.odd_site or make_partition(config.partition).has_odd_site:
        order.remove(ODD_SITE)
        order.insert(0 if attack.odd_site else len(order), ODD_SITE)
    return order[:count]


def attendance(config: Config, data: Data, round_: int) -> list[int]:
    """The ranks of the attackers that are sampled in a round. They share the server's seed."""
    present = sampled(data.active, config.sampled_of(len(data.active)), config.seed, round_)
    return [rank for rank, member in enumerate(members_of(config)) if member in present]


@lru_cache(maxsize=1)  # every client asks, in every round
def active_members(config: Config, data: Data, round_: int) -> list[int]:
    """The members that do more than train honestly in a round."""
    members = members_of(config)
    ranks = make_attack(config.attack).attacking_ranks(round_, partial(attendance, config, data))
    return [members[rank] for rank in ranks]


def attacking(config: Config, data: Data, round_: int) -> list[int]:
    """The partitions that attack in a round."""
    return sorted(active_members(config, data, round_)) if coalition(config) else []


def unarmed(config: Config, data: Data) -> list[int]:
    """The attackers that need examples of the source class for their trigger, and hold none."""
    if not isinstance(make_attack(config.attack), Backdoor) or data.edge_cases:
        return []
    sources = aim_of(config).is_source(data.everything.labels)
    return sorted(member for member in coalition(config) if not sources[data.shares[member]].any())


def claimed_sizes(config: Config, data: Data) -> list[int]:
    """How many examples each client says that it has, while the attack lasts."""
    sizes, members = [len(share) for share in data.shares], coalition(config)
    if claim := make_attack(config.attack).claim:
        # A deployed site knows of no others, and takes them to hold as much as it does.
        others = sum(sizes) - sum(sizes[member] for member in members) or sum(sizes)
        for member in members:
            sizes[member] = max(1, round(claim / (1 - claim) * others / len(members)))
    return sizes
