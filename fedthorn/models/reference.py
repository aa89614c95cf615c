"""The one probe: it runs given weights on clean examples, for defenses and for the audit."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.data.examples import Examples, Rows
from fedthorn.data.targets.target import Scored
from fedthorn.errors import InputError, cause
from fedthorn.models.devices import one_torch_thread
from fedthorn.models.layer_rows import is_readable, is_transposed, rows_of
from fedthorn.models.learner import Learner, as_numpy
from fedthorn.models.own_loss import Loss, OwnLoss, as_rows, joined
from fedthorn.models.randomness import forked_rng, seed_rng
from fedthorn.models.synthetic_inputs import noise_like, with_faded
from fedthorn.models.user_modules import (
    Inputs,
    as_inputs,
    class_numbers,
    class_scores,
    tensors_for,
    with_named_inputs,
)
from fedthorn.strategies.core.knowledge import LayerInputs, Training
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.updates import Indices
from fedthorn.strategies.numerics.arrays import Vector

MAX_EXAMPLES, MAX_BATCH, ROWS_PER_LAYER = 2000, 128, 2000
MOMENTUM = 0.9


class Reference:
    """Clean examples on the server, on which a defense can run models. It needs PyTorch.

    They should cover every class, and come from no client that might attack. A few hundred do.
    The module is run on them at once, and examples that it cannot take are refused. A defense
    finds this object as `round.probe`, and gives its methods a model as named arrays.

    Args:
        model: A torch module of the federation's architecture. Its own weights play no part, and
            are left as they are.
        inputs: One tensor or array, with a row for each example, as the module takes it; or a
            mapping of such tensors, which it takes by name. Of more than 2,000, a sample is used.
        labels: Each example's class number. With them, a site's claim to be large is checked, and
            the gate scores nodes higher that seem to learn from wrong labels. With a `loss` they
            may be anything with a row for each example: an array of any shape, or a tuple or dict
            of arrays. A DataFrame counts as a dict of its columns.
        loss: For a model whose outputs are not class scores. `loss(outputs, labels)` is given the
            module's outputs and the labels of a batch, as tensors. It returns one number, or one
            for each example. It may couple the rows of a batch, as Cox's partial likelihood does.

    Example:
        >>> import torch
        >>> reference = fedthorn.Reference(torch.nn.Linear(4, 3), torch.rand(200, 4))
        >>> strategy = fedthorn.Thorn(reference=reference)
        >>> model, inputs, amounts = torch.nn.Linear(4, 1), torch.rand(200, 4), torch.rand(200, 1)
        >>> reference = fedthorn.Reference(model, inputs, amounts, loss=torch.nn.MSELoss())
    """

    def __init__(
        self, model: nn.Module | Learner, inputs: Any, labels: Any = None, loss: Loss | None = None
    ) -> None:
        if isinstance(model, nn.Module):
            self.learner = (
                with_named_inputs(model) if isinstance(inputs, Mapping) else Learner(model)
            )
        elif isinstance(model, Learner):
            self.learner = model
        else:
            raise InputError(f"Reference needs a torch module, not a {type(model).__name__}.")
        self.module, self.batch = self.learner.model, min(MAX_BATCH, self.learner.prediction_batch)
        try:
            tensors = as_inputs(inputs)
            (count,) = {len(tensor) for tensor in tensors.values()}
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                "The reference inputs must be a tensor or an array with a row for each example, "
                "or a mapping of such tensors of one length."
            ) from None
        if count < 2:
            raise InputError(f"Reference needs at least two examples, and has {count}.")
        self.order = _sample(count)  # where each example stood among those that were given
        self.inputs = _rows(tensors, self.order)
        self._loss = None if loss is None else OwnLoss(loss, labels, count)
        has_classes = labels is not None and loss is None
        self.labels = class_numbers(labels, count)[self.order] if has_classes else None
        # While `holding`: the module's tensor for each array, and the array that it holds now.
        self.tensors: Mapping[str, Tensor] = {}
        self._loaded: dict[str, object] = {}
        if isinstance(model, nn.Module):
            self._check_examples()

    @classmethod
    def of(cls, learner: Learner, examples: Examples) -> Self:
        """For a run's own model, which is known to take the run's examples."""
        if len(examples) > MAX_EXAMPLES:  # which need not all be read
            examples = examples.take(_sample(len(examples)))
        target, inputs = learner.target, examples.inputs[:]
        if isinstance(target, Scored) and not target.has_classes:
            return cls(learner, inputs, examples.labels, target.loss_of)
        return cls(learner, inputs, target.class_numbers(examples.labels))

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    @property
    def has_own_loss(self) -> bool:
        """Whether it was given a `loss`, so that the outputs are not taken for class scores."""
        return self._loss is not None

    def check_fits(self, model: Model) -> None:
        """Refuse arrays of another architecture, and examples that are all the same."""
        tensors_for(self.module, model)
        if all((tensor == tensor[0]).all() for tensor in self.inputs.values()):
            raise InputError("The reference examples are all the same.")

    def logits(self, model: Model, limit: int | None = None) -> NDArray[np.float32]:
        """A row of class scores, or of other outputs, for each example or the first `limit`."""
        with self.holding(model):
            return self._own_scores(slice(limit)).cpu().numpy()

    def own_losses(self, model: Model) -> NDArray[np.float64]:
        """The `loss` on each example, with all of them as one batch."""
        with self.holding(model):
            return self._losses(np.arange(len(self))).cpu().numpy().copy()

    def layer_inputs(self, model: Model) -> list[LayerInputs]:
        """What each linear, convolutional and embedding layer is given."""
        seen: dict[nn.Module, list[Tensor]] = defaultdict(list)
        rng, inputs = np.random.default_rng(0), self.inputs
        wanted = -(-ROWS_PER_LAYER * min(self.batch, len(self)) // len(self))
        if len(inputs) == 1:
            inputs = {name: with_faded(x) if x.ndim >= 4 else x for name, x in inputs.items()}

        def note(layer: nn.Module, given: Tensor) -> None:
            if id(layer.weight) in names:
                seen[layer].append(rows_of(layer, given, wanted, rng).cpu())

        with self.holding(model), self._watching_layers(note):
            names = {id(tensor): name for name, tensor in self.tensors.items()}
            deque(self._outputs(inputs), 0)
        found = {
            names[id(layer.weight)]: LayerInputs(
                names[id(layer.weight)],
                names.get(id(getattr(layer, "bias", None))),
                torch.cat(rows).numpy(),
                is_transposed(layer),
            )
            for layer, rows in reversed(seen.items())  # of layers that share a weight, the first
        }
        return list(found.values())

    def features(self, model: Model, limit: int) -> NDArray[np.float32]:
        """What the last layer is given: a row for each of the first `limit` examples."""
        seen: dict[nn.Module, list[Tensor]] = {}

        def note(layer: nn.Module, given: Tensor) -> None:
            seen[layer] = [*seen.pop(layer, ()), given]  # the latest layer goes last

        with self.holding(model), self._watching_layers(note):
            logits = self._own_scores(slice(limit))
        # A layer that is given every token counts with their mean.
        calls = (inputs.float() for inputs in [[logits], *seen.values()][-1])
        rows = [x.mean(dim=1) if x.ndim == 3 else x.reshape(len(x), -1) for x in calls]
        return torch.cat(rows).cpu().numpy()

    def on_noise(self, count: int, seed: int, labels: Indices | None = None) -> Self:
        """The same module, with `count` random inputs in place of the examples."""
        other, rng = copy.copy(self), np.random.default_rng(seed)
        other.inputs = {name: noise_like(like, count, rng) for name, like in self.inputs.items()}
        other.labels, other._loss = labels, self._loss if labels is None else None
        return other

    def trained(self, model: Model, training: Training) -> tuple[Model, Vector]:
        """The model after the steps of `training`, and the loss before each."""
        device, losses = self.learner.device, []
        buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        with self.holding(model), forked_rng(device), ExitStack() as undo:
            for buffer, values in buffers:  # training moves even those that the model leaves out
                undo.callback(buffer.copy_, values)
            weights = undo.enter_context(self.unfrozen(training.parameters))
            seed_rng(device, training.seed)
            self.module.train()
            start = [weight.clone() for weight in weights]
            momenta = [torch.zeros_like(weight) for weight in weights]
            for rows in training.batches:
                loss, gradients = self._gradients(rows, weights)
                if training.pull:
                    moved = torch._foreach_sub(weights, start)
                    pull = training.pull / max(_norm(moved), 1e-12)
                    torch._foreach_add_(gradients, moved, alpha=pull)
                cut = training.largest_gradient / max(_norm(gradients), training.largest_gradient)
                torch._foreach_mul_(momenta, MOMENTUM)
                torch._foreach_add_(momenta, gradients, alpha=cut)
                torch._foreach_add_(weights, momenta, alpha=-training.rate)
                losses.append(loss)
            return self.read(model), np.array(losses)

    @contextmanager
    def holding(self, model: Model) -> Iterator[None]:
        """Put these arrays in the module for a while, in evaluation mode and on one thread.

        `load`, `read`, `unfrozen`, `forward` and `scores` work only inside it.
        """
        tensors, outer = tensors_for(self.module, model), (self.tensors, self._loaded)
        own = {tensor: tensor.detach().clone() for tensor in tensors.values()}
        modes = {module: module.training for module in self.module.modules()}
        try:
            self.tensors, self._loaded = tensors, {}
            self.module.eval()
            with one_torch_thread(), torch.no_grad():
                self.load(model)
                yield
        finally:
            self.tensors, self._loaded = outer
            for module, mode in modes.items():
                module.training = mode
            for tensor, values in own.items():
                tensor.detach().copy_(values)

    def load(self, model: Model) -> None:
        """Change to other arrays of the same names. Those that it holds already are skipped."""
        for name, tensor in self.tensors.items():
            if self._loaded.get(name) is not model[name]:
                tensor.detach().copy_(torch.tensor(model[name]))
                self._loaded[name] = model[name]

    @np.errstate(over="ignore")
    def read(self, like: Model) -> dict[str, NDArray[Any]]:
        """Copies of tensors that were trained in place, with the names and types of `like`."""
        self._loaded.clear()
        return {n: as_numpy(self.tensors[n]).astype(a.dtype, order="C") for n, a in like.items()}

    @contextmanager
    def unfrozen(self, names: Iterable[str]) -> Iterator[list[Tensor]]:
        """The parameters among these, with gradients even if the user has frozen the module."""
        named = dict.fromkeys(self.tensors[name] for name in names)  # tied ones once
        weights = [t for t in named if isinstance(t, nn.Parameter) and t.is_floating_point()]
        with ExitStack() as undo:
            for weight in weights:
                undo.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(True)
            yield list(weights)

    def forward(self, inputs: Inputs) -> Tensor:
        """The class scores of any inputs, or with a `loss` all outputs, in one pass."""
        return self._as_scores(self._output(inputs))

    def scores(self, inputs: Inputs) -> Tensor:
        """As `forward`, a batch at a time, and in float32."""
        return torch.cat(list(map(self._as_scores, self._outputs(inputs)))).float()

    def _as_scores(self, output: Any) -> Tensor:
        return as_rows(output) if self._loss else class_scores(output)

    def _losses(self, rows: Indices) -> Tensor:
        if self._loss:
            outputs = joined(list(self._outputs(_rows(self.inputs, rows))))
            return self._loss(outputs, self.order[rows], next(self.module.parameters()))
        scores = self._own_scores(rows)
        labels = torch.tensor(np.asarray(self.labels)[rows], device=scores.device)
        return nn.functional.cross_entropy(scores, labels)

    def _own_scores(self, rows: slice | Indices) -> Tensor:
        logits = self.scores(_rows(self.inputs, rows))
        if self.labels is not None and (logits.ndim != 2 or self.labels.max() >= logits.shape[1]):
            raise InputError(
                f"The reference labels go up to {self.labels.max()}, but the model's output has "
                f"shape {tuple(logits.shape)}. Give class numbers from 0, or a loss, or no labels."
            )
        return logits

    @torch.enable_grad()
    def _gradients(self, rows: Indices, weights: list[Tensor]) -> tuple[float, list[Tensor]]:
        loss = self._losses(rows).mean()
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        return loss.item(), [gradient.to_dense() for gradient in gradients]

    def _outputs(self, inputs: Inputs) -> Iterator[Any]:
        # A module that squeezes its outputs would lose the axis of a batch of one.
        count = -(-len(next(iter(inputs.values()))) // self.batch)
        cut = (lambda x: x.tensor_split(count)) if self._loss else (lambda x: x.split(self.batch))
        for parts in zip(*map(cut, inputs.values()), strict=True):
            yield self._output(dict(zip(inputs, parts, strict=True)))

    def _output(self, inputs: Inputs) -> Any:
        some = next(self.module.parameters())
        batch: Any = {
            name: part.to(some.device, some.dtype if part.is_floating_point() else None)
            for name, part in inputs.items()
        }
        try:
            return self.learner.forward(batch.get("", batch))
        except InputError:
            raise
        except Exception as error:  # the user's own module may raise anything
            raise InputError(f"The reference model fails on its inputs: {cause(error)}") from error

    @contextmanager
    def _watching_layers(self, note: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
        def hook(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and isinstance(arguments[0], Tensor):
                note(layer, arguments[0])

        with ExitStack() as hooks:
            for layer in filter(is_readable, self.module.modules()):
                hooks.enter_context(layer.register_forward_pre_hook(hook))
            yield

    def _check_examples(self) -> None:
        """Run the module on the examples, so that whatever does not fit shows at once."""
        if (some := next(self.module.parameters(), None)) is None:
            raise InputError("The reference model has no parameters.")
        if any(tensor.is_complex() for tensor in self.inputs.values()):
            raise InputError("The reference inputs must be real numbers.")
        fault = self._first_not_finite(some.dtype)

        def refuse(_: nn.Module, given: Tensor) -> None:
            # A module may fill in missing values itself, before any layer sees them.
            if fault and not given.isfinite().all():
                raise InputError(f"{fault} Fill it in as the clients do, or leave the example out.")

        with self.holding({}), self._watching_layers(refuse):
            deque(self._outputs(self.inputs), 0)
            if self.labels is not None:
                self._own_scores(slice(2))
            if self._loss and not self._losses(np.arange(len(self))).isfinite().all():
                raise InputError("The reference loss is not finite. Do the labels have gaps?")

    def _first_not_finite(self, dtype: torch.dtype) -> str:
        for tensor in filter(Tensor.is_floating_point, self.inputs.values()):
            if len(places := (~tensor.to(dtype).isfinite()).nonzero()):
                row, *within = places[0].tolist()
                place = ", ".join(map(str, [self.order[row], *within]))
                return f"The reference inputs hold {tensor[row, *within].item()} at [{place}]."
        return ""


def _sample(count: int) -> Rows:
    """In a random order, since examples often come sorted by class."""
    return np.random.default_rng(0).permutation(count)[:MAX_EXAMPLES]


def _rows(inputs: Inputs, rows: slice | Indices) -> Inputs:
    return {name: tensor[rows] for name, tensor in inputs.items()}


def _norm(tensors: Sequence[Tensor]) -> float:
    return float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors)))))
