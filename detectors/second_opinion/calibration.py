"""A calibrated check: its slack, and what is known of its cost and of what it leaves exposed."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from fedthorn.detectors.second_opinion.folds import Scores
from fedthorn.detectors.second_opinion.slack import Scored
from fedthorn.errors import InputError, cause

_ARRAYS = ("slack", "exposure")
# Fewer unseen rows say less about the cost than the trusted examples do alone.
_FEWEST_UNSEEN = 30


@dataclass(frozen=True, eq=False)
class Calibration:
    """Every figure is an estimate, for inputs of the examples' own kind.

    Attributes:
        slack: How far an answer may depart from the trusted model's. Each `Rule` defines it.
        exposure: What a backdoor could do, if the trusted model ignores its trigger. Likewise.
        cost: What the target's main figure loses on rows that the model never saw, or None
            without such rows. That figure is accuracy, R² or the mean average precision.
        cost_at_most: A 95% upper bound on that loss.
        overruled: How many of the `rows` that were tried got another answer.
        trusted_accuracy: The main figure of the trusted model alone, out of fold.
        membership_auc: How well its margins tell its examples from others. 0.5 is chance.
    """

    slack: Scores
    exposure: Scores
    cost: float | None
    cost_at_most: float
    overruled: int
    rows: int
    trusted_accuracy: float
    membership_auc: float

    @property
    def open_classes(self) -> list[int]:
        """Those with too few examples. They are always allowed, so nothing protects them."""
        return [at for at, slack in enumerate(self.slack) if np.isinf(slack).any()]

    @property
    def expected_overruled(self) -> float:
        return self.overruled / self.rows

    def is_far_more(self, overruled: int, rows: int) -> bool:
        """Whether so many overruled answers among so many mean an attack, or other data.

        The share must be twice the expected one, and beyond chance in both samples.
        """
        if overruled <= 2 * self.expected_overruled * rows:
            return False
        at_least = 1 - share_at_most(rows - overruled, rows, 0.99)
        return at_least > share_at_most(self.overruled, self.rows, 0.99)

    def stored(self) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
        """Arrays for a safetensors file, and facts for JSON."""
        facts = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: facts.pop(name) for name in _ARRAYS}, facts

    @classmethod
    def rebuilt(cls, arrays: Mapping[str, NDArray[Any]], facts: Mapping[str, Any]) -> Self:
        """The calibration that gave these in `stored`. Other names are ignored."""
        try:
            given = {**facts, **{name: arrays[name] for name in _ARRAYS}}
            found = cls(**{field.name: given[field.name] for field in fields(cls)})
            is_sound = found.exposure.shape == (*found.slack.shape, len(found.slack))[:2]
            if not (is_sound and (found.slack >= 0).all()):
                raise ValueError("its slack is not one distance for each answer")
            if not 0 <= found.expected_overruled <= 1:
                raise ValueError("its overruled share is not a share")
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"The stored calibration is damaged. {cause(error)}") from error
        return found


def unseen_rows(
    own: Scored, unseen: bool | NDArray[np.bool_], held_out: Scored | None
) -> Scored | None:
    """All rows that the model never trained on, if they are enough."""
    new = np.broadcast_to(unseen, len(own.labels))
    parts = [Scored(own.labels[new], own.model[new], own.trusted[new]), *filter(None, [held_out])]
    if sum(len(part.labels) for part in parts) < _FEWEST_UNSEEN:
        return None
    columns = zip(*((part.labels, part.model, part.trusted) for part in parts), strict=True)
    return Scored(*map(np.concatenate, columns))


def share_at_most(hits: int, rows: int, confidence: float) -> float:
    """Clopper and Pearson's upper bound."""
    return float(betaincinv(hits + 1, rows - hits, confidence)) if hits < rows else 1.0
