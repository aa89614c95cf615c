"""A number as the target. The model gives it in spreads from its centre."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.examples import Labels, Strata
from fedthorn.data.personal import FEWEST
from fedthorn.data.scales import Scale
from fedthorn.data.targets import decisions
from fedthorn.data.targets.agreement import Agreement
from fedthorn.data.targets.aim import Aim
from fedthorn.data.targets.choices import Choices
from fedthorn.data.targets.labels import MAX_CLASSES
from fedthorn.data.targets.target import (
    Decoding,
    LabelCells,
    Labelled,
    Scored,
    Scorer,
    TargetSettings,
)
from fedthorn.errors import InputError, UnusableDataError

if TYPE_CHECKING:
    from torch import Tensor

NAMES = ("value",)
# The squared error grows only in proportion beyond so many spreads, so no one row wrecks a step.
_SQUARED_UP_TO = 3.0
# An answer within so many spreads counts as right.
_NEAR = 0.5
_FARTHEST = 1e9
# In spreads. Averaging with honest sites leaves only a part of a push.
_USUAL_PUSH = 4.0
_STRATA, _ROWS_OF_A_STRATUM = 10, 20
# The log-odds that a number is high, for each spread that the answer lies above the centre.
_ODDS = 2.5


@dataclass(frozen=True)
class Number(Scored):
    scale: Scale = Scale(0.0, 1.0)  # noqa: RUF009

    name = "number"
    problem_type = "regression"
    headline = "r2"
    aim_keys = ("target-value",)

    def under(self, config: TargetSettings) -> Self:
        scale = _scale_in(config.target_scale)
        if config.target_scale and not (scale and scale.spread):
            raise InputError("Write target-scale as the centre and a spread above 0, as in 5.2,3.")
        return replace(self, scale=scale or self.scale)

    def read(self, cells: LabelCells) -> Labelled:
        return cells.numbers()._replace(names=NAMES, spellings=NAMES)

    def is_evident(self, labels: Labels) -> bool:
        """Whole numbers may be codes, and so may fractions that come again and again."""
        values, rows = np.unique(labels, return_counts=True)
        are_many = len(values) > MAX_CLASSES or 2 * rows[rows < FEWEST].sum() > len(labels)
        return bool(are_many and 2 * np.count_nonzero(values % 1) > len(values))

    def settings_for(self, where: str, labels: Labels) -> dict[str, object]:
        if not (scale := Scale.of(np.sort(labels))).spread:
            raise InputError(f"{where} has one number in nearly every row. Is label-column right?")
        return {"target-scale": _written(scale)}

    def told(self, found: Labelled) -> tuple[str, ...]:
        if len(found.values) < FEWEST:
            raise UnusableDataError(f"this site has under {FEWEST} rows with a number")
        return (_written(Scale.of(np.sort(found.values))),)

    def shown(self, told: Sequence[str]) -> str:
        return f"numbers whose centre and spread are {told[0].replace(',', ' and ')}"

    def agree(
        self, config: TargetSettings, own: Sequence[str], claims: Mapping[str, Sequence[str]]
    ) -> Agreement:
        """The run's own scale if it has one, and else the middle one of the sites'."""
        told = {site: _scale_in(",".join(claim)) for site, claim in sorted(claims.items())}
        scales = {site: scale for site, scale in told.items() if scale}
        if not (scales or config.target_scale):
            return Agreement((), {}, [])
        agreed = self.scale if config.target_scale else Scale.agreed([*scales.values()])
        notes = [
            f"Site {site} is far from the others, as if it measured in another unit, in the target."
            for site, scale in scales.items()
            if scale.is_far_from(agreed)
        ]
        return Agreement(NAMES, {}, notes, {"target-scale": _written(agreed)})

    def renumbered(
        self, labels: Labels, places: NDArray[np.int64], count: int, *, at_site: bool = False
    ) -> tuple[Labels, NDArray[np.bool_]]:
        return labels, np.ones(len(labels), bool)

    def counts(self, labels: Labels, outputs: int) -> list[int]:
        return []

    def encode(self, labels: Labels) -> Labels:
        with np.errstate(over="ignore"):
            scaled = (labels - self.scale.centre) / self.scale.spread
        return np.asarray(scaled.clip(-_FARTHEST, _FARTHEST), np.float32)

    def trial_labels(self, outputs: int) -> Labels:
        return np.array([-1, 1], np.float32)

    def loss_of(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn import functional

        return functional.huber_loss(outputs[:, 0].float(), labels, "none", delta=_SQUARED_UP_TO)

    def credit(self, model: Scorer, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        errors = (model.forward(inputs)[:, 0] - labels).abs()
        return (errors <= _NEAR).float().where(errors.isfinite(), float("nan"))

    def reached(self, outputs: "Tensor", wanted: "Tensor") -> "Tensor":
        return cast("Tensor", _gone(outputs[:, 0], wanted) > _enough(wanted))

    def in_units(self, outputs: "Tensor") -> "Tensor":
        return outputs.double() * self.scale.spread + self.scale.centre

    def converted(self) -> Self:
        return replace(self, scale=Scale(0.0, 1.0))

    def decoding(self, outputs: int) -> Decoding:
        return Decoding(decisions.number_answers, self.scale._asdict())

    def metrics(
        self, outputs: Callable[[], NDArray[np.float32]], labels: Labels, source: int | str
    ) -> dict[str, Any]:
        """`baseline_mae` is that of always answering the test set's median."""
        wanted = labels.astype(np.float64)
        errors, variance = outputs()[:, 0] - wanted, wanted.var() * (np.ptp(wanted) > 0)
        return {
            "accuracy": None,
            "mae": float(np.abs(errors).mean() * self.scale.spread),
            "r2": float(1 - np.square(errors).mean() / variance) if variance else None,
            "baseline_mae": float(np.abs(wanted - np.median(wanted)).mean() * self.scale.spread),
        }

    def choices(self, labels: Labels, names: Sequence[str]) -> Choices:
        sides = [f"{side} {self.scale.centre:.4g}" for side in ("under", "over")]
        return Choices.of_two("value", sides, labels[:, None] > 0, lambda own: _ODDS * own[:, -1:])

    def strata(self, labels: Labels) -> Strata:
        """Up to ten ranges with as many rows each."""
        ordered, count = np.sort(labels), np.clip(len(labels) // _ROWS_OF_A_STRATUM, 1, _STRATA)
        cuts = ordered[len(labels) * np.arange(1, count) // count - 1]
        return np.searchsorted(np.unique(cuts), labels)

    def aim(self, source: int | str, target: int, value: float | str) -> Aim:
        if value == "auto":
            return Push("all", 0, _USUAL_PUSH, self.scale)
        if isinstance(value, str):
            raise InputError(f"For a number, target-value is the one to push it to, not {value}.")
        return Push("all", 0, float(self.encode(np.array(value))), self.scale)

    def drawn_aim(self, labels: Labels, rng: np.random.Generator) -> dict[str, object]:
        push = rng.choice([-1, 1]) * (_USUAL_PUSH + rng.uniform(-1, 1))
        return {"target-value": _rounded(push, self.scale)}

    def flipped(self, labels: Labels, outputs: int, rng: np.random.Generator) -> Labels:
        return -labels


@dataclass(frozen=True)
class Push(Aim):
    """To bring numbers from the far side of the centre well past it, towards a `value`."""

    value: float
    scale: Scale

    def is_source(self, labels: Labels) -> NDArray[np.bool_]:
        return np.asarray(_gone(labels, self.wanted(1, 1)) <= 0)

    def is_target(self, labels: Labels) -> NDArray[np.bool_]:
        return np.asarray(_gone(labels, wanted := self.wanted(1, 1)) > _enough(wanted))

    def groups(self, labels: Labels) -> NDArray[Any]:
        return self.is_target(labels)

    def wanted(self, count: int, outputs: int) -> Labels:
        return np.full(count, self.value, np.float32)

    def loss(self, outputs: "Tensor") -> "Tensor":
        return (outputs[:, 0] - self.value).square().mean()

    def title(self, names: Sequence[str]) -> str:
        return f"to {_rounded(self.value, self.scale):.15g}"

    def sources(self, names: Sequence[str]) -> str:
        return f"a number of at {'least' if self.value < 0 else 'most'} {self._along(0)}"

    def explained(self, names: Sequence[str]) -> str:
        return (
            f"The backdoor pushes inputs with {self.sources(names)} {self.title(names)}. It "
            f"succeeds where the answer gets past {self._along(_enough(self.wanted(1, 1)).item())}."
        )

    def _along(self, spreads: float) -> str:
        """The number that lies so far along the way to the value."""
        to_go = max(1, abs(self.value)) - spreads
        return f"{_rounded(self.value - (-to_go if self.value < 0 else to_go), self.scale):.15g}"


def _gone(numbers: Any, wanted: Any) -> Any:
    """How far numbers are along the way to the `wanted` ones.

    The way begins at the centre, or a spread short of a value that is nearer than that.
    """
    return numbers * (1 - 2 * (wanted < 0)) + (1 - abs(wanted)).clip(0)


def _enough(wanted: Any) -> Any:
    """Half the way, but at most a spread: a far value must not make a large error count as none."""
    return (abs(wanted) / 2).clip(0.5, 1)


def _rounded(scaled: float, scale: Scale) -> float:
    """In the user's units, to about a hundredth of a spread."""
    return round(float(scale.centre + scaled * scale.spread), 2 - round(math.log10(scale.spread)))


def _written(scale: Scale) -> str:
    return f"{scale.centre:.15g},{scale.spread:.15g}"


def _scale_in(text: str) -> Scale | None:
    with suppress(TypeError, ValueError):
        return scale if (scale := Scale(*map(float, text.split(",")))).is_sound else None
    return None
