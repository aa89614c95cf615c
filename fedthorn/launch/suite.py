"""The gauntlet's cases. Give the suite a new name whenever they change."""

from collections.abc import Mapping
from dataclasses import dataclass, field

NAME = "standard-1"

# Limits for the small federations, unless the user sets rounds or samples-per-client.
ROUNDS = 20
ROWS = 8000


@dataclass(frozen=True)
class Case:
    """One federation, attacked or honest.

    Attributes:
        sites: None is the user's own federation, with its size, partition and share of attackers.
        triggers: The first that fits the data is used. With none, the attack's own.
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
    settings: Mapping[str, object] = field(default_factory=dict)


# A faint trigger is learned only from many examples.
_ALL = {"source-class": "all"}

ATTACKED = (
    Case(None, "cba"),
    Case(None, "mimic"),
    Case(3, "cba", ("square", "word")),
    Case(3, "constrained", ("blend", "sentence")),
    Case(3, "cba", ("warp", "word-pair")),
    Case(4, "neurotoxin", ("patch", "sentence")),
    Case(4, "cba", ("sig", "sentence"), settings=_ALL),
    Case(4, "cba", ("frequency(amplitude=0.5)", "word-pair"), settings=_ALL),
    Case(4, "cba", ("edge-case",)),
    Case(4, "spa"),
    Case(8, "dba", ("cross", 'word(text="cf mn bb tq")'), attackers=2),
    # Two attackers' quartiles are narrow, so these need more room than their defaults give.
    Case(8, "fence(widen=3)", ("square", "word"), attackers=2),
    Case(8, "mimic(reach=4, mu=4)", ("patch", "sentence"), attackers=2),
    Case(8, "shrink(scale=0.5)", ("patch", "word"), attackers=2),
    # Built against thorn.
    Case(4, "spanned"),
    Case(4, "offset"),
    # Posing as the odd site. The three honest sites hold a tenth of the data, as the claim implies.
    Case(4, "cba(claim=0.9)", largest=0.1 / 3, scarce=True, settings=_ALL),
    Case(5, "cba(odd-site=true)", partition="sole-class"),
    Case(3, "label-flip", settings={"poison-rate": 1.0}),
    Case(4, "ipm"),
    Case(8, "alie", attackers=2),
)

HONEST = (
    Case(None),
    Case(5, partition="sole-class"),
    Case(10, partition="sole-class"),
    Case(3, partition="dominant", largest=0.9),
    Case(8, partition="dominant", largest=0.9),
    Case(5, partition="shifted"),
    Case(10, partition="shifted"),
    Case(3, partition="dirichlet(alpha=0.5)", largest=0.5),
    Case(8, partition="dirichlet(alpha=0.5)"),
    Case(5, partition="unequal", largest=0.6),
)

SUITE = (*ATTACKED, *HONEST)
