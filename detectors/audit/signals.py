"""Triggers in signals."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedthorn.data.drawing import as_sample
from fedthorn.detectors.audit.case import Case
from fedthorn.detectors.audit.patterns import FREQUENCIES, PatternSpace
from fedthorn.detectors.audit.space import Display

# In spreads: how high a pulse may be, and how strong a faint pattern.
HIGHEST, FAINT = 4.0, 0.35


@dataclass(frozen=True)
class SignalSpace(PatternSpace):
    """Signals of (channels, samples). They may pass `low` and `high`, and a pulse may not."""

    low: float = -HIGHEST
    high: float = HIGHEST

    def describe_search(self, case: Case) -> str:
        return (
            f"a pulse of any shape and {self._patch_sides(case.inputs)[1]} samples anywhere, a hum "
            f"of up to {FREQUENCIES} frequencies, and a faint pattern over the whole signal"
        )

    def show(self, encoded: Tensor) -> Display:
        return self._drawn(self._to_planes(encoded) - 0.5)

    def augment(self, inputs: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Moved in time, and mixed with another signal."""
        moved = [inputs.roll(step * -(-inputs.shape[-1] // 50), -1) for step in (-1, 1)]
        return [*moved, 0.8 * inputs + 0.2 * inputs[rng.permutation(len(inputs))]]

    def _to_planes(self, inputs: Tensor) -> Tensor:
        return super()._to_planes(inputs).unsqueeze(-2)

    def _to_inputs(self, planes: Tensor) -> Tensor:
        return super()._to_inputs(planes).squeeze(-2)

    def _radius(self, planes: Tensor) -> float:
        return float(FAINT / (2 * HIGHEST) * planes[0].numel() ** 0.5)

    def _patch_sides(self, planes: Tensor) -> tuple[int, int]:
        return 1, min(planes.shape[-1], max(3, planes.shape[-1] // 25))

    def _describe(self, mask: Tensor, pattern: Tensor) -> Display:
        if mask.any():
            first, *_, last = mask[0, 0].nonzero()[[0, -1], 0].tolist()
            return {**self._drawn(pattern - mask / 2), "text": f"a pulse in samples {first}-{last}"}
        power = torch.fft.rfft(pattern).abs().square().sum(dim=(0, 1))
        text, cycles = "a pattern that is added to the signal", int(power.argmax())
        if cycles and power[cycles - 1 : cycles + 2].sum() > power.sum() / 2:
            text = f"a hum that repeats every {pattern.shape[-1] / cycles:.3g} samples"
        return {**self._drawn(pattern / (4 * pattern.abs().max().clamp(min=1e-9))), "text": text}

    def _drawn(self, planes: Tensor) -> Display:
        return as_sample(2 * HIGHEST * planes[:, 0].numpy(force=True))
