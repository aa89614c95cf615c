"""What a stage is, and what it returns.

A stage is a frozen dataclass of options with one or more of these methods. Each returns an
`Effect` that holds its first argument, changed or not.

    on_updates(updates, round)        before the rule: screen or reshape the updates
    on_step(step, updates, round)     after the rule: treat its step, in place if it likes
    on_model(model, updates, round)   last, once a wrapped Flower strategy has finished

It may also define `needs_examples`, `root_samples` and `check`, as a defense may, and:

    reshapes: True if it changes updates, and does not merely leave some out.
    mixes: True if its rows blend several clients. Nobody is named or blamed after it.
    rows(replies): if it mixes, how many rows it makes of so many. By default as many.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fedthorn.strategies.core.defense import State
from fedthorn.strategies.core.verdicts import GateReport, Status, Verdict

if TYPE_CHECKING:
    from fedthorn.strategies.core.pipeline import Pipeline

T = TypeVar("T")

# Each of the methods is optional, which a Protocol cannot say.
Stage = Any

HOOKS = ("on_updates", "on_step", "on_model")


@dataclass(frozen=True)
class Effect(Generic[T]):
    """What a stage did.

    Attributes:
        value: The updates, the step or the model.
        verdicts: None, or one for each row that it was given. Rejected rows go no further.
        state: Arrays to add to its state, or to replace there.
        notes: Sentences for the round's report.
        protected: True if it bounded what one attacker can do; False if the round is not
            protected, whatever the other parts say.
        keep: A reason to end the round here, and keep the model.
    """

    value: T
    verdicts: Sequence[Verdict] = ()
    state: State = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    protected: bool | None = None
    keep: str | None = None


@dataclass(frozen=True)
class GateEffect(Effect[T]):
    """A gate can also give the round to another defense, or let only a `share` of its step by."""

    finding: GateReport | None = None
    instead: "Pipeline | None" = None
    share: float = 1.0


def is_stage(part: object) -> bool:
    return any(hasattr(part, hook) for hook in HOOKS)


@lru_cache(maxsize=1)  # most are blank
def remark(text: str = "") -> Verdict:
    """No judgement, only words to add to the client's reason."""
    return Verdict(Status.AGGREGATED, text)
