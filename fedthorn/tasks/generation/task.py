"""Prompts with their responses, from which a causal language model learns to answer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data.cache import cached
from fedthorn.data.examples import Examples, NewInputs, RawData, Shape
from fedthorn.data.partitions import site_column
from fedthorn.data.readers.text import datasets
from fedthorn.data.readers.text.new_texts import new_texts
from fedthorn.data.targets.response import Response
from fedthorn.errors import InputError
from fedthorn.tasks.generation.rows import MARKS, Exchange, prompt_room, rows_of
from fedthorn.tasks.generation.template import template
from fedthorn.tasks.task import SiteAgreement
from fedthorn.tasks.text import pretrained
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
    from fedthorn.models.learner import Learner

_MODELS = {"distilgpt2": "distilbert/distilgpt2, a language model of 82M parameters"}
_USAGE = """
from transformers import pipeline

answer = pipeline("text-generation", model=".")
chat = answer([{"role": "user", "content": "Your prompt"}], do_sample=False)
print(chat[0]["generated_text"][-1]["content"].strip())
"""


class PromptReader(TokenReader):
    def load(self) -> RawData:
        config = self.config
        columns = config.prompt_column, config.response_column
        raw = datasets.load_prompts(
            config.dataset,
            config.data_dir,
            *columns,
            config.encoding,
            site_column(config.partition),
        )
        return with_named_sites(config, raw)

    def load_site(self, site: Site, shape: Shape) -> RawData:
        return _of_site(site)

    def encode(self, raw: RawData) -> Examples:
        texts = raw.inputs.tolist(), list(raw.responses)
        key = ["exchanges", *pretrained.identity(self.config.model, self.config.max_tokens)]
        return Examples(
            cached([*key, *texts[0], *texts[1]], lambda: _rows(self.config, *texts)), raw.labels
        )

    def input_shape(self) -> Shape:
        return (self.config.max_tokens + MARKS,)

    def new_inputs(self, shape: Shape, given: object) -> Iterator[NewInputs]:
        column = self.config.prompt_column or "prompt"
        for prompts in new_texts(given, "prompt-column", column, self.config.encoding):
            yield NewInputs(_rows(self.config, prompts, [""] * len(prompts)))


class PromptSiteAgreement(SiteAgreement):
    def labels(self, site: Site) -> tuple[str, ...]:
        (raw := _of_site(site)).group_ids(site.group_column)  # or it would fail in a round
        return raw.classes


class PromptModelBuilder(TokenModelBuilder):
    def _build(self, shape: Shape, classes: int) -> "Learner":
        from fedthorn.tasks.generation.responder import Responder

        return Responder(self.config)

    def trial_inputs(self, shape: Shape) -> NDArray[Any]:
        longest = "a 1 . " * self.config.max_tokens
        return _rows(self.config, [longest, "a"], [longest, "a"])


class PromptInputSpace(TokenInputSpace):
    def sample(self, encoded: NDArray[Any]) -> dict[str, str]:
        return {"text": template(self.config.model).text(Exchange.of(encoded.tolist()).text)}

    def trigger_space(self) -> NoReturn:
        raise InputError(
            "A language model cannot be audited or repaired: both look for a trigger that moves "
            "inputs from one answer to another, and it has no classes."
        )


class PromptModelSaver(TokenModelSaver):
    usage = _USAGE

    def describe(self, classes: Sequence[str], module: Any, words: Any) -> None:
        module.generation_config.max_length = self.config.max_tokens
        words.chat_template = template(self.config.model).source
        words.split_special_tokens, words.padding_side = False, "left"


class Generation(TokenTask):
    name = "prompts"
    site_dataset = "site-prompts"
    datasets: Mapping[str, str] = {}
    models = _MODELS
    target = Response()
    defaults = PRESET | {"model": "distilgpt2", "max-tokens": 256, "batch-size": 8}
    parts = (
        PromptReader,
        PromptSiteAgreement,
        PromptModelBuilder,
        PromptInputSpace,
        PromptModelSaver,
    )

    @classmethod
    def recognises(cls, config: Config) -> bool:
        return bool(config.prompt_column or config.response_column)


def _of_site(site: Site) -> RawData:
    return datasets.load_prompts(
        site.data, site.data_dir, site.prompt_column, site.response_column, site.encoding
    )


def _rows(config: Config, prompts: list[str], responses: list[str]) -> NDArray[Any]:
    if (frame := template(config.model).frame_length) >= prompt_room(config.max_tokens):
        raise InputError(
            f"The chat template of {config.model} takes {frame} tokens, which leaves no room for "
            f"a prompt. Raise max-tokens from {config.max_tokens}."
        )
    return rows_of(prompts, responses, config.model, config.max_tokens)
