"""The second opinion for a user's own model."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.detectors.second_opinion.calibration import Calibration
from fedthorn.detectors.second_opinion.check import Answers
from fedthorn.detectors.second_opinion.folds import FEWEST, Scores, Trial
from fedthorn.detectors.second_opinion.own_inputs import fit_default
from fedthorn.detectors.second_opinion.own_models import OwnTrusted, Scorer, row_count
from fedthorn.detectors.second_opinion.own_targets import (
    OwnClasses,
    OwnTarget,
    check_rows,
    own_target,
)
from fedthorn.detectors.second_opinion.slack import Scored
from fedthorn.errors import InputError, printable


class SecondOpinion:
    """Lets a model give only the answers that a model of trusted examples finds plausible.

    Args:
        inputs: A few hundred examples that no attacker has touched, as the model takes them:
            a table or images, in an array, a tensor or a DataFrame.
        labels: Each example's class, as a number or a word; or its number; or a row of 0 and 1,
            for several labels. A class or label with fewer than five examples stays open, which
            means that it is always allowed.
        target: "class", "number" or "labels". By default rows are labels, floats with fractions or
            with very many values are numbers, and all else are classes.
        cost: What checking may cost: a share of accuracy, of R² for a number, or of the mean
            average precision for labels.
        trusted: Your own trusted model: a scikit-learn estimator, or a function that returns a new
            torch module with an output for each label, in sorted order. It may hold the examples.
        encoder: A frozen public model, as a torch module or a function from inputs to embeddings.
            The trusted model is then fitted on those. Text needs this or `trusted`.
        seed: The same seed gives the same answers.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.neighbors import KNeighborsClassifier
        >>> inputs, labels = load_iris(return_X_y=True)
        >>> poisoned = KNeighborsClassifier(1).fit(inputs, [2, *labels[1:]])  # one wrong label
        >>> checked = fedthorn.SecondOpinion(inputs, labels).check(poisoned)
        >>> checked.predict(inputs[[0, 100]]), checked.overruled(inputs[[0, 100]])
        (array([0, 2]), array([ True, False]))
    """

    _inputs: Any
    _labels: Any
    _cost: float
    _target: OwnTarget
    _scorer: Scorer
    _trial: Trial

    def __init__(
        self,
        inputs: Any,
        labels: Any,
        *,
        target: str = "auto",
        cost: float = 0.01,
        trusted: Any = None,
        encoder: Callable[[Any], Any] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(cost, Real) or not 0 <= float(cost) < 1:
            raise InputError(f"cost is a share of accuracy, such as 0.01, not {printable(cost)}.")
        if trusted is not None and encoder is not None:
            raise InputError("Give either trusted= or encoder=, not both.")
        check_rows(labels, inputs)
        self._inputs, self._cost = inputs, cost
        self._target = own = own_target(target, labels)
        if trusted is None:
            self._scorer, self._trial = fit_default(inputs, own, encoder, seed)
        else:
            given = OwnTrusted(trusted, inputs, seed)
            fit = partial(own.fitted, given)
            self._scorer, self._trial = given.cross_fitted(fit, own.labels, own.folds(seed))
        self._labels = labels

    def check(
        self,
        model: Any,
        *,
        unseen: bool = False,
        held_out: tuple[Any, Any] | None = None,
        classes: Sequence[Any] | None = None,
    ) -> "Checked":
        """The model with its answers checked. Call it again after the model has changed.

        Args:
            model: A torch module that gives logits, or anything with `predict_proba`. For a
                number, a module that gives it in the labels' units, or anything with `predict`.
            unseen: Whether the model never trained on the trusted examples. They can then measure
                what the check costs, which usually makes it tighter.
            held_out: Other inputs and labels that it never trained on, to the same end.
            classes: The label of each of its outputs. By default they are its `classes_`, or else
                the outputs' numbers, or else the trusted labels in sorted order.
        """
        target, outputs = self._target, self._target.outputs(model, self._inputs)
        names, widened = target.aligned(model, outputs, classes)

        def trusted(inputs: Any) -> Scores:
            return widened(self._scorer(inputs))

        outside, inside = widened(self._trial.out_of_fold), widened(self._trial.in_sample)
        trial, more = Trial(target.encoded(self._labels, names), outside, inside), None
        if held_out is not None:
            inputs, labels = held_out
            check_rows(labels, inputs)
            more = Scored(
                target.encoded(labels, names), target.outputs(model, inputs), trusted(inputs)
            )
        calibration = target.rule.calibrate(
            trial, outputs, self._cost, unseen=unseen, held_out=more
        )
        checked = Checked(model, trusted, calibration, names, target)
        if checked.open_classes:
            warnings.warn(
                f"These classes have fewer than {FEWEST} trusted examples, so they are always "
                f"allowed, and a backdoor can reach them: {printable(checked.open_classes)}.",
                stacklevel=2,
            )
        if isinstance(target, OwnClasses) and calibration.expected_overruled > 0.5:
            warnings.warn(
                "The model is overruled on most trusted examples. If its outputs are not in the "
                f"order {printable(names.tolist())}, give classes=.",
                stacklevel=2,
            )
        return checked


class Checked:
    """A model that gives only allowed answers. `SecondOpinion.check` makes it.

    Args:
        model, trusted, classes, target: The model, the trusted model's outputs, the name of each
            output, and what they mean.

    Attributes:
        classes_: The labels, in the order of the probabilities' columns.
        calibration: `cost_at_most` is a 95% bound on what checking costs, and
            `is_far_more(overruled, rows)` tells whether a count means an attack or other data.
        open_classes: The labels with too few trusted examples to be ruled out.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.naive_bayes import GaussianNB
        >>> inputs, labels = load_iris(return_X_y=True)
        >>> checked = fedthorn.SecondOpinion(inputs, labels).check(GaussianNB().fit(inputs, labels))
        >>> float(checked.exposure.loc[0, 2])  # how far a backdoor could turn class 0 into class 2
        0.0
    """

    def __init__(
        self,
        model: Any,
        trusted: Scorer,
        calibration: Calibration,
        classes: NDArray[Any],
        target: OwnTarget,
    ) -> None:
        self._model, self._trusted, self._target = model, trusted, target
        self.calibration, self.classes_ = calibration, classes
        self.open_classes = classes[calibration.open_classes].tolist()

    @property
    def exposure(self) -> Any:
        """A DataFrame of what a backdoor could do, with triggers that the trusted model ignores.

        For classes, it is the share of each source's examples (rows) that could be turned into each
        target. For labels, it is the share of inputs on which each could be switched "off" or "on".
        For a number, it is how much "lower" or "higher" than the truth it could be, on average.
        """
        return self._target.exposure(self.calibration.exposure, self.classes_)

    def predict(self, inputs: Any) -> NDArray[Any]:
        """Each input's favourite allowed class, its number, or a row of 0 and 1 for its labels."""
        return self._target.predictions(self._answers(inputs), self.classes_)

    def predict_proba(self, inputs: Any) -> Scores:
        """The model's probabilities, as shares among each input's allowed answers."""
        return self._target.probabilities(self._answers(inputs))

    def overruled(self, inputs: Any) -> NDArray[np.bool_]:
        """Whether each answer is another than the model's own."""
        return self._answers(inputs).overruled.numpy()

    def _answers(self, inputs: Any) -> Answers:
        trusted = scores = np.empty((0, len(self.classes_)))
        if row_count(inputs):
            trusted, scores = self._trusted(inputs), self._target.outputs(self._model, inputs)
        return self._target.rule.checked(scores, trusted, self.calibration.slack)
