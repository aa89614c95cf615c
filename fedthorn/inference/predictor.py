"""Answering new inputs with a run's model."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from fedthorn.config.schema import Config, known_encoding
from fedthorn.data.readers.tables.headers import ENCODING
from fedthorn.errors import InputError, cause, printable
from fedthorn.inference.saved_model import SavedModel
from fedthorn.models import weights
from fedthorn.models.devices import find_device
from fedthorn.models.learner import Learner
from fedthorn.models.randomness import seeded_everywhere
from fedthorn.models.shared_blocks import share_blocks
from fedthorn.runs.folder import MODEL, SAVED_MODEL
from fedthorn.runs.opinions import SECOND_OPINION, why_unchecked
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.task import Task

if TYPE_CHECKING:
    from fedthorn.inference.second_opinion import Check

Predictions = dict[str, list[Any]]
Threshold = float | Mapping[str, float] | None
_FILE_NAME = re.compile(r"\S+\.(csv|tsv|txt|jsonl?|parquet|xlsx)(\.gz)?", re.IGNORECASE)


class Predictor:
    """A run's final model, with its preprocessing. `load_model` returns one.

    Each method takes the path of a file or folder, or data in memory: a list of texts, images or
    rows, an array, or a DataFrame. `encoding` is that of a text file that is not UTF-8.

    If the run has a second opinion, each answer is the model's favourite among the labels that it
    allows, and a call warns if far more are overruled than expected.

    Args:
        saved: The run's stored model.
        model, plugin_dir, device, unchecked, threshold: As for `load_model`.

    Attributes:
        classes: The labels, in the order of the model's outputs. A number has only "value".
        module: The torch module alone, whose answers are unchecked.

    Example:
        >>> columns = fedthorn.load_model("runs/digits").predict_columns(np.zeros((2, 8, 8), "u1"))
        >>> list(columns), len(columns["label"])
        (['label', 'confidence', 'overruled'], 2)
    """

    def __init__(
        self,
        saved: SavedModel,
        model: str | None,
        plugin_dir: str | Path,
        device: str,
        unchecked: bool = False,
        threshold: Threshold = None,
    ) -> None:
        self.saved, self.task = saved, task_of(saved.local_config(model, plugin_dir, device))
        self.learner = _build(saved, self.task)
        if threshold is not None:
            self.learner.target = self.learner.target.with_thresholds(threshold, saved.classes)
        self.classes: tuple[str, ...] = saved.classes
        self.module: nn.Module = self.learner.model
        self._is_checked = not unchecked and SECOND_OPINION in saved.folder.summary()

    @cached_property
    def check(self) -> "Check | None":
        if not self._is_checked:
            return None
        from fedthorn.inference.second_opinion import load_check  # SciPy is slow to import

        return load_check(self.saved, self.task)

    def predict(self, inputs: object, *, encoding: str = ENCODING) -> list[Any]:
        """The label or the value of each input, or a language model's response, in their order."""
        answers = (next(iter(answers.values())) for _, answers in self._batches(inputs, encoding))
        return [answer for batch in answers for answer in batch]

    def predict_columns(
        self, inputs: object, *, encoding: str = ENCODING, probabilities: bool = False
    ) -> Predictions:
        """All that `fedthorn predict` writes, such as "label" and "overruled", by column.

        With `probabilities`, each class has a column too, such as "probability_home".
        """
        columns: Predictions = defaultdict(list)
        for batch in self.stream(inputs, encoding=encoding, probabilities=probabilities):
            for name, values in batch.items():
                columns[name] += values
        return dict(columns)

    def stream(
        self, inputs: object, *, encoding: str = ENCODING, probabilities: bool = False
    ) -> Iterator[Predictions]:
        """As `predict_columns`, a batch at a time. Images are read as they are needed."""
        for names, answers in self._batches(inputs, encoding, probabilities):
            yield names | answers

    def encoded(self, inputs: object, config: Config) -> Iterator[tuple[Predictions, Tensor]]:
        """Batches for the model, each with the columns that name its inputs.

        The `config` is the model's own, but for how it says to read the file.
        """
        reader = task_of(config).reader
        size = self.learner.prediction_batch
        for part in reader.new_inputs(self.saved.shape, inputs):
            for start in range(0, len(part.inputs), size):
                rows = slice(start, start + size)
                names = {name: list(values[rows]) for name, values in part.names.items()}
                yield names, torch.tensor(part.inputs[rows], device=self.learner.device)

    def _batches(
        self, inputs: object, encoding: str, probabilities: bool = False
    ) -> Iterator[tuple[Predictions, Predictions]]:
        inputs, overruled, rows = _as_path_or_data(inputs), 0, 0
        config = self.task.config.model_copy(update={"encoding": _known(encoding)})
        for names, batch in self.encoded(inputs, config):
            answers = self._answers(batch, probabilities)
            overruled, rows = overruled + sum(answers.get("overruled", ())), rows + len(batch)
            yield names, answers
        if self.check and (found := self.check.calibration).is_far_more(overruled, rows):
            warnings.warn(
                f"The second opinion overruled {overruled:,} of {rows:,} answers "
                f"({overruled / rows:.1%}), where about {found.expected_overruled:.1%} is "
                "expected. That is either an attack, or data of another kind than its examples. To "
                f"look for a trigger in those inputs: {self._audit_command(inputs, encoding)}",
                stacklevel=3,
            )

    @torch.no_grad()
    def _answers(self, batch: Tensor, probabilities: bool) -> Predictions:
        learner, target, marks = self.learner, self.learner.target, {}
        if self.check:
            trusted = self._trusted(batch)
            answers = self.check.trusted.rule.answers(
                learner.forward(batch), trusted, self.check.slack
            )
            outputs, marks = answers.scores, {"overruled": answers.overruled.tolist()}
        else:
            outputs = target.outputs(learner, batch)
        more = target.probabilities(outputs, self.classes) if probabilities else {}
        return target.decode(outputs, self.classes) | marks | more

    @cached_property
    def _trusted(self) -> nn.Module:
        """It runs first, and the federated model takes the results of the blocks that it shares."""
        check = cast("Check", self.check)
        if check.encoder:
            share_blocks(check.encoder.model, self.module)
        return check.trusted

    def _audit_command(self, inputs: object, encoding: str) -> str:
        folder, column = self.saved.folder, self.task.config.text_column
        stored, is_file = folder.config(), isinstance(inputs, Path)
        words = [str(folder.path), f"suspect={inputs if is_file else 'A_FILE_OF_THEM'}"]
        words += [f"suspect-column={column}"] * (column != stored.text_column)
        words += [f"suspect-encoding={encoding}"] * (encoding != stored.encoding)
        return f"fedthorn audit {printable(' '.join(map(quote, words)), 1000)}"


