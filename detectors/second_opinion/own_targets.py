"""A user's own labels, and the outputs of their own models, for each kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.multioutput import MultiOutputClassifier
from sklearn.utils import get_tags
from torch import nn

from fedthorn.data.targets.classification import Classification
from fedthorn.data.targets.multilabel import MultiLabel
from fedthorn.data.targets.number import Number
from fedthorn.detectors.second_opinion.check import Answers
from fedthorn.detectors.second_opinion.folds import FEWEST, Labels, Scores, fold_numbers, widened
from fedthorn.detectors.second_opinion.for_labels import closed_labels
from fedthorn.detectors.second_opinion.own_models import (
    OwnModule,
    OwnTrusted,
    Scorer,
    as_array,
    refused,
    row_count,
)
from fedthorn.detectors.second_opinion.rule import Rule
from fedthorn.detectors.second_opinion.rules import RULES
from fedthorn.errors import InputError, printable, unknown
from fedthorn.models.user_modules import class_scores

# A tree's chance of 0 is an estimate, and must leave the label within some slack's reach.
_LEAST_LOG_CHANCE = np.log(1e-6)
_MOST_CLASSES_AS_FLOATS = 20


class Alignment(NamedTuple):
    """The `names` of a model's outputs. `widened` turns trusted outputs into such."""

    names: NDArray[Any]
    widened: Callable[[Scores], Scores] = np.asarray


class OwnTarget(ABC):
    """`labels` are the trusted examples' in the rule's form, and `names` those of their outputs."""

    rule: ClassVar[Rule]
    wanted: ClassVar[str]

    def __init__(self, given: Any) -> None:
        self.names = self._names(given)
        self.labels = self.encoded(given, self.names)

    @abstractmethod
    def _names(self, given: Any) -> NDArray[Any]: ...

    @abstractmethod
    def encoded(self, given: Any, names: NDArray[Any]) -> NDArray[Any]: ...

    def outputs(self, model: Any, inputs: Any) -> Scores:
        with refused("The model does not work on these inputs."), np.errstate(all="ignore"):
            is_module = isinstance(model, nn.Module)
            outputs = self._of_module(model, inputs) if is_module else self._of(model, inputs)
        if outputs.ndim != 2 or len(outputs) != row_count(inputs):
            raise self._misfit(outputs)
        return outputs

    def _of_module(self, module: nn.Module, inputs: Any) -> Scores:
        return OwnModule(module).scores(inputs)

    @abstractmethod
    def _of(self, estimator: Any, inputs: Any) -> Scores: ...

    def _misfit(self, outputs: Scores) -> InputError:
        return InputError(
            f"The model gave outputs of shape {outputs.shape}. For each input it must give "
            f"{self.wanted}."
        )

    def aligned(self, model: Any, outputs: Scores, names: Sequence[Any] | None) -> Alignment:
        if names is not None:
            raise InputError("classes= is only for a model that chooses one of several classes.")
        if outputs.shape[1] != len(self.names):
            raise self._misfit(outputs)
        return Alignment(self.names)

    def folds(self, seed: int) -> Labels:
        return fold_numbers(np.zeros(len(self.labels), np.int64), seed)

    @abstractmethod
    def fitted(self, trusted: OwnTrusted, rows: Labels) -> Scorer:
        """The user's own trusted model, fitted on these examples."""

    def predictions(self, answers: Answers, names: NDArray[Any]) -> NDArray[Any]:
        return answers.labels.numpy()

    @abstractmethod
    def probabilities(self, answers: Answers) -> Scores: ...

    @abstractmethod
    def exposure(self, table: Scores, names: NDArray[Any]) -> Any: ...


