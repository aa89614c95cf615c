"""A user's own models: reading their scores, and fitting one as the trusted model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.utils import _safe_indexing, check_array
from torch import Tensor, nn

from fedthorn.data.examples import Examples
from fedthorn.data.targets.target import Target
from fedthorn.detectors.second_opinion.folds import (
    FOLDS,
    Labels,
    Scores,
    Trial,
    one_thread,
)
from fedthorn.errors import InputError, cause
from fedthorn.models.learner import Learner, as_numpy
from fedthorn.models.optimizers import TrainingSettings
from fedthorn.models.randomness import forked_rng, seed_rng
from fedthorn.models.training import train_steps
from fedthorn.models.user_modules import logits_in

Scorer = Callable[[Any], Scores]
# From what a module returns to a row of outputs for each input.
Reading = Callable[[Any], Tensor]

_STEPS = 400
_UNFIT = "The trusted model cannot be fitted."


def _as_rows(output: Any) -> Tensor:
    return (scores := logits_in(output)).reshape(len(scores), -1)


class OwnModule(Learner):
    settings = TrainingSettings("adamw", 2e-3, 0.9, 0.01, 32, "float32")
    prediction_batch = 512

    def __init__(self, model: nn.Module, read: Reading = _as_rows) -> None:
        super().__init__(model)
        self._read = read

    def forward(self, inputs: Tensor) -> Tensor:
        """Whole numbers stay as they are, since they may be tokens."""
        like = next((p for p in self.model.parameters() if p.is_floating_point()), torch.empty(0))
        dtype = like.dtype if inputs.is_floating_point() else inputs.dtype
        return self._read(self.model(inputs.to(like.device, dtype)))

    def scores(self, inputs: Any) -> Scores:
        """In eval mode, so that no row depends on another. The module is left as it was."""
        modes = {part: part.training for part in self.model.modules()}
        try:
            return self.outputs(as_numbers(inputs)).astype(np.float64)
        finally:
            for part, mode in modes.items():
                part.training = mode


@contextmanager
def refused(problem: str) -> Iterator[None]:
    """The user's own code and data may raise anything."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{problem} {cause(error)}") from error


def as_array(values: Any) -> Any:
    return as_numpy(values) if isinstance(values, Tensor) else values


def as_numbers(inputs: Any) -> NDArray[Any]:
    with refused("The inputs are not rows of numbers. For text, give encoder= or trusted=."):
        checked = check_array(as_array(inputs), ensure_all_finite=False, allow_nd=True)
        return np.ascontiguousarray(checked)


def row_count(inputs: Any) -> int:
    with refused("The inputs must be rows."):
        return int(inputs.shape[0]) if hasattr(inputs, "shape") else len(inputs)


class OwnTrusted:
    """An estimator or a torch factory, to be fitted on some of the `inputs` at a time."""

    def __init__(self, given: Any, inputs: Any, seed: int) -> None:
        if isinstance(given, nn.Module) or not (hasattr(given, "fit") or callable(given)):
            raise InputError(
                "trusted= takes a scikit-learn estimator, or a function that returns a new torch "
                f"module, as in trusted=lambda: Net(). It was given a {type(given).__name__}."
            )
        self._given, self._inputs, self._seed = given, as_array(inputs), seed
        self._made: list[nn.Module] = []
        self.is_estimator = hasattr(given, "fit") and not isinstance(given, type)

    def fitted(
        self, rows: Labels, labels: NDArray[Any], wrapped: Callable[[Any], Any] = lambda own: own
    ) -> Any:
        with refused(_UNFIT):
            copy = clone(self._given)
            options = copy.get_params().items()
            unseeded = [key for key, v in options if key.endswith("random_state") and v is None]
            copy.set_params(**dict.fromkeys(unseeded, self._seed))
            return wrapped(copy).fit(_safe_indexing(self._inputs, rows), labels)

    @torch.enable_grad()
    def trained(
        self, rows: Labels, labels: NDArray[Any], target: Target[Any], read: Reading = _as_rows
    ) -> nn.Module:
        examples = Examples(as_numbers(_safe_indexing(self._inputs, rows)), labels)
        with refused(_UNFIT):
            with forked_rng(cpu := torch.device("cpu")):
                seed_rng(cpu, self._seed)
                learner = OwnModule(self._given(), read)
            if learner.model in self._made:
                raise ValueError("the function must return a new module each time")
            self._made.append(learner.model)
            learner.resident, learner.target = {}, target
            with forked_rng(learner.device):
                train_steps(learner, examples, self._seed, _STEPS)
        return learner.model

    def cross_fitted(
        self, fit: Callable[[Labels], Scorer], labels: NDArray[Any], folds: Labels
    ) -> tuple[Scorer, Trial]:
        """`fit` is given rows, once for each fold and then all."""
        rows, inputs = np.arange(len(labels)), self._inputs
        with one_thread():
            each = [_finite(fit(rows[folds != fold]))(inputs) for fold in range(FOLDS)]
            final = _finite(fit(rows))
            return final, Trial(labels, np.stack(each)[folds, rows], final(inputs))


def _finite(scorer: Scorer) -> Scorer:
    def score(inputs: Any) -> Scores:
        if not np.isfinite(scores := scorer(inputs)).all():
            raise InputError("The trusted model's scores for an input are not finite numbers.")
        return scores

    return score
