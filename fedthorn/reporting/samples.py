"""A few triggered inputs, kept in the run folder so that the report needs no data."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.runs.files import write_text
from fedthorn.tasks.examples import PADDING, Examples
from fedthorn.tasks.pretrained import tokenizer

_FILE = "triggered.json"
_COUNT = 6


def save_samples(folder: Path, probe: Examples, model: str) -> None:
    inputs = probe.inputs[:_COUNT]
    if inputs.ndim == 2:
        texts = [tokenizer(model).decode(r[r != PADDING], skip_special_tokens=True) for r in inputs]
        samples = [{"text": text} for text in texts]
    else:
        samples = [{"png": _png(image)} for image in inputs]
    write_text(folder / _FILE, json.dumps(samples))


def load_samples(folder: Path) -> list[dict[str, str]]:
    path = folder / _FILE
    return list(json.loads(path.read_text(encoding="utf-8"))) if path.is_file() else []


def _png(image: NDArray[Any]) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image[0] if len(image) == 1 else np.moveaxis(image, 0, -1)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
