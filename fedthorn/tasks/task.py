"""What a kind of data must know about itself. Quick to import, as each kind's own class is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data.examples import Examples, NewInputs, RawData, Shape, Sites
from fedthorn.data.targets.catalog import target_of
from fedthorn.data.targets.target import Target
from fedthorn.errors import InputError

if TYPE_CHECKING:
    from fedthorn.data.readers.tables.schema import TableData
    from fedthorn.detectors.audit.space import Space
    from fedthorn.detectors.second_opinion.features import Features
    from fedthorn.models.encoder import Encoder
    from fedthorn.models.learner import Learner
    from fedthorn.tasks.programs import Checker

Stamp = Callable[[NDArray[Any]], NDArray[Any]]


class _Part(ABC):  # noqa: B024
    def __init__(self, task: "Task") -> None:
        self.task, self.config = task, task.config


class Reader(_Part):
    """Reads the files of one kind of data, and encodes them for the model."""

    @abstractmethod
    def load(self) -> RawData: ...

    def class_names(self) -> tuple[str, ...]:
        return self.load().classes

    def sites(self) -> Sites | None:
        """Where each example comes from, under a partition that asks the data."""
        return self.load().sites

    @abstractmethod
    def files(self) -> Mapping[str, Path]:
        """The user's files that are read, by names that say nothing of where they lie."""

    @abstractmethod
    def load_site(self, site: Site, shape: Shape) -> RawData:
        """A deployed site's own data, which may well lack a class."""

    def encode(self, raw: RawData) -> Examples:
        """The data as the model takes it."""
        return Examples(raw.inputs, raw.labels)

    @abstractmethod
    def input_shape(self) -> Shape:
        """The shape of one encoded example."""

    def settings_for_shape(self, shape: Shape) -> Mapping[str, object]:
        """The settings under which a model that had inputs of this shape reads the user's own."""
        return {}

    @abstractmethod
    def new_inputs(self, shape: Shape, given: object) -> Iterator[NewInputs]:
        """A `Path` or data in memory, prepared as in training, in parts of a bounded size.

        There is one input for each that was given, blank ones too, in their order.
        """


class SiteAgreement(_Part):
    """What deployed sites tell the server of their data, so that all prepare theirs alike."""

    @abstractmethod
    def labels(self, site: Site) -> tuple[str, ...]:
        """What the server may be told of them: see `Target.told`."""

    def facts(self, site: Site, dropped: Sequence[str]) -> Mapping[str, str]:
        """What a site says of its data, so that all sites prepare theirs in one way.

        Of the columns that the run has `dropped`, it tells only the names.
        """
        return {}

    def notes(self, site: Site) -> Sequence[str]:
        """What a site's operator should know about how its data is read."""
        return ()

    def agree(self, facts: Sequence[Mapping[str, object]]) -> Mapping[str, object]:
        """The settings that follow from all sites' facts, of which a few may be lies."""
        return {}

    def disagreements(self, facts: Mapping[str, Mapping[str, object]]) -> list[str]:
        """A sentence for each way in which a site, by its name, differs from what was agreed."""
        return []


class ModelBuilder(_Part):
    """Builds the model that the settings name, and says what running it needs."""

    # Which keys set the size of an input, for when a model fails on it.
    size_advice: str

    def imports(self) -> Sequence[str]:
        """Slow modules that the server and all workers need, to import once before they fork."""
        return ()

    def worker_memory(self) -> int:
        return 1 << 30

    def is_small(self) -> bool:
        """Whether `worker_memory` is a bound. For other models, it is only a guess."""
        return self.config.model in self.task.models

    def build(self, shape: Shape, classes: int) -> "Learner":
        """A new model for the task's target, on the CPU."""
        learner = self._build(shape, classes)
        learner.target = self.task.target
        return learner

    @abstractmethod
    def _build(self, shape: Shape, classes: int) -> "Learner": ...

    def encoder(self, shape: Shape, classes: int) -> "Encoder | None":
        """A pretrained model as it was published, on the CPU, for a second opinion to rest on."""
        return None

    @abstractmethod
    def trial_inputs(self, shape: Shape) -> NDArray[Any]:
        """Two inputs, one of them the largest that the run allows, to try a model on."""

    @abstractmethod
    def is_proven(self) -> bool:
        """Whether the model is known to train on all such data, so that it needs no trial."""