def load_model(
    run: str | os.PathLike[str],
    *,
    device: str = "auto",
    model: str | None = None,
    plugin_dir: str | Path = ".",
    unchecked: bool = False,
    threshold: Threshold = None,
) -> Predictor:
    """The final model of a run, from its folder alone.

    Args:
        run: The run's folder. It needs neither private/ nor the data.
        device: "auto", "cpu", "cuda" or "cuda:N".
        model: Your own `module:factory`, if it built the run's model on another machine. A folder
            cannot ask for code to be imported.
        plugin_dir: Where that module lies, unless it is installed.
        unchecked: Give the federated model's own answers, even if the run has a second opinion.
        threshold: The probability from which a rare class or label is flagged, or a mapping from
            any classes or labels to theirs. The run's report shows what each value does.

    Returns:
        A `Predictor`. On a GPU it keeps your process's torch settings, so with TF32 a confidence
        can differ slightly from that of `fedthorn predict`.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> images = (load_digits().images[:3] * 255 / 16).astype(np.uint8)
        >>> fedthorn.load_model("runs/digits").predict(images)  # from `fedthorn run`
        ['0', '1', '2']
    """
    saved = SavedModel.open(Path(run).expanduser())
    predictor = Predictor(saved, model, plugin_dir, device, unchecked, threshold)
    why = None if predictor.check or unchecked else why_unchecked(saved.folder.summary())
    if why and why.is_unexpected:
        warnings.warn(f"The answers are unchecked. {printable(why.reason, 600)}", stacklevel=2)
    return predictor


def _build(saved: SavedModel, task: Task) -> Learner:
    config, folder = task.config, saved.folder
    try:
        with seeded_everywhere(config.seed):
            learner = task.model.build(saved.shape, len(saved.classes))
    except InputError as error:
        if SAVED_MODEL in folder.summary() or config.plugin_dir:
            raise
        raise InputError(
            f"{folder.path} is from a release that stored only the weights, so it needs "
            f"the tokenizer and config.json of {config.model}. {error}"
        ) from error
    except Exception as error:  # the folder's files may hold anything
        raise InputError(f"Cannot build the model of {folder.path}: {cause(error)}") from error
    weights.attach(learner.model.cpu(), folder.path / MODEL, config.model)
    learner.model.to(find_device(config.device)).eval()
    return learner


def _known(encoding: str) -> str:
    try:
        return known_encoding(encoding)
    except ValueError as error:
        raise InputError(f"Bad value encoding={printable(encoding)}: {error}.") from None


def _as_path_or_data(inputs: object) -> object:
    """One string may be a path, or a text. A word that happens to name a folder is a text."""
    if isinstance(inputs, str):
        exists = os.path.exists(os.path.expanduser(inputs))  # noqa: PTH110, PTH111
        if not (_FILE_NAME.fullmatch(inputs) or (exists and re.search(r"\w[./]|[./]\w", inputs))):
            return inputs
    elif not isinstance(inputs, os.PathLike):
        return inputs
    if not (path := Path(inputs).expanduser()).exists():
        raise InputError(f"The input {printable(path.absolute(), 500)} does not exist.")
    return path
