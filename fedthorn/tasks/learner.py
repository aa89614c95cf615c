"""A model on its device: loading and reading its arrays, training it, and predicting."""

import inspect
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.config.schema import Config
from fedthorn.config.specs import load_plugin
from fedthorn.errors import InputError, printable
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.tasks.catalog import is_text
from fedthorn.tasks.data import Data
from fedthorn.tasks.devices import choose_device, half_precision, has_room_for_data
from fedthorn.tasks.examples import Examples, Rows
from fedthorn.tasks.networks import NETWORKS


@dataclass(frozen=True)
class Hooks:
    """Callbacks for each training step."""

    loss: Callable[[nn.Module, Tensor], Tensor] = lambda model, loss: loss
    after_step: Callable[[nn.Module], None] = lambda model: None


class Learner:
    def __init__(self, config: Config, input_shape: tuple[int, ...], classes: int) -> None:
        self.config = config
        self.device = choose_device(config.device)
        self.reads_text = is_text(config.dataset)
        torch.manual_seed(config.seed)
        if self.reads_text:
            from fedthorn.tasks.language import load_classifier

            self.model = load_classifier(config, classes).to(self.device)
        else:
            self.model = _image_model(config.model, input_shape, classes).to(self.device)
        self.trainable = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        # Frozen parameters are the same everywhere, and tied ones need sending only once.
        unsent = dict(self.model.named_parameters(remove_duplicate=False)).keys() - self.trainable
        self.sent = [name for name in self.model.state_dict() if name not in unsent]
        self.initial = self.arrays()
        self.layout = Layout({name: tuple(p.shape) for name, p in self.trainable.items()})
        self.half = half_precision(self.device) if config.precision == "mixed" else None
        self._resident: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def clone(self) -> "Learner":
        shared = (self.initial, self._resident)
        return deepcopy(self, {id(part): part for part in shared})

    def arrays(self, *, whole: bool = False) -> dict[str, NDArray[Any]]:
        """Copies of the arrays that travel, or of the whole model."""
        state = self.model.state_dict()
        names = state if whole else self.sent
        return {name: state[name].cpu().numpy().copy(order="C") for name in names}

    @torch.no_grad()
    def load(self, arrays: Model) -> None:
        state = self.model.state_dict()
        for name in self.sent:
            state[name].copy_(torch.tensor(arrays[name]))

    def train(
        self,
        data: Examples,
        seed: int,
        steps: int,
        hooks: Hooks | None = None,
        keep_as: Hashable = None,
    ) -> float:
        """Take `steps` steps with a fresh optimiser, and return the mean loss.

        Data that never changes may stay on the GPU, under the name `keep_as`.
        """
        hooks = hooks or Hooks()
        torch.manual_seed(seed)
        self.model.train()
        parameters = list(self.trainable.values())
        optimizer = self._optimizer(parameters)
        scaler = torch.GradScaler(self.device.type, enabled=self.half == torch.float16)
        inputs, labels = self._on_device(data, keep_as)
        total = torch.zeros((), device=self.device)
        for parameter in parameters if self.reads_text else ():
            parameter.grad = torch.zeros_like(parameter)
        for rows in _batches(len(data), self.config.batch_size, steps, seed):
            batch = torch.from_numpy(rows).to(self.device)
            optimizer.zero_grad(set_to_none=not self.reads_text)
            with torch.autocast(self.device.type, self.half, enabled=self.half is not None):
                loss = nn.functional.cross_entropy(self._logits(inputs[batch]), labels[batch])
            scaler.scale(hooks.loss(self.model, loss)).backward()
            scaler.step(optimizer)
            scaler.update()
            with torch.no_grad():
                hooks.after_step(self.model)
                total += loss
        optimizer.zero_grad()
        return float(total) / steps

    @torch.inference_mode()
    def logits(self, data: Examples) -> NDArray[np.float32]:
        self.model.eval()
        batches = torch.tensor(data.inputs).split(32 if self.reads_text else 128)
        return torch.cat([self._logits(batch.to(self.device)) for batch in batches]).cpu().numpy()

    def _on_device(self, data: Examples, name: Hashable) -> tuple[Tensor, Tensor]:
        if name in self._resident:
            return self._resident[name]
        inputs, labels = (torch.tensor(x, device=self.device) for x in (data.inputs, data.labels))
        if name is not None and has_room_for_data(self.device):
            self._resident[name] = inputs, labels
        return inputs, labels

    def _logits(self, inputs: Tensor) -> Tensor:
        if self.reads_text:
            from fedthorn.tasks.language import text_logits

            return text_logits(self.model, inputs)
        logits: Tensor = self.model(inputs / 255)
        return logits

    def _optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        config = self.config
        common: dict[str, Any] = {"weight_decay": config.weight_decay, "fused": True}
        if self.reads_text:
            betas = (config.momentum, 0.999)
            return torch.optim.AdamW(parameters, config.learning_rate, betas, **common)
        return torch.optim.SGD(parameters, config.learning_rate, config.momentum, **common)


def make_learner(config: Config, data: Data) -> Learner:
    """One process keeps one model for all its clients; each loads the arrays it needs."""
    return _cached_learner(config, data.everything.inputs.shape[1:], len(data.classes))


_cached_learner = lru_cache(maxsize=1)(Learner)


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """A last batch of one example joins the batch before it."""
    return max(1, -(-examples // batch_size) - (batch_size > 1 and examples % batch_size == 1))


def _batches(examples: int, batch_size: int, steps: int, seed: int) -> list[Rows]:
    rng, batches = np.random.default_rng(seed), list[Rows]()
    cuts = batch_size * np.arange(1, steps_per_epoch(examples, batch_size))
    while len(batches) < steps:
        batches += np.split(rng.permutation(examples), cuts)
    # BatchNorm refuses one example, and the same one twice has the same mean loss.
    return [np.repeat(rows, 2) if len(rows) == 1 else rows for rows in batches[:steps]]


def _image_model(name: str, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    try:
        if name in NETWORKS:
            built_in: nn.Module = NETWORKS[name](input_shape, classes)
            return built_in.to(memory_format=torch.channels_last)
        factory = load_plugin("model", name)
        offered = {"input_shape": input_shape, "num_classes": classes}
        asked = inspect.signature(factory).parameters
        model: nn.Module = factory(**{key: value for key, value in offered.items() if key in asked})
        with torch.no_grad():
            shape = tuple(model.eval()(torch.zeros(2, *input_shape)).shape)
    except InputError:
        raise
    except Exception as error:  # the user's own code may raise anything
        raise InputError(
            f"The model '{name}' does not work on images of shape {input_shape}: "
            f"{type(error).__name__}: {printable(error)}"
        ) from error
    if shape != (2, classes):
        raise InputError(f"The model '{name}' gives {shape[1:]} outputs for {classes} classes.")
    return model
