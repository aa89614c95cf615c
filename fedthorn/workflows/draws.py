"""Cases that nobody chose. Changed choices need a new `NAME`, so that figures stay comparable."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from fedthorn.attacks import make_attack
from fedthorn.attacks.roles import coalition
from fedthorn.config.client_lists import positions_in
from fedthorn.config.positions import CLASS_KEYS, Position
from fedthorn.config.schema import Config
from fedthorn.config.specs import Spec
from fedthorn.errors import InputError
from fedthorn.launch.resolve import resolve
from fedthorn.reporting.comparison import UNPROTECTED
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import load_raw_data, task_of
from fedthorn.workflows import suite

NAME = "draws-1"

_SITES = (3, 4, 5, 6, 8, 10, 15, 20)
_ATTACKERS_SHARE = 0.15, 0.45
# A small federation learns a backdoor only from many poisoned examples.
_POISON_RATE = 0.8
# With the rows of each one's largest site, as a multiple of an equal share.
_PARTITIONS = {
    "iid": 1,
    "dirichlet(alpha=1.0)": 1,
    "dirichlet(alpha=0.5)": 1,
    "unequal": 3,
    "shifted": 1,
    "sole-class": 1,
}
# Faint or learned triggers, and attacks that train several models a round, need larger runs.
_TRIGGERS = (
    *("square", "cross", "patch", "blend", "sig"),
    *("word", "sentence", "word-pair", "columns", "columns(inside=true)", "edge-case"),
)
# A list of their own, since a longer one would be shuffled otherwise for the other kinds of data.
_SIGNAL_TRIGGERS = ("pulse", "pulse(amplitude=2)", "tone", "tone(period=12)", "edge-case")
_ATTACKS = (
    *("cba", "dba", "spa", "pgd", "constrained", "neurotoxin", "shrink(scale=0.5)"),
    *("fence(widen=3)", "mimic", "spanned", "offset", "veiled"),
)
_TEST_ROWS = 4000
_SEEDS_TRIED = 1000

Option = TypeVar("Option")


def draw(number: int, given: Mapping[str, object], rows: int = suite.ROWS) -> dict[str, object]:
    """The settings of one attacked federation, whose sites hold about so many `rows` at most.

    What is `given` is not drawn, and its `seed` chooses the set of draws. Each choice has a random
    stream of its own, so it depends on no other draw.
    """
    given = dict(given)
    base = resolve({**given, **UNPROTECTED, "attack": "none", "trigger": "auto"})
    raw, task = load_raw_data(base), task_of(base)
    chance = partial(_chance, base.seed, number)

    is_fixed = raw.sites or "clients" in given or base.vouch or base.sizes or base.without
    sites = base.clients if is_fixed else next(_shuffled(_SITES, chance("sites")))
    names = raw.sites.names if raw.sites else tuple(map(str, range(sites)))
    honest = {*positions_in(base.vouch, names), *positions_in(base.without, names)}
    share = chance("attackers").uniform(*_ATTACKERS_SHARE)
    attackers = min(round(share * sites), (sites - 1) // 2, sites - len(honest))
    attackers = max(1, attackers, make_attack(str(given.get("attack", "none"))).min_attackers)
    if "malicious-fraction" in given:
        attackers = max(1, int(base.malicious_fraction * sites + 0.5))

    has_many_classes = task.target.has_classes and len(raw.classes) > 2
    unfit = {"shifted": not task.can_shift, "sole-class": not has_many_classes}
    partitions = (p for p in _shuffled([*_PARTITIONS], chance("partition")) if not unfit.get(p))
    partition = base.partition if "partition" in given else next(partitions)
    attacks = _shuffled(_ATTACKS, chance("attack"))
    listed = _SIGNAL_TRIGGERS if "pulse" in task.triggers else _TRIGGERS
    triggers = _shuffled(listed, chance("trigger"))
    settings: dict[str, object] = {
        "clients": sites,
        "fraction-train": 1.0,
        "partition": partition,
        "samples-per-client": max(1, rows * _PARTITIONS.get(partition, 1) // sites),
        "test-samples": _TEST_ROWS,
        "rounds": min(base.rounds, suite.ROUNDS),
        "malicious-fraction": attackers / sites,
        "poison-rate": _POISON_RATE,
        "attack": next(a for a in attacks if make_attack(a).min_attackers <= attackers),
        "trigger": next(t for t in triggers if Spec.parse(t).name in task.triggers),
        **_class_pair(base, given, len(raw.classes), chance("classes")),
        **task.target.drawn_aim(raw.labels, chance("aim")),
        **given,
    }
    if not make_attack(str(settings["attack"])).has_trigger and "trigger" not in given:
        del settings["trigger"]
    return settings | {"seed": _seed_sparing(honest, resolve(settings), chance("seed"))}


def _chance(seed: int, number: int, choice: str) -> np.random.Generator:
    return stream(seed, f"drawn {choice}", number)


def _shuffled(options: Sequence[Option], rng: np.random.Generator) -> Iterator[Option]:
    return (options[at] for at in rng.permutation(len(options)))


def _class_pair(
    base: Config, given: Mapping[str, object], classes: int, rng: np.random.Generator
) -> dict[str, Position]:
    if not task_of(base).target.has_classes:
        return {}
    taken = {base.to_dict()[key] for key in CLASS_KEYS if key in given}
    free = (Position(at) for at in _shuffled(range(classes), rng) if at not in taken)
    return {key: next(free) for key in CLASS_KEYS if key not in given}


def _seed_sparing(honest: set[int], config: Config, rng: np.random.Generator) -> int:
    """A run's seed says who attacks, and that must not be a site that is known to be honest."""
    for seed in map(int, rng.integers(2**31, size=_SEEDS_TRIED)):
        if honest.isdisjoint(coalition(config.model_copy(update={"seed": seed}))):
            return seed
    raise InputError("Too few sites are left to attack, beside those in vouch and without.")
