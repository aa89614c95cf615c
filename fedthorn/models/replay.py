"""Recording the kernels of a training step once, and then calling them without autograd.

In a small model, modules and autograd take longer than the arithmetic. A replay calls the same
kernels in the same order, so it gives the same bytes. torch.compile would take 20 seconds to start.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Function = Callable[..., Sequence[Tensor]]

_UNREPEATABLE = {Tag.data_dependent_output, Tag.dynamic_output_shape, Tag.inplace_view}


class _Call(NamedTuple):
    """Its arguments and results are places in a list of values. It is the last to read `spent`."""

    kernel: Callable[..., Any]
    arguments: list[int]
    options: dict[str, Any]
    results: int | slice
    spent: list[int]


class Replayed:
    """A function of tensors whose kernels depend on nothing but the shapes of its arguments.

    It may compute only with torch, and is first recorded for each shape. Other tensors that it
    reads or changes, such as weights, must stay in the same memory.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._replays: dict[tuple[object, ...], Function] = {}

    def __call__(self, *given: Tensor) -> Sequence[Tensor]:
        if replay := self._replays.get(forms := tuple(map(_form, given))):
            return replay(*given)
        with _Recording(given) as recording:
            results = self._function(*given)
        self._replays[forms] = recording.replay(results) or self._function
        return results


class _Recording(TorchDispatchMode):
    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._constants: list[Any] = []
        self._varying: set[int] = set()  # the places that each replay fills anew
        self._views: set[int] = set()
        self._calls: list[_Call] = []
        # Tensors are known by their memory, so transposing twice needs no kernel at all.
        self._places: dict[tuple[object, ...], int] = {}
        self._held: dict[int, Tensor] = {}  # so that no address is used twice
        self._is_faithful = True
        self._add(given)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # a literal, which may then be changed
            func = torch.ops.aten.lift_fresh_copy.default
        options, places = kwargs or {}, [self._place(argument) for argument in args]
        result = func(*args, **options)
        if _UNREPEATABLE.intersection(func.tags) or _has_tensor(options.values()):
            self._is_faithful = False
        is_view = func.is_view and isinstance(result, Tensor)
        if is_view and (_memory(result) in self._places or self._varying.isdisjoint(places)):
            return result
        made = self._add(result if (many := isinstance(result, tuple | list)) else [result])
        self._calls.append(_Call(func.op, places, options, made if many else made.start, []))
        self._views.update([made.start] * is_view)
        return result

    def replay(self, results: Sequence[Tensor]) -> Function | None:
        """None if a replay could differ from the function."""
        wanted, constants = list(map(self._place, results)), self._constants
        calls, needed = list[_Call](), set(wanted)
        for call in reversed(self._calls):
            if isinstance(call.results, slice) or call.results not in self._views - needed:
                # Memory that is freed at once is still in the processor's cache.
                calls.insert(0, call._replace(spent=list(set(call.arguments) - needed)))
                needed.update(call.arguments)

        def replay(*given: Tensor) -> list[Tensor]:
            values = [*given, *constants[len(given) :]]
            with torch.inference_mode():
                for kernel, arguments, options, made, spent in calls:
                    values[made] = kernel(*[values[place] for place in arguments], **options)
                    for place in spent:
                        values[place] = None
            return [values[place] for place in wanted]

        return replay if self._is_faithful else None

    def _add(self, results: Sequence[object]) -> slice:
        start = len(self._constants)
        for place, result in enumerate(results, start):
            self._constants.append(None)
            self._varying.add(place)
            if isinstance(result, Tensor):
                self._places[_memory(result)] = place
                self._held[result.untyped_storage().data_ptr()] = result
        return slice(start, len(self._constants))

    def _place(self, value: object) -> int:
        if isinstance(value, list | tuple) and _has_tensor(value):
            parts = list(map(self._place, value))
            place: int = self._add([None]).start
            self._calls.append(_Call(lambda *own: own, parts, {}, place, []))
            return place
        if isinstance(value, Tensor):
            if _memory(value) in self._places:
                return self._places[_memory(value)]
            # A view that no kernel made, such as one from NumPy, must not pass for a constant.
            self._is_faithful &= value.untyped_storage().data_ptr() not in self._held
        self._constants.append(value)
        return len(self._constants) - 1


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _memory(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), *_form(tensor)


def _has_tensor(values: Iterable[object]) -> bool:
    return any(isinstance(value, Tensor) for value in values)
