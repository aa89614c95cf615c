"""Transformers as sequence classifiers."""

from typing import Any

import torch
from torch import Tensor, nn

from fedthorn.config.schema import Config
from fedthorn.errors import InputError, printable
from fedthorn.tasks.examples import PADDING
from fedthorn.tasks.network import Network
from fedthorn.tasks.optimizers import Optimizer
from fedthorn.tasks.text.pretrained import library, repository, tokenizer

# Padding at the end changes nothing for these. Others read the last position, or convolve or pool
# over all of them, so a model that is not listed gets texts of one length at a time.
IGNORE_PADDING = (
    *("albert", "bart", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("gemma", "gemma2", "gpt2", "gpt_neox", "llama", "mistral", "modernbert", "mpnet"),
    *("openai-gpt", "opt", "phi3", "qwen2", "qwen3", "roberta", "t5", "xlm-roberta"),
)


class TextClassifier(Network):
    """The pretrained model with a new head, frozen below its upper `train-layers` blocks."""

    prediction_batch = 32

    def __init__(self, config: Config, classes: int) -> None:
        self.module = model = _load(config, classes)
        self._pads = model.config.model_type in IGNORE_PADDING
        self._pad_id: int = model.config.get_text_config().pad_token_id
        _skip_unread_tokens(model)
        if config.train_layers:
            _freeze_below(model, config.train_layers)

    def logits(self, inputs: Tensor) -> Tensor:
        lengths = (inputs != PADDING).sum(dim=1)
        if self._pads:
            return self._forward(inputs[:, : int(lengths.max())])
        groups = [self._forward(inputs[lengths == n, :n]) for n in sorted(set(lengths.tolist()))]
        return torch.cat(groups)[lengths.argsort(stable=True).argsort()]

    def optimizer(self, parameters: list[nn.Parameter], config: Config) -> Optimizer:
        # A dense gradient for the whole vocabulary, built anew in each step, costs a fifth of a
        # small model's time. A GPU would add up the sparse one in no fixed order.
        vocabulary = _vocabulary(self.module)
        if vocabulary is not None:
            vocabulary.sparse = vocabulary.weight.is_cpu and config.optimizer == "adamw"
        return super().optimizer(parameters, config)

    def _forward(self, tokens: Tensor) -> Tensor:
        present = tokens != PADDING
        ids = tokens.masked_fill(~present, self._pad_id).long()
        logits: Tensor = self.module(input_ids=ids, attention_mask=present.long()).logits
        return logits


def _load(config: Config, classes: int) -> Any:
    transformers, name, words = library(), repository(config.model), tokenizer(config.model)
    try:
        settings = transformers.AutoConfig.from_pretrained(
            name, num_labels=classes, trust_remote_code=False
        )
        for key, value in settings.to_dict().items():
            if isinstance(value, float) and ("dropout" in key or key.endswith("pdrop")):
                setattr(settings, key, config.dropout)
        _choose_padding(settings.get_text_config(), words)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            config=settings,
            dtype=torch.float32,
            use_safetensors=True,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    except Exception as error:  # the library has no common base for its errors
        raise InputError(
            f"Cannot load {name} as a sequence classifier with safetensors weights: "
            f"{printable(error, 300)}"
        ) from error
    vocabulary = _vocabulary(model)
    if vocabulary is not None and words.vocab_size > vocabulary.num_embeddings:
        raise InputError(
            f"The tokenizer of {name} has {words.vocab_size:,} tokens, but the model knows "
            f"{vocabulary.num_embeddings:,}. Save the model's own tokenizer beside it."
        )
    return model


def _choose_padding(settings: Any, words: Any) -> None:
    """A decoder finds a text's last token by the padding's id, and many name no usable one."""
    own, size = getattr(settings, "pad_token_id", None), getattr(settings, "vocab_size", len(words))
    ids = (own, words.eos_token_id, words.pad_token_id, words.unk_token_id, 0)
    settings.pad_token_id = next(at for at in ids if isinstance(at, int) and 0 <= at < size)


def _vocabulary(model: Any) -> nn.Embedding | None:
    try:
        found = model.get_input_embeddings()
    except NotImplementedError:  # a model of characters has none
        return None
    return found if isinstance(found, nn.Embedding) else None


def _skip_unread_tokens(model: Any) -> None:
    """These heads read only the first token, so the last feed-forward layer can drop the rest.

    Outputs and gradients stay the same, and a two-layer model trains a third faster.
    """
    if model.config.model_type == "bert":
        model.bert.encoder.layer[-1].attention.output.register_forward_pre_hook(_first_of_inputs)
    elif model.config.model_type == "distilbert":
        last = model.distilbert.transformer.layer[-1]
        last.sa_layer_norm.register_forward_pre_hook(_first_of_inputs)


def _first_of_inputs(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(states[:, :1] for states in inputs)


def _freeze_below(model: nn.Module, upper_blocks: int) -> None:
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = max(
        stacks, key=lambda s: sum(p.numel() for p in s.parameters()), default=nn.ModuleList()
    )
    if upper_blocks > len(blocks):
        raise InputError(f"train-layers can be {len(blocks)} at most for this model.")
    first_trained = next(blocks[len(blocks) - upper_blocks].parameters())
    for parameter in model.parameters():
        if parameter is first_trained:
            break
        parameter.requires_grad_(False)
