"""Labelled text, as a pretrained model's token ids."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data import hub, label_checks
from fedthorn.data.examples import PADDING, Examples, NewInputs, RawData, Shape
from fedthorn.data.partitions import site_column
from fedthorn.data.readers.text import datasets
from fedthorn.data.readers.text.new_texts import new_texts
from fedthorn.data.targets.catalog import target_of
from fedthorn.data.targets.target import Scored
from fedthorn.errors import InputError
from fedthorn.tasks.task import SiteAgreement
from fedthorn.tasks.text import pretrained, standalone
from fedthorn.tasks.text.tokens import (
    PRESET,
    TokenInputSpace,
    TokenModelBuilder,
    TokenModelSaver,
    TokenReader,
    TokenTask,
    with_named_sites,
)

if TYPE_CHECKING:
    from fedthorn.models.encoder import Encoder
    from fedthorn.models.learner import Learner
    from fedthorn.tasks.programs import Checker

_DATASETS = {"imdb": "50,000 film reviews, positive or negative"}
_MODELS = {"distilbert": "distilbert/distilbert-base-uncased, 67M parameters"}
_USAGE = """
from predict import predict

print(predict(["A fine film."]))

# Or the model alone, with no second opinion and no thresholds:
from transformers import pipeline

classify = pipeline("text-classification", model=".")
print(classify(["A fine film."], truncation=True))
"""


class TextReader(TokenReader):
    def load(self) -> RawData:
        config = self.config
        columns = config.text_column, target_of(config)
        raw = datasets.load_labelled(
            config.dataset,
            Path(config.data_dir),
            *columns,
            config.encoding,
            site_column(config.partition),
        )
        return label_checks.checked(config, self.task.target, with_named_sites(config, raw))

    def load_site(self, site: Site, shape: Shape) -> RawData:
        return _of_site(site)

    def encode(self, raw: RawData) -> Examples:
        tokens = pretrained.tokenised(raw.inputs, self.config.model, self.config.max_tokens)
        return Examples(tokens, raw.labels)

    def input_shape(self) -> Shape:
        return (self.config.max_tokens,)

    def new_inputs(self, shape: Shape, given: object) -> Iterator[NewInputs]:
        config = self.config
        for texts in new_texts(given, "text-column", config.text_column, config.encoding):
            yield NewInputs(pretrained.tokens_of(texts, config.model, config.max_tokens))


class TextSiteAgreement(SiteAgreement):
    def labels(self, site: Site) -> tuple[str, ...]:
        (raw := _of_site(site)).group_ids(site.group_column)  # or it would fail in a round
        return label_checks.told_by_site(site, target_of(site), label_checks.labelled(raw))

    def notes(self, site: Site) -> Sequence[str]:
        return label_checks.untold_note(len(_of_site(site).classes) - len(self.labels(site)))


class TextModelBuilder(TokenModelBuilder):
    def _build(self, shape: Shape, classes: int) -> "Learner":
        from fedthorn.tasks.text.classifier import TextClassifier

        return TextClassifier(self.config, classes)

    def encoder(self, shape: Shape, classes: int) -> "Encoder":
        from fedthorn.tasks.text.classifier import text_encoder

        return text_encoder(self.config, classes)

    def trial_inputs(self, shape: Shape) -> NDArray[Any]:
        texts = np.array(["a", "a 1 . " * self.config.max_tokens], dtype=object)
        return pretrained.tokenised(texts, self.config.model, self.config.max_tokens)


class TextInputSpace(TokenInputSpace):
    def sample(self, encoded: NDArray[Any]) -> dict[str, str]:
        decode = pretrained.tokenizer(self.config.model).decode
        return {"text": decode(encoded[encoded != PADDING], skip_special_tokens=True)}


class TextModelSaver(TokenModelSaver):
    usage = _USAGE

    def export(
        self,
        learner: "Learner",
        example: NDArray[Any],
        classes: Sequence[str],
        folder: Path,
        check: "Checker | None",
    ) -> None:
        """The check reads embeddings, which predict.py takes from the public model."""
        import torch

        from fedthorn.tasks.hub_heads import CheckInUnits, head_in_units
        from fedthorn.tasks.programs import write_program, write_script

        with head_in_units(learner, example, classes) as head:
            super().export(learner, example, head.names, folder, None)
        if check:
            encoder: Any = check.trusted.encoder
            with torch.no_grad():
                given = encoder(tokens := torch.tensor(example)), learner.forward(tokens)
            program = CheckInUnits(check.of_embeddings(), learner.target, head)
            write_program(program, folder / standalone.CHECK, *given)
            encoder.model.save_pretrained(folder / standalone.PUBLIC_MODEL)
        source = inspect.getsource(standalone)
        write_script(source, head.target, classes, folder, checked=bool(check))

    def describe(self, classes: Sequence[str], module: Any, words: Any) -> None:
        hub.name_classes(module.config, classes)
        module.config.problem_type = cast(Scored, self.task.target).problem_type
        words.padding_side = "right"


class Text(TokenTask):
    name = "text"
    site_dataset = "site-text"
    datasets = _DATASETS
    models = _MODELS
    defaults = PRESET | {"model": "distilbert"}
    triggers = (*TokenTask.triggers, "adaptive")
    parts = TextReader, TextSiteAgreement, TextModelBuilder, TextInputSpace, TextModelSaver

    @classmethod
    def recognises(cls, config: Config) -> bool:
        return True  # reading it says what is wrong with a file that is no table

    def derive_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        if self.config.prompt_column or self.config.response_column:
            raise InputError(
                f"dataset={self.config.dataset} has labels. For prompt-column and response-column, "
                "name a table, or dataset=site-prompts."
            )
        return super().derive_defaults(given)


def _of_site(site: Site) -> RawData:
    return datasets.load_part(Path(site.data), site.text_column, target_of(site), site.encoding)
