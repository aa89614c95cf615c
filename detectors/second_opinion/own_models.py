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
from fedthorn.detectors.second_opinion.folds import (
    FEWEST,
    FOLDS,
    Labels,
    Scores,
    Trial,
    fold_numbers,
    one_thread,
    widened,
)
from fedthorn.errors import InputError, cause
from fedthorn.models.learner import Learner, as_numpy
from fedthorn.models.optimizers import TrainingSettings
from fedthorn.models.randomness import forked_rng, seed_rng
from fedthorn.models.training import train_steps
from fedthorn.models.user_modules import class_scores

Scorer = Callable[[Any], Scores]

_STEPS = 400
# A tree's chance of 0 is an estimate, and must leave the label within some slack's reach.
_LEAST_CHANCE = 1e-6


class OwnModule(Learner):
    settings = TrainingSettings("adamw", 2e-3, 0.9, 0.01, 32, "float32")
    prediction_batch = 512

    def forward(self, inputs: Tensor) -> Tensor:
        """Whole numbers stay as they are, since they may be tokens."""
        like = next((p for p in self.model.parameters() if p.is_floating_point()), torch.empty(0))
        dtype = like.dtype if inputs.is_floating_point() else inputs.dtype
        return class_scores(self.model(inputs.to(like.device, dtype)))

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


def scores_of(model: Any, inputs: Any) -> Scores:
    """A torch module's logits, or the logarithms of `predict_proba`."""
    with refused("The model does not work on these inputs."), np.errstate(all="ignore"):
        if isinstance(model, nn.Module):
            scores = OwnModule(model).scores(inputs)
        else:
            scores = np.log(np.asarray(model.predict_proba(as_array(inputs)), np.float64))
    if scores.ndim != 2 or len(scores) != row_count(inputs) or scores.shape[1] < 2:
        raise InputError(
            f"For {row_count(inputs)} inputs the model gave scores of shape {scores.shape}. It "
            "must give one for each class."
        )
    return scores


def row_count(inputs: Any) -> int:
    with refused("The inputs must be rows."):
        return int(inputs.shape[0]) if hasattr(inputs, "shape") else len(inputs)


def fit_own(trusted: Any, inputs: Any, labels: Labels, seed: int) -> tuple[Scorer, Trial]:
    """Fits a torch factory's modules, or copies of an estimator, on the folds and on all rows."""
    counts = np.bincount(labels)
    fitted = np.flatnonzero(counts >= FEWEST)
    if isinstance(trusted, nn.Module) or not (hasattr(trusted, "fit") or callable(trusted)):
        raise InputError(
            "trusted= takes a scikit-learn estimator, or a function that returns a new torch "
            f"module, as in trusted=lambda: Net(). It was given a {type(trusted).__name__}."
        )
    if len(fitted) < 2:
        raise InputError(f"trusted= needs at least {FEWEST} examples each of two classes.")

    is_estimator = hasattr(trusted, "fit") and not isinstance(trusted, type)
    made: list[nn.Module] = []

    def scorer(rows: Labels) -> Scorer:
        some = _safe_indexing(as_array(inputs), rows)
        with refused("The trusted model cannot be fitted."):
            if is_estimator:
                model = _fitted_copy(trusted, some, fitted.searchsorted(labels[rows]), seed)
            else:
                model = _trained(trusted, Examples(as_numbers(some), labels[rows]), seed, made)

        def score(new: Any) -> Scores:
            scores = scores_of(model, new)
            scores = scores.clip(np.log(_LEAST_CHANCE)) if is_estimator else scores[:, fitted]
            if not np.isfinite(scores).all():
                raise InputError("The trusted model's scores for an input are not finite numbers.")
            return widened(scores, fitted, len(counts))

        return score

    usable, folds = np.isin(labels, fitted), fold_numbers(labels, seed)
    with one_thread():
        each = [scorer(np.flatnonzero(usable & (folds != fold)))(inputs) for fold in range(FOLDS)]
        final = scorer(np.flatnonzero(usable))
        return final, Trial(labels, np.stack(each)[folds, np.arange(len(labels))], final(inputs))


def _fitted_copy(estimator: Any, inputs: Any, labels: Labels, seed: int) -> Any:
    copy = clone(estimator)
    unseeded = [k for k, v in copy.get_params().items() if k.endswith("random_state") and v is None]
    return copy.set_params(**dict.fromkeys(unseeded, seed)).fit(inputs, labels)


@torch.enable_grad()
def _trained(factory: Any, examples: Examples, seed: int, made: list[nn.Module]) -> nn.Module:
    with forked_rng(cpu := torch.device("cpu")):
        seed_rng(cpu, seed)
        learner = OwnModule(factory())
    if learner.model in made:
        raise ValueError("the function must return a new module each time")
    made.append(learner.model)
    learner.resident = {}
    with forked_rng(learner.device):
        train_steps(learner, examples, seed, _STEPS)
    return learner.model
