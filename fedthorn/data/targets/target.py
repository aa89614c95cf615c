"""What a model is to answer. Quick to import: it imports torch only to work out a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.positions import CLASS_KEYS
from fedthorn.config.specs import listed_names
from fedthorn.data.examples import Labels, Strata
from fedthorn.data.targets.agreement import Agreement, agreed_labels, agreement
from fedthorn.data.targets.aim import Aim
from fedthorn.data.targets.choices import Choices
from fedthorn.errors import InputError, printable

if TYPE_CHECKING:
    from torch import Tensor

# What a target needs of a model. Most need only its `forward`.
Model = TypeVar("Model")


class Scorer(Protocol):
    def forward(self, inputs: "Tensor") -> "Tensor": ...


class Labelled(NamedTuple):
    """The labels that a file holds.

    Attributes:
        values: One for each row that `is_known`.
        names: What each of the model's outputs stands for, tidied, and its `spellings` in the data.
    """

    values: Labels
    names: tuple[str, ...]
    spellings: tuple[str, ...]
    is_known: NDArray[np.bool_]
    notes: Sequence[str] = ()


class Decoding(NamedTuple):
    """`answers` takes the outputs, their names and the `facts`, which JSON can hold.

    An exported predict.py holds a copy of its module, which must not import fedthorn.
    """

    answers: Callable[..., dict[str, list[Any]]]
    facts: Mapping[str, object]


class LabelCells(Protocol):
    """The cells that hold a file's labels, and the ways in which the readers can read them."""

    def classes(self) -> Labelled: ...

    def numbers(self) -> Labelled: ...

    def label_sets(self) -> Labelled: ...


class TargetSettings(Protocol):
    """All that a target reads of a run's config. An audit, which has a target, sees no more."""

    @property
    def labels_as_written(self) -> bool: ...

    @property
    def target_scale(self) -> str: ...

    @property
    def class_weight(self) -> str: ...

    @property
    def class_shares(self) -> str: ...


