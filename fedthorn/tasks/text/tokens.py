"""What the kinds of data have in common that a pretrained transformer reads as tokens."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.data.cache import files_in
from fedthorn.data.examples import PADDING, RawData, Shape
from fedthorn.data.partitions import site_column
from fedthorn.data.readers.text import datasets
from fedthorn.data.targets.catalog import target_of
from fedthorn.errors import InputError
from fedthorn.tasks.task import InputSpace, ModelBuilder, ModelSaver, Reader, Stamp, Task
from fedthorn.tasks.text import pretrained

if TYPE_CHECKING:
    from fedthorn.detectors.audit.space import Space
    from fedthorn.models.learner import Learner
    from fedthorn.tasks.programs import Checker

PRESET = {
    "clients": 10,
    "rounds": 10,
    "partition": "iid",
    "local-epochs": 1,
    "optimizer": "adamw",
    "weight-decay": 0.01,
}
_VECTOR_SIZE = 2048


class TokenReader(Reader):
    def files(self) -> Mapping[str, Path]:
        origin = datasets.origin(self.config.dataset, Path(self.config.data_dir))
        return files_in(Path(origin.removeprefix("hf:")))


@lru_cache(maxsize=2)
def with_named_sites(config: Config, raw: RawData) -> RawData:
    """The sites that texts come from, checked and named as those of a table are."""
    if not raw.sites:
        return raw
    from fedthorn.data.readers.tables.cells import Cells  # Arrow is slow to import
    from fedthorn.data.readers.tables.files import table_of
    from fedthorn.data.tables.label_column import sites_in

    written = [raw.sites.names[number] for number in raw.sites.numbers]
    cells = Cells(table_of(config.dataset, {site_column(config.partition): written}), 0)
    as_written = config.labels_as_written or not target_of(config).has_classes
    sites = sites_in(cells, raw.labels, raw.classes, as_written=as_written)
    return replace(raw, sites=sites)


class TokenModelBuilder(ModelBuilder):
    size_advice = "If that is too many tokens for it, lower max-tokens."

    def worker_memory(self) -> int:
        return 3 << 30

    def is_small(self) -> bool:
        return False

    def imports(self) -> Sequence[str]:
        shared = ["transformers.modeling_utils", "transformers.models.auto.tokenization_auto"]
        return [*shared, "peft"] if self.config.lora else shared

    def is_proven(self) -> bool:
        return self.config.model in self.task.models and not self.config.train_layers


class TokenInputSpace(InputSpace):
    def show_trigger(self, shape: Shape, stamp: Stamp) -> dict[str, str]:
        """The words that the trigger puts before a short text."""
        shorter = min(self.task.model.trial_inputs(shape), key=lambda row: (row != PADDING).sum())
        stamped = self.sample(stamp(np.array([shorter]))[0])["text"]
        return {"text": stamped.removesuffix(self.sample(shorter)["text"]).strip()}

    def trigger_space(self) -> "Space":
        from fedthorn.detectors.audit.words import TokenSpace

        words = pretrained.tokenizer(self.config.model)
        return TokenSpace(words.decode, PADDING, frozenset(words.all_special_ids))

    def word_tokens(self) -> Callable[[str], list[int]]:
        return partial(pretrained.word_tokens, self.config.model)

    def vectors(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        counts = np.zeros((len(inputs), _VECTOR_SIZE), np.float32)
        rows, columns = np.nonzero(inputs >= 0)
        np.add.at(counts, (rows, inputs[rows, columns] % _VECTOR_SIZE), 1)
        counts /= np.linalg.norm(counts, axis=1, keepdims=True).clip(min=1)
        return counts


class TokenModelSaver(ModelSaver):
    def save(self, learner: "Learner", folder: Path) -> None:
        settings: Any = learner.model.config
        settings.save_pretrained(folder)
        pretrained.tokenizer(self.config.model).save_pretrained(folder)

    def saved_config(self, folder: Path) -> Config:
        return self.config.model_copy(update={"model": f"{pretrained.KEPT}{folder}"})

    def export(
        self,
        learner: "Learner",
        example: NDArray[Any],
        classes: Sequence[str],
        folder: Path,
        check: "Checker | None",
    ) -> None:
        from fedthorn.tasks.text.lora import merged

        module: Any = learner.model
        words = deepcopy(pretrained.tokenizer(self.config.model))
        words.model_max_length = self.config.max_tokens
        words.pad_token = words.convert_ids_to_tokens(module.config.get_text_config().pad_token_id)
        self.describe(classes, module, words)
        for key in ("padding_side", "split_special_tokens"):  # or they would not be saved
            words.init_kwargs[key] = getattr(words, key)
        module.save_pretrained(folder, state_dict=merged(module))
        words.save_pretrained(folder)

    @abstractmethod
    def describe(self, classes: Sequence[str], module: Any, words: Any) -> None:
        """Before an export, put into the settings of the module and its tokenizer how to use it."""


class TokenTask(Task):
    triggers: tuple[str, ...] = ("word", "sentence", "word-pair", "edge-case")
    takes_lora = True

    @classmethod
    def model_name(cls, name: str, dataset: str) -> str | None:
        return name if name in cls.models or name.startswith("hf:") else None

    def derive_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        config = self.config
        longest = pretrained.longest_input(config.model) or config.max_tokens
        if config.max_tokens > longest and "max-tokens" in given:
            raise InputError(f"max-tokens can be {longest} at most for {config.model}.")
        return {
            "learning-rate": pretrained.suited_learning_rate(config.model, bool(config.lora)),
            "max-tokens": min(config.max_tokens, longest),
        }
