"""A user's own loss, with labels of any form: arrays, or tuples and dicts of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedthorn.data.examples import Rows
from fedthorn.errors import InputError, cause

Loss = Callable[[Any, Any], Tensor]


class OwnLoss:
    """The `loss` of a module's outputs, against the `labels` of so many examples."""

    def __init__(self, loss: Loss, labels: Any, count: int) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise InputError("loss must be a function loss(outputs, labels), such as nn.MSELoss().")
        if labels is None:
            raise InputError("A loss needs labels. If it compares with the inputs, give those.")
        self._loss, self._labels = loss, _by_rows(labels, count)

    def __call__(self, outputs: Any, rows: Rows, like: Tensor) -> Tensor:
        """One for each of these rows. A loss that gives one number counts so for them all."""
        dtype = torch.promote_types(like.dtype, torch.float32)

        def taken(part: Any) -> Any:
            if not isinstance(part, Tensor):
                return [part[row] for row in rows]
            own = part[torch.as_tensor(rows)]
            return own.to(like.device, dtype if own.is_floating_point() else None)

        try:
            found = torch.as_tensor(self._loss(outputs, _mapped(taken, self._labels))).double()
        except Exception as error:  # the user's own code may raise anything
            raise InputError(f"The reference loss fails: {cause(error)}") from error
        if found.shape[:1] == (len(rows),):
            return found.reshape(len(rows), -1).mean(dim=1)
        return found.mean().expand(len(rows))


def joined(batches: Sequence[Any]) -> Any:
    """A module's outputs for several batches, as if they had been one."""

    def join(*parts: Any) -> Any:
        if isinstance(parts[0], Tensor):
            return torch.cat(parts) if parts[0].ndim else torch.stack(parts).mean()
        if isinstance(parts[0], list):
            return [joined(same) for same in zip(*parts, strict=True)]
        if parts[0] is None:
            return None
        raise InputError(
            f"The reference model gives a {type(parts[0]).__name__}. It must give a tensor, or a "
            "tuple or dict of them."
        )

    return _mapped(join, *batches)


def as_rows(outputs: Any) -> Tensor:
    """All of a module's outputs, with a row for each example."""
    parts: list[Any] = []
    _mapped(lambda part: parts.extend(part if isinstance(part, list) else [part]), outputs)
    rows = [part for part in parts if isinstance(part, Tensor) and part.ndim]
    return torch.cat([part.reshape(len(part), -1).float() for part in rows], dim=1)


def _by_rows(labels: Any, count: int) -> Any:
    """With tensors in place of arrays, and lists for what no tensor can hold."""
    if hasattr(labels, "columns"):
        labels = {name: labels[name] for name in labels.columns}
    elif names := getattr(getattr(labels, "dtype", None), "names", None):  # as scikit-survival's
        labels = {name: labels[name] for name in names}
    if isinstance(labels, Mapping):
        return {name: _by_rows(part, count) for name, part in labels.items()}
    are_parts = isinstance(labels, tuple | list) and all(map(_length, labels))
    if are_parts and labels and (isinstance(labels, tuple) or len(labels) != count):
        return _like(labels, [_by_rows(part, count) for part in labels])
    if _length(labels) != count:
        raise InputError(f"There are {_length(labels)} reference labels for {count} examples.")
    try:
        return labels.detach() if isinstance(labels, Tensor) else torch.tensor(np.array(labels))
    except (TypeError, ValueError):
        return list(labels)


def _length(value: Any) -> int:
    is_single = isinstance(value, str) or getattr(value, "ndim", 1) == 0
    return 0 if is_single or not hasattr(value, "__len__") else len(value)


def _mapped(change: Callable[..., Any], first: Any, *others: Any) -> Any:
    if isinstance(first, Mapping):
        parts = {name: _mapped(change, first[name], *(o[name] for o in others)) for name in first}
        return parts if type(first) is dict else type(first)(**parts)
    if isinstance(first, tuple):
        return _like(first, [_mapped(change, *same) for same in zip(first, *others, strict=True)])
    return change(first, *others)


def _like(given: Any, parts: list[Any]) -> tuple[Any, ...]:
    return given._make(parts) if hasattr(given, "_make") else tuple(parts)
