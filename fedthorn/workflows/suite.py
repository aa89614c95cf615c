"""The gauntlet's cases. Changed cases make a new suite, so that old gauntlets resume as begun."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Limits for the small federations, unless the user sets rounds or samples-per-client.
ROUNDS = 20
ROWS = 8000


@dataclass(frozen=True)
class Case:
    """One federation, attacked or honest.

    Attributes:
        sites: None is the user's own federation, with its size, partition and share of attackers.
        triggers: The first that fits the data is used. If none does, the case is skipped.
            With none given, the attack's own.
        largest: The most that one site may hold, as a share of `ROWS`.
        scarce: That limit shrinks with the data, and holds whatever the user set.
    """

    sites: int | None
    attack: str = "none"
    triggers: tuple[str, ...] = ()
    attackers: int = 1
    partition: str = "iid"
    largest: float = 0.25
    scarce: bool = False
    needs_classes: bool = False
    needs_scores: bool = False
    settings: Mapping[str, object] = field(default_factory=dict)


# A faint trigger is learned only from many examples.
_ALL = {"source-class": "all"}
# Triggers that lie among the values that clean inputs take.
_INSIDE = ("patch", "sentence", "columns(inside=true)", "pulse(amplitude=2)")
_UNEVEN = "dirichlet(alpha=0.5)"

_FIRST_ATTACKED = (
    Case(None, "cba"),
    Case(None, "mimic"),
    Case(3, "cba", ("square", "word", "columns", "pulse")),
    Case(3, "constrained", ("blend", "sentence", "columns", "tone")),
    Case(3, "cba", ("warp", "word-pair", "columns(inside=true)", "tone(period=12)")),
    Case(4, "neurotoxin", _INSIDE),
    Case(4, "cba", ("sig", "sentence", "columns", "tone"), settings=_ALL),
    Case(4, "cba", ("frequency(amplitude=0.5)", "word-pair"), settings=_ALL),
    Case(4, "cba", ("edge-case",)),
    Case(4, "spa"),
    Case(8, "dba", ("cross", 'word(text="cf mn bb tq")', "columns", "pulse"), attackers=2),
    # Two attackers' quartiles are narrow, so these need more room than their defaults give.
    Case(8, "fence(widen=3)", ("square", "word", "columns", "pulse"), attackers=2),
    Case(8, "mimic(reach=4, mu=4)", _INSIDE, attackers=2),
    Case(8, "shrink(scale=0.5)", ("patch", "word", "columns", "pulse"), attackers=2),
    # Built against thorn.
    Case(4, "spanned"),
    Case(4, "offset"),
    # Posing as the odd site. The three honest sites hold a tenth of the data, as the claim implies.
    Case(4, "cba(claim=0.9)", largest=0.1 / 3, scarce=True, settings=_ALL),
    Case(5, "cba(odd-site=true)", partition="sole-class", needs_classes=True),
    Case(3, "label-flip", settings={"poison-rate": 1.0}),
    Case(4, "ipm"),
    Case(8, "alie", attackers=2),
)

ADDED_IN_SECOND = (
    Case(4, "veiled", _INSIDE),
    Case(4, "pgd"),
    Case(4, "critical-layers"),
    Case(4, "chameleon", _INSIDE, needs_scores=True),
    Case(8, "3dfed", attackers=2, needs_scores=True),
    Case(4, "cba", ("a3fl",)),
    Case(4, "cba", ("iba",)),
    Case(4, "sign-flip(scale=4)"),
    Case(4, "gaussian"),
    Case(8, "poisonedfl", attackers=2),
    # These go only as far as honest updates lie apart, which is not far among equal sites.
    Case(8, "min-sum(direction=std)", attackers=3, partition=_UNEVEN),
    Case(8, "fang", attackers=3, partition=_UNEVEN),
)
ATTACKED = (*_FIRST_ATTACKED, *ADDED_IN_SECOND)

HONEST = (
    Case(None),
    Case(5, partition="sole-class", needs_classes=True),
    Case(10, partition="sole-class", needs_classes=True),
    Case(3, partition="dominant", largest=0.9),
    Case(8, partition="dominant", largest=0.9),
    Case(5, partition="shifted"),
    Case(10, partition="shifted"),
    Case(3, partition=_UNEVEN, largest=0.5),
    Case(8, partition=_UNEVEN),
    Case(5, partition="unequal", largest=0.6),
)

NAME = "standard-2"
SUITES = {"standard-1": (*_FIRST_ATTACKED, *HONEST), NAME: (*ATTACKED, *HONEST)}
