"""The one holder of a model: a torch module on its device, how it is fed, and its arrays."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.data.examples import Examples
from fedthorn.data.targets.classification import Classification
from fedthorn.data.targets.target import Target
from fedthorn.models.devices import one_torch_thread
from fedthorn.models.optimizers import OPTIMIZERS, Optimizer, TrainingSettings
from fedthorn.models.randomness import forked_rng
from fedthorn.models.replay import Replayed
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.numerics.threads import in_order


class Learner:
    """Holds a module that takes its inputs as they are. A task's subclass overrides `forward`.

    Attributes:
        model: The torch module.
        prediction_batch: How many inputs to run at once.
        frozen_buffers: The statistics of frozen layers, which never change and so are not sent.
        added: Arrays that change nothing until they are trained, so that `init` may lack them.
        target: What its outputs mean, and so its loss and its metrics.
        is_thread_safe: Whether several threads may predict with it at once.
        is_replayable: Whether it is small, and runs the same kernels on all batches of one size.
    """

    prediction_batch = 128
    frozen_buffers: frozenset[str] = frozenset()
    added: frozenset[str] = frozenset()
    target: Target[Any] = Classification()
    is_thread_safe = False
    is_replayable = False

    # Only a model that a run trains has these, from `tasks.learners.new_learner`.
    settings: TrainingSettings
    rebuild: Callable[[], "Learner"]
    initial: dict[str, NDArray[Any]]  # the arrays that are sent, before any training
    from_init: Sequence[str] = ()  # the names of the other arrays, where `init` changed them
    resident: dict[Hashable, tuple[Tensor, Tensor]]  # training data that stays on the GPU

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        """A row of outputs for each encoded input, whatever else is in the batch."""
        logits: Tensor = self.model(inputs)
        return logits

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.target.loss(self, inputs, labels)

    @cached_property
    def loss_and_gradients(self) -> Replayed:
        """Of a batch in training mode, for the `trainable` parameters. See `is_replayable`."""
        parameters = list(self.trainable.values())

        def of_batch(inputs: Tensor, labels: Tensor) -> list[Tensor]:
            gradients = torch.autograd.grad(loss := self.loss(inputs, labels), parameters)
            return [loss.detach(), *map(_laid_out_like, parameters, gradients)]

        return Replayed(of_batch)

    def optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return OPTIMIZERS[self.settings.optimizer](parameters, self.settings)

    @property
    def device(self) -> torch.device:
        return next(chain(self.model.parameters(), self.model.buffers(), [torch.empty(0)])).device

    @cached_property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    @cached_property
    def layout(self) -> Layout:
        return Layout({name: tuple(p.shape) for name, p in self.trainable.items()})

    @cached_property
    def sent(self) -> list[str]:
        """The names of the arrays that go between the server and the clients.

        Frozen parameters are the same everywhere, and tied ones need sending only once.
        """
        unsent = dict(self.model.named_parameters(remove_duplicate=False)).keys() - self.trainable
        unsent |= self.frozen_buffers
        return [name for name in tensors_of(self.model) if name not in unsent]

    def arrays(self, *, whole: bool = False) -> dict[str, NDArray[Any]]:
        """Copies of the arrays that are sent, or of the whole model."""
        state = tensors_of(self.model)
        return {name: as_numpy(state[name]).copy("C") for name in (state if whole else self.sent)}

    def views(self) -> Model:
        """The whole model without a copy where it can be, so only until its weights change."""
        return {name: as_numpy(tensor) for name, tensor in tensors_of(self.model).items()}

    def load(self, arrays: Model) -> None:
        self._copy({name: arrays[name] for name in self.sent})

    def start(self, *, with_initial: bool) -> Model:
        """What a site that cannot read `init` lacks. It passes them to `begin_from`."""
        state = tensors_of(self.model)
        frozen = {name: as_numpy(state[name]).copy("C") for name in self.from_init}
        return frozen | (self.initial if with_initial else {})

    def begin_from(self, start: Model) -> None:
        self._copy(start)
        self.initial = {name: start.get(name, array) for name, array in self.initial.items()}

    def clone(self) -> "Learner":
        """Built anew, since many modules cannot be copied: those with weight_norm, for one."""
        with forked_rng(self.device):
            twin = self.rebuild()
        twin._copy(self.views())
        twin.initial, twin.resident = self.initial, self.resident
        return twin

    def logits(self, data: Examples) -> NDArray[np.float32]:
        return self.map_batches(lambda inputs, _: self.forward(inputs), data)

    def outputs(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        """The same for inputs without labels."""
        return self.logits(Examples(inputs, np.zeros(len(inputs), np.int64)))

    def map_batches(
        self, work: Callable[[Tensor, Tensor], Tensor], data: Examples
    ) -> NDArray[np.float32]:
        """The rows that `work` gives for each batch of inputs and labels, in evaluation mode."""
        device, size = self.device, self.prediction_batch

        @torch.no_grad()  # what a module keeps from inference mode could not be trained with later
        def of_batch(rows: slice) -> Tensor:
            parts = (data.inputs[rows], data.labels[rows])
            return work(*(torch.tensor(part).to(device, non_blocking=True) for part in parts))

        self.model.eval()
        cuts = [slice(start, start + size) for start in range(0, max(1, len(data)), size)]
        if self.is_thread_safe and device.type == "cpu" and isinstance(data.inputs, np.ndarray):
            # A batch for each core is faster than all cores for each batch.
            with one_torch_thread() as allowed:
                found = list(in_order(of_batch, cuts) if allowed > 1 else map(of_batch, cuts))
        else:
            found = list(map(of_batch, cuts))
        return torch.cat(found).float().cpu().numpy()

    @torch.no_grad()
    def _copy(self, arrays: Model) -> None:
        state = tensors_of(self.model)
        for name, array in arrays.items():
            state[name].copy_(torch.tensor(array), non_blocking=True)


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A fused optimiser pairs their values by their places in memory."""
    is_alike = gradient.stride() == parameter.stride()
    return gradient if is_alike else torch.empty_like(parameter).copy_(gradient)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its own parameters and buffers. A module's extra state can be anything, and is left out."""
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def as_numpy(tensor: Tensor) -> NDArray[Any]:
    """Without a copy where it can be. NumPy has no bfloat16, and float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
