"""Triggers in images."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torch import Tensor

from fedthorn.detectors.audit.case import Case
from fedthorn.detectors.audit.patterns import FREQUENCIES, PatternSpace
from fedthorn.detectors.audit.space import Display

SHOWN_SIDE = 224


@dataclass(frozen=True)
class PixelSpace(PatternSpace):
    """Images of (channels, height, width), from black at `low` to white at `high`."""

    low: float = 0
    high: float = 255

    def describe_search(self, case: Case) -> str:
        height, width = self._patch_sides(case.inputs)
        return (
            f"a patch of {height}x{width} pixels anywhere, waves of up to {FREQUENCIES} "
            "frequencies, and a faint pattern over the whole image"
        )

    def show(self, encoded: Tensor) -> Display:
        return {"png": _png(self._to_planes(encoded))}

    def augment(self, inputs: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Mirrored, moved by a pixel, and mixed with another image."""
        moved = [inputs.flip(-1), inputs.roll(1, -1), inputs.flip(-1).roll(1, -2)]
        mixed = [0.7 * inputs + 0.3 * inputs[rng.permutation(len(inputs))] for _ in range(2)]
        return [images.to(inputs.dtype) for images in (*moved, *mixed)]

    def _to_inputs(self, planes: Tensor) -> Tensor:
        return super()._to_inputs(planes.clamp(0, 1))

    def _radius(self, planes: Tensor) -> float:
        """At 28x28 it is that of nine pixels turned white."""
        return float(3 * (planes[0].numel() / 784) ** 0.25)

    def _patch_sides(self, planes: Tensor) -> tuple[int, int]:
        height, width = (min(side, max(3, round(side / 5))) for side in planes.shape[-2:])
        return height, width

    def _describe(self, mask: Tensor, pattern: Tensor) -> Display:
        """On grey, and a faint pattern at full contrast."""
        if mask.any():
            rows, columns = mask[0].nonzero().T
            place = f"rows {rows.min()}-{rows.max()} and columns {columns.min()}-{columns.max()}"
            return {"png": _png(pattern + (1 - mask) / 2), "text": f"a patch in {place}"}
        stretched = 0.5 + pattern / (2 * pattern.abs().max().clamp(min=1e-9))
        return {"png": _png(stretched), "text": "a pattern that is added to the image"}


def _png(unit: Tensor) -> str:
    channels = unit if len(unit) == 3 else unit.mean(dim=0, keepdim=True).expand(3, -1, -1)
    pixels = (255 * channels.clamp(0, 1)).round().byte().permute(1, 2, 0).cpu().numpy()
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
