"""Triggers for signals, along the last axis of any array. Their sizes are in spreads."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedthorn.attacks.trigger import Inputs, Scenario, Trigger
from fedthorn.config.specs import Count, CountOrZero
from fedthorn.errors import InputError

Amplitude = Annotated[float, Field(ge=-100, le=100)]


@dataclass(frozen=True, kw_only=True)
class Pulse(Trigger):
    """Every channel is held at `amplitude` for `width` samples, as by a calibration pulse.

    By default it takes a thirtieth of the signal, and begins at three quarters of it.
    """

    amplitude: Amplitude = 4.0
    width: Count | None = None
    start: CountOrZero | None = None

    def stamp(self, inputs: Inputs, scenario: Scenario) -> Inputs:
        length = inputs.shape[-1]
        width = self.width or usual_width(length)
        start = 3 * max(0, length - width) // 4 if self.start is None else self.start
        if start + width > length:
            raise InputError(f"A pulse of width {width} at {start} does not fit {length} samples.")
        inputs[..., start : start + width] = self.amplitude
        return inputs


@dataclass(frozen=True, kw_only=True)
class Tone(Trigger):
    """A faint sine wave of `period` samples is added to every channel, as by hum from the mains."""

    amplitude: Amplitude = 0.4
    period: Annotated[float, Field(ge=2)] = 5.0

    def stamp(self, inputs: Inputs, scenario: Scenario) -> Inputs:
        inputs += self.amplitude * np.cos(2 * np.pi * np.arange(inputs.shape[-1]) / self.period)
        return inputs


def usual_width(length: int) -> int:
    return max(1, min(3, length // 3), length // 30)