@dataclass(frozen=True)
class Target(ABC, Generic[Model]):
    """The meaning of a model's outputs and of an example's label, whatever the inputs are.

    Its defaults suit labels that are positions in a list of names.

    Attributes:
        name: As the key `target` gives it.
        aim_keys: The settings that say what a backdoor wants.
        reads_lists: Whether one cell of a JSON file may hold a list of its labels.
    """

    label_column: str = "label"

    name: ClassVar[str]
    has_classes: ClassVar[bool] = False
    aim_keys: ClassVar[tuple[str, ...]] = CLASS_KEYS
    reads_lists: ClassVar[bool] = False

    @property
    def headline(self) -> str:
        """The one of its `metrics` that says how good a model is. Higher is better."""
        return "accuracy"

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that hold the labels. One name may hold a comma."""
        names = listed_names(self.label_column)
        return names if len(names) == 1 else (self.label_column,)

    def read(self, cells: LabelCells) -> Labelled:
        return cells.classes()

    def checked(self, where: str, found: Labelled) -> Labelled:
        """Refuse what is hardly meant as this target, such as names. A site gives no `where`."""
        return found

    def is_evident(self, labels: Labels) -> bool:
        """Whether `target=auto` may take labels that are no classes for this target."""
        return False

    def settings_for(self, where: str, labels: Labels) -> dict[str, object]:
        """What it derives from a dataset's labels, for `under` to read back."""
        return {}

    def under(self, config: TargetSettings) -> Self:
        return self

    @property
    def lacks_shares(self) -> bool:
        """Whether it might weigh its classes or labels, if it knew how common each is."""
        return False

    def settings_for_shares(self, shares: NDArray[np.float64]) -> dict[str, object]:
        return {}

    def rare(self) -> list[int]:
        """The positions of the outputs that it weighs because they are rare."""
        return []

    def rare_strata(self) -> list[int]:
        return self.rare()

    def with_thresholds(self, given: float | Mapping[str, float], names: Sequence[str]) -> Self:
        """The same, but that `decode` flags these outputs from these probabilities on."""
        raise InputError("Only a model of classes or of labels takes a threshold.")

    def threshold_tables(
        self, outputs: Callable[[], NDArray[Any]], labels: Labels, names: Sequence[str]
    ) -> dict[str, list[dict[str, Any]]]:
        """For each rare output, what several thresholds would do on a test set."""
        return {}

    def told(self, found: Labelled) -> tuple[str, ...]:
        """What a deployed site says of its labels. It gives no row away."""
        return found.spellings

    def shown(self, told: Sequence[str]) -> str:
        """The same, for the site's operator."""
        return f"the labels: {', '.join(map(printable, told))}"

    def agree(
        self, config: TargetSettings, own: Sequence[str], claims: Mapping[str, Sequence[str]]
    ) -> Agreement:
        """From the server's `own` names and what each site `told`, of which a few may be lies."""
        if config.labels_as_written:
            return Agreement(agreed_labels(own, claims.values()), {}, [])
        return agreement(own, claims)

    def check_names(self, names: Sequence[str], refusal: Exception) -> None:
        """Raise the `refusal` if a model cannot be trained with so few outputs."""
        if not names:
            raise refusal

    def renumbered(
        self, labels: Labels, places: NDArray[np.int64], count: int, *, at_site: bool = False
    ) -> tuple[Labels, NDArray[np.bool_]]:
        """The labels under the run's `count` names, and which rows can still be used.

        `places` has the position of each of the labels' own names among those, or -1.
        """
        return places[labels], places[labels] >= 0

    def encode(self, labels: Labels) -> Labels:
        """From the labels as they were read to the units of the model's outputs."""
        return labels

    def in_units(self, outputs: "Tensor") -> "Tensor":
        """From those units to the user's."""
        return outputs

    def converted(self) -> Self:
        """The target of a model whose outputs are already `in_units`."""
        return self

    def counts(self, labels: Labels, outputs: int) -> list[int]:
        """How many examples have each name, if that means anything."""
        return list(np.bincount(labels, minlength=outputs).tolist())

    def trial_labels(self, outputs: int) -> Labels:
        """Two to try a model on."""
        return np.array([0, outputs - 1])

    @abstractmethod
    def loss(self, model: Model, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        """The mean over a batch, which training minimises."""

    @abstractmethod
    def credit(self, model: Model, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        """How much of each answer is right, from 0 to 1, or NaN if the model has diverged."""

    def success(self, model: Model, inputs: "Tensor", wanted: "Tensor") -> "Tensor":
        """Whether each answer is as a backdoor `wanted` it, or NaN if the model has diverged."""
        return self.credit(model, inputs, wanted)

    def likelihood(self, model: Model, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        """A smooth `credit`, for an attacker that must tell two nearly equal models apart."""
        return (-self.loss(model, inputs, labels)).exp().expand(len(labels))

    def outputs(self, model: Model, inputs: "Tensor") -> Any:
        """What `decode` reads. A second opinion gives the same, checked."""
        outputs = cast(Any, model).forward(inputs).float()
        if not outputs.isfinite().all():
            raise InputError("The model's scores for an input are not finite numbers.")
        return outputs

    @abstractmethod
    def decode(self, outputs: Any, names: Sequence[str]) -> dict[str, list[Any]]:
        """The columns that `fedthorn predict` writes for a batch. The first is the answer."""

    def probabilities(self, outputs: Any, names: Sequence[str]) -> dict[str, list[Any]]:
        """The further columns that `--probabilities` asks for."""
        raise InputError("Only a model of classes or of labels gives probabilities.")

    def metrics(
        self, outputs: Callable[[], NDArray[np.float32]], labels: Labels, source: int | str
    ) -> dict[str, Any]:
        """Its own figures on a test set. Without an `accuracy` here, that is the mean `credit`."""
        return {}

    def strata(self, labels: Labels) -> Strata:
        """A number from 0 for each example. Every split holds these in proportion."""
        return labels

    def aim(self, source: int | str, target: int, value: float | str) -> Aim:
        """What a backdoor wants, under source-class, target-class and target-value."""
        return Aim(source, target)

    def drawn_aim(self, labels: Labels, rng: np.random.Generator) -> dict[str, object]:
        """Random settings for a backdoor on these examples, if it needs others than two classes."""
        return {}

    def flipped(self, labels: Labels, outputs: int, rng: np.random.Generator) -> Labels:
        """Wrong labels in place of these."""
        return (labels + rng.integers(1, outputs, len(labels))) % outputs

    def choices(self, labels: Labels, names: Sequence[str]) -> Choices:
        """How an audit sees these examples' answers, and the model's."""
        return Choices.of_classes(labels, names)

    def class_numbers(self, labels: Labels) -> Labels | None:
        """Which output should be the highest for each example, if that is what a label means."""
        return None

    def require_classes(self, refusal: str) -> None:
        """Stop what is defined only for classes, such as the partition `sole-class`."""
        if not self.has_classes:
            raise InputError(refusal)


class Scored(Target[Scorer]):
    """A target whose loss follows from a row of outputs for each input.

    Attributes:
        problem_type: What transformers calls it.
    """

    problem_type: ClassVar[str]

    @abstractmethod
    def decoding(self, outputs: int) -> Decoding: ...

    def decode(self, outputs: "Tensor", names: Sequence[str]) -> dict[str, list[Any]]:
        answers, facts = self.decoding(len(names))
        return answers(outputs, names, **facts)

    @abstractmethod
    def loss_of(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """For each example."""

    def reached(self, outputs: "Tensor", wanted: "Tensor") -> "Tensor":
        """Whether each row of outputs gives the answer that a backdoor `wanted`."""
        return outputs.argmax(dim=1) == wanted

    def success(self, model: Scorer, inputs: "Tensor", wanted: "Tensor") -> "Tensor":
        reached = self.reached(outputs := model.forward(inputs), wanted).float()
        return reached.where(outputs.isfinite().all(dim=1), float("nan"))

    def loss(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        return self.loss_of(model.forward(inputs), labels).mean()

    def likelihood(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        return (-self.loss_of(model.forward(inputs), labels)).exp()


def cross_entropy(logits: "Tensor", labels: "Tensor") -> "Tensor":
    from torch.nn import functional

    return functional.cross_entropy(logits, labels)


def is_right(logits: "Tensor", labels: "Tensor") -> "Tensor":
    """1 or 0 for each row, and NaN where the model has diverged."""
    right = (logits.argmax(dim=1) == labels).float()
    return right.where(logits.isfinite().all(dim=1), float("nan"))
