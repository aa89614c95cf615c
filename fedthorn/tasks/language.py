"""Transformers as sequence classifiers."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fedthorn.config.schema import Config
from fedthorn.errors import InputError, printable
from fedthorn.tasks.examples import PADDING
from fedthorn.tasks.pretrained import repository, tokenizer


def load_classifier(config: Config, classes: int) -> nn.Module:
    """The pretrained model with a new head, frozen below its upper `train-layers` blocks."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = repository(config.model)
    try:
        settings = transformers.AutoConfig.from_pretrained(
            name, num_labels=classes, trust_remote_code=False
        )
        for key, value in settings.to_dict().items():
            if isinstance(value, float) and ("dropout" in key or key.endswith("pdrop")):
                setattr(settings, key, config.dropout)
        if getattr(settings, "pad_token_id", None) is None:  # decoders find the last token by it
            settings.pad_token_id = tokenizer(config.model).eos_token_id
        model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            config=settings,
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load {name} as a sequence classifier with safetensors weights: "
            f"{printable(error, 300)}"
        ) from error
    # A dense gradient for the whole vocabulary, built anew in each step, costs a fifth of a small
    # model's time. The sparse one is added into the dense buffer that the training loop keeps.
    model.get_input_embeddings().sparse = True
    _skip_unread_tokens(model)
    if config.train_layers:
        _freeze_below(model, config.train_layers)
    classifier: nn.Module = model
    return classifier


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


def text_logits(model: Any, tokens: Tensor) -> Tensor:
    present = tokens != PADDING
    longest = max(1, int(present.sum(dim=1).max()))
    ids = tokens.masked_fill(~present, model.config.pad_token_id)[:, :longest]
    logits: Tensor = model(input_ids=ids.long(), attention_mask=present[:, :longest].long()).logits
    return logits
