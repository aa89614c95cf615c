"""The shape and scales of a model's arrays, and how they become its inputs."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .errors import InputError, cause
from .files import read_inputs

LAYOUTS = ("channels-first", "channels-last", "features", "raw")
MAX_EXAMPLE, MAX_AXES, MAX_SCALES = 1_000_000, 8, 4096
# Beyond so many spreads a value grows only as its logarithm. An ECG's peaks lie within.
LINEAR = 8.0
_VALUES_AT_ONCE = 1 << 20

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ArraySchema:
    """An encoded example is float32, as (channels, ...), as (features,), or `raw` as it came.

    Attributes:
        shape: That of one example in the training data.
        centres, spreads: One for each channel or feature, or one for them all.
    """

    shape: Shape
    layout: str
    centres: tuple[float, ...] = (0.0,)
    spreads: tuple[float, ...] = (1.0,)

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            told = json.loads(text)
            scales = (tuple(map(float, told[key])) for key in ("centres", "spreads"))
            schema = cls(tuple(told["shape"]), told["layout"], *scales)
            if schema._is_sound():
                return schema
        except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError):
            pass
        raise InputError("array-schema is damaged. Leave it out, to derive it anew.")

    def __str__(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @property
    def encoded_shape(self) -> Shape:
        return tuple(self.arranged(np.broadcast_to(0, (0, *self.shape))).shape[1:])

    def arranged(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Examples of the `shape`, with the axes of encoded ones."""
        if self.layout == "features":
            return inputs.reshape(len(inputs), math.prod(self.shape))
        if self.layout != "raw" and len(self.shape) == 1:
            return inputs[:, None]
        return np.moveaxis(inputs, -1, 1) if self.layout == "channels-last" else inputs

    def batch(self, inputs: NDArray[Any]) -> NDArray[Any] | None:
        """As examples of the `shape`, even with their channels at the other end. None if unfit."""
        sides = [side for side in self.shape if side != 1]
        if [side for side in inputs.shape[1:] if side != 1] == sides:
            return inputs.reshape(len(inputs), *self.shape)
        if self.layout.startswith("channels") and inputs.ndim > 2:
            ends = (1, -1) if self.layout == "channels-last" else (-1, 1)
            if (turned := np.moveaxis(inputs, *ends)).shape[1:] == self.shape:
                return turned
        return None

    @np.errstate(over="ignore")
    def encoded(self, where: str, inputs: NDArray[Any]) -> NDArray[np.float32]:
        check_numbers(where, inputs)
        if (batch := self.batch(inputs)) is None:
            raise InputError(
                f"{where} has examples of shape {inputs.shape[1:]}, and the model takes "
                f"{self.shape}. Resample, pad or cut them to that."
            )
        encoded = np.empty((len(batch), *self.encoded_shape), np.float32)
        by_channel = (-1, *[1] * (encoded.ndim - 2))
        centres, spreads = (np.reshape(own, by_channel) for own in (self.centres, self.spreads))
        spreads = np.where(spreads > 0, spreads, 1)  # a site's own may be of a constant channel
        step = max(1, _VALUES_AT_ONCE // math.prod(self.shape))
        for start in range(0, len(batch), step):
            scaled = (self.arranged(batch[start : start + step]) - centres) / spreads
            scaled.clip(-1e30, 1e30, out=scaled)
            if self.layout != "raw" and (far := np.abs(scaled) > LINEAR).any():
                inner = scaled[far].clip(-LINEAR, LINEAR)
                scaled[far] = inner + np.arcsinh((scaled[far] - inner).clip(-1000, 1000))
            encoded[start : start + step] = scaled
        return encoded

    def prepare(self, given: Any) -> NDArray[np.float32]:
        """New inputs: a file, or in memory a batch or a single example."""
        if isinstance(given, str | Path):
            where, inputs = str(given), read_inputs(Path(given).expanduser())
        else:
            try:
                is_tensor = hasattr(given, "detach")
                where, inputs = (
                    "The input",
                    np.asarray(given.detach().cpu() if is_tensor else given),
                )
            except (TypeError, ValueError) as error:
                raise InputError(f"The input is no array of one shape: {cause(error)}") from None
        is_one = not inputs.ndim or self.batch(inputs) is None
        is_one = is_one and self.batch(inputs[None]) is not None
        return self.encoded(where, inputs[None] if is_one else np.atleast_1d(inputs))

    def _is_sound(self) -> bool:
        return (
            0 < len(self.shape) <= MAX_AXES
            and all(type(side) is int and side > 0 for side in self.shape)
            and math.prod(self.shape) <= MAX_EXAMPLE
            and self.layout in LAYOUTS
            and len(self.centres) == len(self.spreads) <= MAX_SCALES
            and len(self.centres) in (1, self.encoded_shape[0])
            and all(abs(centre) <= 1e100 for centre in self.centres)
            and all(0 <= spread <= 1e101 for spread in self.spreads)
        )


def check_numbers(where: str, inputs: NDArray[Any]) -> None:
    if inputs.dtype.kind not in "biuf":
        advice = " Give its two parts as channels." if inputs.dtype.kind == "c" else ""
        raise InputError(f"{where} must hold real numbers, and holds {inputs.dtype.name}.{advice}")
    if inputs.size and not np.isfinite([inputs.min(), inputs.max()]).all():
        faults = ~np.isfinite(inputs)
        place = np.unravel_index(faults.argmax(), inputs.shape)
        raise InputError(
            f"{where} holds {inputs[place]} at [{', '.join(map(str, place))}], and "
            f"{faults.sum():,} such value(s) in all. Fill them in, or leave those examples out."
        )
