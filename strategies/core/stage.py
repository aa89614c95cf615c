"""What a stage is, what it is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic

import numpy as np
from typing_extensions import TypeVar

from fedthorn.strategies.core.knowledge import Knowledge, Probe
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.core.state import State
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.verdicts import Status, Verdict
from fedthorn.strategies.numerics.arrays import Vector

T = TypeVar("T")
S = TypeVar("S", default=State)


@dataclass(frozen=True)
class Round(Generic[S]):
    """What a defense or a stage is given beside the updates.

    Attributes:
        number: The round's number, from 1.
        rng: A generator that follows from the seed and `number`.
        state: What this defense or stage returned before: an instance of its `state_type`, or
            named arrays if it has none.
        server_update: Gives the update from training the model on the server's own data.
        known: What the operator stated, in `known.sizes` and `known.vouched`.

    Example:
        >>> class Noise(fedthorn.Stage):
        ...     def on_step(self, step, updates, round):
        ...         return fedthorn.Effect(step + round.rng.normal(size=step.size) / round.number)
        >>> fedthorn.check_defense(Noise())
    """

    number: int
    rng: np.random.Generator
    state: S
    server_update: Callable[[], Vector]
    known: Knowledge = field(default_factory=Knowledge)

    @property
    def probe(self) -> Probe | None:
        """Runs given weights on the server's clean examples, if it has any."""
        return self.known.probe


@dataclass(frozen=True)
class Effect(Generic[T]):
    """What a stage did.

    Attributes:
        value: The updates, the step or the model that it was given, changed or not.
        verdicts: Empty, or one for each row that it was given. Rejected rows go no further.
        state: Its new state, if it has a `state_type`. Otherwise named arrays to add to its state,
            or to replace there. None keeps the state.
        metrics: Numbers for the round's report.
        notes: Sentences for the round's report.
        protected: True if it bounded what one attacker can do; False if one of its checks
            could not run, whatever the other parts say.
        keep: A reason to end the round here, and keep the model.

    Example:
        >>> class Veto(fedthorn.Stage):
        ...     def on_updates(self, updates, round):
        ...         return fedthorn.Effect(updates, keep="this round is vetoed")
        >>> fedthorn.aggregate([Veto(), "median"], {"w": np.zeros(1)}, [{"w": np.ones(1)}]).model
        {'w': array([0.])}
    """

    value: T
    verdicts: Sequence[Verdict] = ()
    state: Any = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    protected: bool | None = None
    keep: str | None = None


class Part:
    """What stages and defenses have in common.

    Attributes:
        state_type: A dataclass with a default for every field, for what it remembers between
            rounds. Without one, its state is named arrays. No other part sees that state.
        needs_examples: True if it uses `round.probe`, so that reports can say so.
        runs_model: True if it cannot work without clean examples on the server.
        needs_labels: True if it cannot work unless those examples have class labels.
        needs_loss: True if they need labels, which may be of any kind that has a loss.
        needs_classes: True if it takes the model's outputs for class scores.
        root_samples: How many clean examples the server must hold for `round.server_update()`.
        reshapes: True if it changes updates, and does not merely leave some out.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass
        ... class Total:
        ...     length: float = 0.0
        >>> class Decay(fedthorn.Stage):
        ...     state_type = Total
        ...     def on_step(self, step, updates, round):
        ...         total = Total(round.state.length + float(np.linalg.norm(step)))
        ...         return fedthorn.Effect(step / (1 + total.length), state=total)
        >>> fedthorn.check_defense(Decay())
    """

    state_type: type | None = None
    needs_examples: bool = False
    runs_model: bool = False
    needs_labels: bool = False
    needs_loss: bool = False
    needs_classes: bool = False
    root_samples: int = 0
    reshapes: bool = False

    def check(self, replies: int) -> None:
        """Raise InputError if the options cannot work with so many replies."""

    def check_model(self, model: Model, layout: Layout) -> None:
        """Raise InputError if it cannot work on this model. It is called before the first round."""

    def on_model(self, model: Model, updates: Updates, round: Round[Any]) -> Effect[Model]:
        """Change the new model. It runs last, once a wrapped Flower strategy has finished."""
        return Effect(model)

    def overrides(self, hook: Callable[..., object]) -> bool:
        """Whether its class has its own version of a method, such as `Stage.on_step`."""
        return getattr(type(self), hook.__name__) is not hook


class Stage(Part):
    """One job before or after a defense's rule. Subclass it as a frozen dataclass of options.

    Override one or more of `on_updates`, `on_step` and `on_model`. Each returns an `Effect` that
    holds its first argument, changed or not.

    Attributes:
        mixes: True if its rows blend several clients. Nobody is named or blamed after it.

    Example:
        >>> from fedthorn import Effect, Stage, aggregate
        >>> class Halve(Stage):
        ...     def on_step(self, step, updates, round):
        ...         return Effect(step / 2)
        >>> aggregate(["median", Halve()], {"w": np.zeros(1)}, [{"w": np.ones(1)}] * 3).model
        {'w': array([0.5])}
    """

    mixes: bool = False

    def on_updates(self, updates: Updates, round: Round[Any]) -> Effect[Updates]:
        """Leave clients out, or reshape their updates. It runs before the rule."""
        return Effect(updates)

    def on_step(self, step: Vector, updates: Updates, round: Round[Any]) -> Effect[Vector]:
        """Change the rule's step, in place if need be."""
        return Effect(step)

    def client_step(self, number: int, sampled: int) -> "Stage | None":
        """The stage that the `sampled` clients of a round are to apply after training, if any.

        Only fedthorn's own clients are asked, for a stage that the user named, and only where the
        server has no clean examples. The one stage that they can apply is `forget`.
        """
        return None

    def rows(self, replies: int) -> int:
        """If it `mixes`, how many rows it makes of so many."""
        return replies


@lru_cache(maxsize=1)  # most are blank
def remark(text: str = "") -> Verdict:
    """No judgement, only words to add to the client's reason."""
    return Verdict(Status.AGGREGATED, text)
