"""How a report shows an encoded array."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

_SIDE, _MOST_CHANNELS, _MOST_NUMBERS = 192, 3, 40


def as_sample(encoded: NDArray[Any]) -> dict[str, str]:
    """A signal's first channels as lines, or the first numbers of anything else."""
    if encoded.ndim != 2:
        shown = ", ".join(f"{value:.2g}" for value in encoded.flat[:_MOST_NUMBERS])
        return {"text": f"Scaled values: {shown}{', ...' * (encoded.size > _MOST_NUMBERS)}"}
    image, channels = Image.new("L", (_SIDE, _SIDE), "white"), encoded[:_MOST_CHANNELS]
    across, reach = np.linspace(0, _SIDE - 1, encoded.shape[1]), max(3, np.abs(channels).max())
    for number, channel in enumerate(channels):
        down = (number + 0.5 - 0.45 * channel / reach) * _SIDE / len(channels)
        ImageDraw.Draw(image).line(
            np.column_stack([across, down]).ravel().tolist(), width=2, fill=0
        )
    image.save(file := io.BytesIO(), "PNG")
    return {"png": base64.b64encode(file.getvalue()).decode()}
