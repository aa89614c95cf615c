"""What a second opinion does for one kind of target."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.detectors.second_opinion.calibration import Calibration, unseen_rows
from fedthorn.detectors.second_opinion.check import Answers
from fedthorn.detectors.second_opinion.folds import Fit, Labels, Scores, Trial, one_thread
from fedthorn.detectors.second_opinion.slack import Scored


class Rule(ABC):
    """A trusted model has the same outputs as the model that it checks.

    Attributes:
        name: The target's.
        needs: What the examples must hold.
        figures: Those of the target's own that are measured on checked answers too.
    """

    name: ClassVar[str]
    needs: ClassVar[str]
    figures: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def answers(self, outputs: Tensor, trusted: Tensor, slack: Tensor) -> Answers:
        """The checked outputs, whatever the model's own hold. `torch.export` can follow it."""

    @abstractmethod
    def is_enough(self, labels: NDArray[Any], groups: Labels) -> bool:
        """Whether examples hold what it `needs`. Rows of one group count once."""

    @abstractmethod
    def fit(
        self, features: Scores, labels: NDArray[Any], outputs: int, seed: int, groups: Labels
    ) -> Fit:
        """A trusted model of these rows."""

    def calibrate(
        self,
        trial: Trial,
        outputs: NDArray[Any],
        cost: float,
        *,
        unseen: bool | NDArray[np.bool_] = False,
        held_out: Scored | None = None,
    ) -> Calibration:
        """Set the check for one model.

        Args:
            outputs: The model's, for the trial's rows.
            cost: How much of the target's main figure the check may cost.
            unseen: Whether the model never trained on those rows, or on each.
            held_out: Further rows, on which neither model trained.
        """
        own = Scored(trial.labels, outputs, trial.out_of_fold)
        with one_thread():
            return self._calibrate(trial, own, unseen_rows(own, unseen, held_out), cost)

    @abstractmethod
    def _calibrate(
        self, trial: Trial, own: Scored, unseen: Scored | None, cost: float
    ) -> Calibration: ...

    @abstractmethod
    def insisting(self, rows: Scored) -> Scores:
        """The outputs of a model that answers each row's label."""

    @abstractmethod
    def worst(self, rows: Scored, slack: Scores) -> Scores:
        """The outputs of a model that is as wrong as it can be."""

    def measurable(self, answers: Answers) -> NDArray[Any]:
        """Finite outputs that give the same answers, for the target's metrics."""
        return answers.scores.numpy()

    def checked(self, outputs: NDArray[Any], trusted: Scores, slack: Scores) -> Answers:
        return self.answers(*map(torch.tensor, (outputs, trusted, slack)))
