"""Labelled text, as a pretrained model's token ids."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.errors import InputError
from fedthorn.tasks.cache import files_in
from fedthorn.tasks.examples import PADDING, Examples, Shape, Source
from fedthorn.tasks.task import Task
from fedthorn.tasks.text import pretrained, sources

if TYPE_CHECKING:
    from fedthorn.tasks.network import Network

_DATASETS = {"imdb": "50,000 film reviews, positive or negative"}
_MODELS = {"distilbert": "distilbert/distilbert-base-uncased, 67M parameters"}
_PRESET = {
    "model": "distilbert",
    "clients": 10,
    "rounds": 10,
    "partition": "iid",
    "local-epochs": 1,
    "optimizer": "adamw",
    "weight-decay": 0.01,
}
_VECTOR_SIZE = 2048


class Text(Task):
    name = "text"
    site_dataset = "site-text"
    datasets = _DATASETS
    models = _MODELS
    triggers = ("word", "sentence", "word-pair", "edge-case")
    worker_bytes = 3 << 30
    size_advice = "If that is too many tokens for it, lower max-tokens."

    def recognises(self, config: Config) -> bool:
        return True  # reading it says what is wrong with a file that is no table

    def preset(self, dataset: str) -> Mapping[str, object]:
        return _PRESET

    def model_name(self, name: str, dataset: str) -> str | None:
        return name if name in self.models or name.startswith("hf:") else None

    def derived(self, config: Config, given: Mapping[str, object]) -> Mapping[str, object]:
        longest = pretrained.longest_input(config.model) or config.max_tokens
        if config.max_tokens > longest and "max-tokens" in given:
            raise InputError(f"max-tokens can be {longest} at most for {config.model}.")
        return {
            "learning-rate": pretrained.suited_learning_rate(config.model),
            "max-tokens": min(config.max_tokens, longest),
        }

    def load(self, config: Config) -> Source:
        columns = config.text_column, config.label_column
        return sources.load(config.dataset, Path(config.data_dir), *columns)

    def data_files(self, config: Config) -> Mapping[str, Path]:
        origin = sources.origin(config.dataset, Path(config.data_dir))
        return files_in(Path(origin.removeprefix("hf:")))

    def site_labels(self, site: Site) -> tuple[str, ...]:
        return sources.load_part(Path(site.data), site.text_column, site.label_column).classes

    def load_site(self, config: Config, site: Site, shape: Shape) -> Source:
        return sources.load_part(Path(site.data), site.text_column, site.label_column)

    def encode(self, config: Config, source: Source) -> Examples:
        tokens = pretrained.tokenised(source.inputs, config.model, config.max_tokens)
        return Examples(tokens, source.labels)

    def input_shape(self, config: Config) -> Shape:
        return (config.max_tokens,)

    def word_tokens(self, config: Config) -> Callable[[str], list[int]]:
        return partial(pretrained.word_tokens, config.model)

    def vectors(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        counts = np.zeros((len(inputs), _VECTOR_SIZE), np.float32)
        rows, columns = np.nonzero(inputs != PADDING)
        np.add.at(counts, (rows, inputs[rows, columns] % _VECTOR_SIZE), 1)
        counts /= np.linalg.norm(counts, axis=1, keepdims=True).clip(min=1)
        return counts

    def sample(self, config: Config, encoded: NDArray[Any]) -> dict[str, str]:
        decode = pretrained.tokenizer(config.model).decode
        return {"text": decode(encoded[encoded != PADDING], skip_special_tokens=True)}

    def network(self, config: Config, shape: Shape, classes: int) -> "Network":
        from fedthorn.tasks.text.classifier import TextClassifier

        return TextClassifier(config, classes)

    def trial_inputs(self, config: Config, shape: Shape) -> NDArray[Any]:
        texts = np.array(["a", "a 1 . " * config.max_tokens], dtype=object)
        return pretrained.tokenised(texts, config.model, config.max_tokens)

    def is_proven(self, config: Config) -> bool:
        return config.model in self.models and not config.train_layers