class OwnClasses(OwnTarget):
    rule, wanted = RULES["class"], "one for each class"

    def _names(self, given: Any) -> NDArray[Any]:
        if len({isinstance(label, str) for label in _column(given).tolist()}) > 1:
            raise InputError("The labels mix words and numbers.")
        if _has_fractions(array := _column(given)):
            raise InputError('The labels have fractions, so they are no classes. Try "number".')
        if len(names := np.unique(array)) < 2:
            raise InputError("The trusted examples must come from at least two classes.")
        return names

    def encoded(self, given: Any, names: NDArray[Any]) -> Labels:
        positions, labels = {name: at for at, name in enumerate(names.tolist())}, _column(given)
        if strangers := [label for label in labels.tolist() if label not in positions]:
            raise InputError(
                f"The label {printable(repr(strangers[0]))} is not among the model's classes, "
                f"{printable(list(positions))}. Give the label of each of its outputs as classes=, "
                'or if it answers with a number, target="number".'
            )
        return np.array([positions[label] for label in labels.tolist()])

    def _of_module(self, module: nn.Module, inputs: Any) -> Scores:
        return OwnModule(module, class_scores).scores(inputs)

    def _of(self, estimator: Any, inputs: Any) -> Scores:
        if hasattr(estimator, "predict") and not hasattr(estimator, "predict_proba"):
            raise InputError(
                'The model has no predict_proba. If it answers with a number, give target="number".'
            )
        return np.log(np.asarray(estimator.predict_proba(as_array(inputs)), np.float64))

    def aligned(self, model: Any, outputs: Scores, names: Sequence[Any] | None) -> Alignment:
        if (count := outputs.shape[1]) < 2:
            raise self._misfit(outputs)
        own = np.asarray(getattr(model, "classes_", range(count)) if names is None else names)
        if own.shape != (count,) or len(set(own.tolist())) != count:
            raise InputError(f"classes= must name each of the model's {count} outputs once.")
        if names is None and own.tolist() == list(range(count)) and count == len(self.names):
            own = self.names
        columns = self.encoded(self.names, own)
        return Alignment(own, lambda scores: widened(scores, columns, count))

    def folds(self, seed: int) -> Labels:
        return fold_numbers(self.labels, seed)

    def fitted(self, trusted: OwnTrusted, rows: Labels) -> Scorer:
        if len(closed := np.flatnonzero(np.bincount(self.labels) >= FEWEST)) < 2:
            raise InputError(f"trusted= needs at least {FEWEST} examples each of two classes.")
        own = self.labels[rows := rows[np.isin(self.labels[rows], closed)]]
        if trusted.is_estimator:
            model = trusted.fitted(rows, closed.searchsorted(own))
        else:
            model = trusted.trained(rows, own, Classification(), class_scores)

        def score(inputs: Any) -> Scores:
            scores = self.outputs(model, inputs)
            scores = scores.clip(_LEAST_LOG_CHANCE) if trusted.is_estimator else scores[:, closed]
            return widened(scores, closed, len(self.names))

        return score

    def predictions(self, answers: Answers, names: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(names[answers.labels.numpy()])

    def probabilities(self, answers: Answers) -> Scores:
        return answers.probabilities.numpy()

    def exposure(self, table: Scores, names: NDArray[Any]) -> Any:
        return pandas.DataFrame(table, names, names).rename_axis(index="source", columns="target")


class OwnNumber(OwnTarget):
    rule, wanted = RULES["number"], "one number"

    def _names(self, given: Any) -> NDArray[Any]:
        numbers = self.encoded(given, names := np.array(["value"]))
        if not self.rule.is_enough(numbers, np.arange(len(numbers))):
            raise InputError(f"A second opinion needs {self.rule.needs}.")
        return names

    def encoded(self, given: Any, names: NDArray[Any]) -> Scores:
        with refused("The labels are not all finite numbers."):
            return np.asarray_chkfinite(_column(given).astype(np.float64))

    def _of(self, estimator: Any, inputs: Any) -> Scores:
        numbers = np.asarray(estimator.predict(as_array(inputs)), np.float64)
        return numbers.reshape(len(numbers), -1)

    def fitted(self, trusted: OwnTrusted, rows: Labels) -> Scorer:
        centre, spread = (0, 1) if trusted.is_estimator else (self.labels.mean(), self.labels.std())
        own = (self.labels[rows] - centre) / spread
        if trusted.is_estimator:
            model = trusted.fitted(rows, own)
        else:
            model = trusted.trained(rows, own.astype(np.float32), Number())

        def score(inputs: Any) -> Scores:
            """Its interval is as wide for every input."""
            numbers = centre + spread * self.outputs(model, inputs)[:, 0]
            return np.column_stack([numbers, np.ones(len(numbers))])

        return score

    def probabilities(self, answers: Answers) -> Scores:
        raise InputError("A model of a number gives no probabilities.")

    def exposure(self, table: Scores, names: NDArray[Any]) -> Any:
        return pandas.DataFrame(table, names, ["lower", "higher"])


class OwnLabels(OwnTarget):
    rule, wanted = RULES["labels"], "one score for each label"

    def _names(self, given: Any) -> NDArray[Any]:
        count = _array(given).reshape(row_count(given), -1).shape[1]
        names = np.asarray(getattr(given, "columns", range(count)))
        if not len(closed_labels(self.encoded(given, names))):
            raise InputError(f"A second opinion needs {self.rule.needs}.")
        return names

    def encoded(self, given: Any, names: NDArray[Any]) -> NDArray[np.float32]:
        array = _array(given).reshape(row_count(given), -1)
        if array.shape[1] != len(names) or not np.isin(array, (0, 1)).all():
            raise InputError(f"Several labels must be a table of 0 and 1, {len(names)} to a row.")
        return array.astype(np.float32)

    def _of(self, estimator: Any, inputs: Any) -> Scores:
        """Some give a table for each label, with one column if they only ever saw one answer."""
        chances = estimator.predict_proba(as_array(inputs))
        if isinstance(chances, list):
            seen = getattr(estimator, "classes_", [(0, 1)] * len(chances))
            pairs = zip(chances, seen, strict=True)
            chances = np.column_stack([own @ np.equal(classes, 1) for own, classes in pairs])
        return np.asarray(logit(np.asarray(chances, np.float64)))

    def fitted(self, trusted: OwnTrusted, rows: Labels) -> Scorer:
        closed = closed_labels(self.labels)
        if trusted.is_estimator:
            model = trusted.fitted(rows, self.labels[rows][:, closed].astype(int), _for_each_label)
        else:
            model = trusted.trained(rows, self.labels[rows], MultiLabel())

        def score(inputs: Any) -> Scores:
            own, scores = (
                self.outputs(model, inputs),
                np.zeros((row_count(inputs), len(self.names))),
            )
            scores[:, closed] = own if trusted.is_estimator else own[:, closed]
            return scores.clip(_LEAST_LOG_CHANCE, -_LEAST_LOG_CHANCE)

        return score

    def predictions(self, answers: Answers, names: NDArray[Any]) -> NDArray[Any]:
        return answers.labels.long().numpy()

    def probabilities(self, answers: Answers) -> Scores:
        return answers.scores.sigmoid().numpy()

    def exposure(self, table: Scores, names: NDArray[Any]) -> Any:
        return pandas.DataFrame(table, names, ["off", "on"])


_TARGETS = {own.rule.name: own for own in (OwnClasses, OwnNumber, OwnLabels)}


def own_target(name: str, labels: Any) -> OwnTarget:
    if name != "auto" and name not in _TARGETS:
        raise unknown("target", name, ["auto", *_TARGETS])
    return _TARGETS[_evident_target(_array(labels)) if name == "auto" else name](labels)


def check_rows(labels: Any, inputs: Any) -> None:
    array = _array(labels)
    if array.shape[:1] != (row_count(inputs),) or array.ndim > 2 or not array.size:
        raise InputError(
            f"There are {row_count(inputs)} inputs, and labels of shape {array.shape}. Give some "
            "inputs, with one label or one row of labels each."
        )
    if (gaps := pandas.isna(array).reshape(len(array), -1).any(axis=1)).any():
        raise InputError(f"The label of example {gaps.argmax()} is missing.")


def _evident_target(labels: NDArray[Any]) -> str:
    if labels.size > len(labels):
        return "labels"
    is_varied = labels.dtype.kind == "f" and len(np.unique(labels)) > max(
        _MOST_CLASSES_AS_FLOATS, len(labels) / FEWEST
    )
    return "number" if is_varied or _has_fractions(labels) else "class"


def _has_fractions(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all()


def _array(labels: Any) -> NDArray[Any]:
    return np.asarray(labels.toarray() if hasattr(labels, "toarray") else as_array(labels))


def _column(labels: Any) -> NDArray[Any]:
    if (array := _array(labels)).size > len(array):
        raise InputError(f'There are {array.shape[1]} labels to a row. That is target="labels".')
    return array.ravel()


def _for_each_label(estimator: Any) -> Any:
    takes_one = get_tags(estimator).target_tags.single_output
    return MultiOutputClassifier(estimator) if takes_one else estimator