class InputSpace(_Part):
    """What triggers, audits and reports need to know about encoded inputs."""

    def table(self) -> "TableData | None":
        """How a trigger finds a column, where inputs are made of columns."""
        return None

    def word_tokens(self) -> Callable[[str], list[int]] | None:
        """How a trigger spells a word, where inputs are made of words."""
        return None

    @abstractmethod
    def vectors(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        """A row of numbers for each encoded input, in which like inputs lie close together."""

    def trusted_features(self, inputs: NDArray[Any]) -> "Features":
        """What a second opinion reads where there is no encoder, scaled by these inputs alone."""
        raise InputError(f"A second opinion on {self.task.name} needs a pretrained model.")

    def shift(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """The inputs as a site with other equipment would record them."""
        raise InputError("partition=shifted fits images and tables, and no other data.")

    @abstractmethod
    def trigger_space(self) -> "Space":
        """Where an audit looks for a trigger."""

    @abstractmethod
    def show_trigger(self, shape: Shape, stamp: Stamp) -> dict[str, str]:
        """The trigger alone, with nobody's input, in the form of a `sample`."""

    @abstractmethod
    def sample(self, encoded: NDArray[Any]) -> dict[str, str]:
        """One input's `text`, or a `png` in base64."""


class ModelSaver(_Part):
    """Saves what prediction needs of a trained model, and exports it."""

    # A short Python program that uses what `export` wrote, from in its folder.
    usage: str

    def settings_from_data(self) -> Mapping[str, object]:
        """Settings that were left to the data, and that the trained model depends on."""
        return {}

    def save(self, learner: "Learner", folder: Path) -> None:
        """Write what prediction needs beside the weights, classes, input shape and settings.

        That may be a tokenizer, or a pretrained model's architecture. It is handed on with the
        run, so it holds no weights and nothing about single sites.
        """

    def saved_config(self, folder: Path) -> Config:
        """Settings with which `build`, `encode` and `new_inputs` read only what `save` wrote.

        The folder may come from a stranger. The model's weights are replaced once it is built.
        """
        return self.config

    def export(
        self,
        learner: "Learner",
        example: NDArray[Any],
        classes: Sequence[str],
        folder: Path,
        check: "Checker | None",
    ) -> None:
        """Write the model, its classes and its preprocessing, for use without fedthorn.

        `example` is a batch of encoded inputs. model.pt2 gives only the scores, checked or not.
        """
        import torch

        from fedthorn.tasks.programs import Scores, write_answers, write_program

        if check:
            write_answers(learner, check, example, folder)
        write_program(Scores(learner, check), folder / "model.pt2", torch.tensor(example))


class Task(ABC):
    """A kind of data, under a run's settings. To add one, list a subclass in `catalog.TASKS`.

    Attributes:
        name: The kind, as messages call it.
        site_dataset: The dataset's name when only deployed sites hold the data.
        datasets: The standard ones, each with a description.
        models: The built-in ones, each with a description. The first is the default.
        triggers: The names of the triggers that fit.
        defaults: Those that differ from the schema's. `preset` may suit them to a dataset.
        takes_lora: Whether its models can train adapters.
        can_shift: Whether `partition=shifted` fits it.
        parts: The classes of its `reader`, `sites`, `model`, `inputs` and `saver`.
    """

    name: str
    site_dataset: str
    datasets: Mapping[str, str]
    models: Mapping[str, str]
    triggers: tuple[str, ...]
    defaults: Mapping[str, object] = {}
    takes_lora = False
    can_shift = False
    parts: tuple[
        type[Reader], type[SiteAgreement], type[ModelBuilder], type[InputSpace], type[ModelSaver]
    ]

    def __init__(self, config: Config) -> None:
        self.config = config
        reader, sites, model, inputs, saver = self.parts
        self.reader, self.sites, self.model = reader(self), sites(self), model(self)
        self.inputs, self.saver = inputs(self), saver(self)

    @cached_property
    def target(self) -> Target[Any]:
        """What its models are to answer."""
        return target_of(self.config).under(self.config)

    @classmethod
    @abstractmethod
    def recognises(cls, config: Config) -> bool:
        """Whether the user's own dataset, a path or `hf:...`, is of this kind."""

    @classmethod
    def preset(cls, dataset: str) -> Mapping[str, object]:
        return cls.defaults

    @classmethod
    @abstractmethod
    def model_name(cls, name: str, dataset: str) -> str | None:
        """The one spelling of a model, or None if it cannot read this kind."""

    @abstractmethod
    def derive_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        """Refuse settings that do not fit, and give the defaults that follow from the files.

        Here or in `preset`, give the `optimizer` that suits the model and that one's
        `learning-rate`, whichever the user chose.
        """
