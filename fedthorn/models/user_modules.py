"""A user's own module: its factory, its inputs and outputs, and the names of its arrays."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.config.specs import load_plugin
from fedthorn.data.examples import Shape
from fedthorn.data.targets.response import Response
from fedthorn.errors import InputError, cause
from fedthorn.models.learner import Learner, tensors_of
from fedthorn.strategies.core.layout import Model

# A module's inputs by their arguments' names. A single positional one has the name "".
Inputs = Mapping[str, Tensor]


class NamedInputs(Learner):
    """For a module that takes its inputs as keyword arguments, as transformers do."""

    def forward(self, inputs: Any) -> Any:
        return self.model(**inputs)


class NamedLanguageModel(Learner):
    """The same for a model that generates text."""

    target, prediction_batch = Response(), 8

    def forward(self, inputs: Any) -> Any:
        """Only the scores after each text, since all would fill memory."""
        logits, mask = logits_in(self.model(**inputs)), inputs.get("attention_mask")
        if mask is None or mask.shape != logits.shape[:2]:
            return logits[:, -1].clone()
        return logits[torch.arange(len(logits)), mask.cumsum(dim=1).argmax(dim=1)]


def with_named_inputs(model: nn.Module) -> Learner:
    generates = getattr(model, "can_generate", bool)()
    return NamedLanguageModel(model) if generates else NamedInputs(model)


def as_inputs(given: Any) -> Inputs:
    named = given if isinstance(given, Mapping) else {"": given}
    return {
        name: value.detach() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
        for name, value in named.items()
    }


def class_numbers(labels: Any, count: int) -> NDArray[np.int64]:
    try:
        numbers = np.asarray(labels.numpy(force=True) if isinstance(labels, Tensor) else labels)
    except ValueError:  # its parts differ in shape
        numbers = np.empty(0)
    is_real = numbers.dtype.kind in "biuf" and np.isfinite(numbers).all()
    is_whole = is_real and ((numbers >= 0) & (numbers % 1 == 0)).all()
    if numbers.size != count or not is_whole:
        raise InputError(
            f"The reference labels must be {count} class numbers, from 0. Others need a loss."
        )
    return numbers.astype(np.int64).ravel()


def class_scores(output: Any) -> Tensor:
    """A single score is that of the second of two classes."""
    logits = logits_in(output)
    if logits.ndim > 1 and logits.shape[1] > 1:
        return logits
    return torch.stack([torch.zeros_like(logits.flatten()), logits.flatten()], dim=1)


def tensors_for(module: nn.Module, model: Model) -> dict[str, Tensor]:
    """The module's tensor for each array: by name, or by position if they are a plain list."""
    state = tensors_of(module)
    if model.keys() - state.keys() and all(map(str.isdecimal, model)):
        parameters = list(module.parameters())
        for listed in (state.values(), parameters, [p for p in parameters if p.requires_grad]):
            if len(listed) == len(model):
                state = dict(zip(sorted(model, key=int), listed, strict=True))
                break
    state = {_as_peft_saves(name): value for name, value in state.items()} | state
    for name, array in model.items():
        if name not in state or tuple(state[name].shape) != array.shape:
            raise InputError(
                f"The reference model has no array '{name}' of shape {array.shape}. "
                "It must be of the same architecture as the federation's model."
            )
    return {name: state[name] for name in model}


def _as_peft_saves(name: str) -> str:
    """`get_peft_model_state_dict` leaves the adapter's own name out of each array's."""
    return re.sub(r"(\.lora_\w+)\.default\b|\.modules_to_save\.default", r"\1", name)


def logits_in(output: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    if isinstance(logits, Mapping) and "logits" in logits:
        logits = logits["logits"]
    found = logits[0] if isinstance(logits, Sequence) else logits
    if not isinstance(found, Tensor):
        raise InputError(
            f"The reference model gives a {type(output).__name__}, and not its classes' scores."
        )
    return found


def checked_module(name: str, shape: Shape, outputs: int) -> nn.Module:
    """The user's own model of float inputs. This first pass also gives lazy modules their sizes."""
    try:
        own = own_module(name, shape, outputs).eval()
        with torch.no_grad():
            given = tuple(own(torch.zeros(2, *shape)).shape)
    except InputError:
        raise
    except Exception as error:  # the user's own code may raise anything
        inputs = f"rows of {shape[0]} numbers" if len(shape) == 1 else f"arrays of shape {shape}"
        raise InputError(
            f"The model '{name}' does not work on {inputs}: {cause(error)} "
            "Its factory can take input_shape."
        ) from error
    if given != (2, outputs):
        raise InputError(
            f"The model '{name}' gives {given[1:]} outputs for {outputs} classes. "
            "Its factory can take num_classes."
        )
    return own


def own_module(name: str, shape: Shape, classes: int, **options: object) -> nn.Module:
    """The factory gets `input_shape` and `num_classes` if it takes them."""
    factory = load_plugin("model", name)
    asked = inspect.signature(factory).parameters
    offered = {"input_shape": shape, "num_classes": classes}
    arguments = {key: value for key, value in offered.items() if key in asked} | options
    module = None
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in asked.values()):
        with suppress(TypeError):  # the keywords may be meant for something else
            module = factory(**arguments | {"num_classes": classes})
    module = factory(**arguments) if module is None else module
    if not isinstance(module, nn.Module):
        raise InputError(f"The model '{name}' gives a {type(module).__name__}, not a torch module.")
    return module
