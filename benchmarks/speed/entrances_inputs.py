"""Made-up inputs of any size, on which no default was tuned."""

from pathlib import Path

import numpy as np
import pandas
from numpy.typing import NDArray
from PIL import Image


def rows_of(count: int, columns: int, classes: int) -> tuple[NDArray, NDArray]:
    """A cloud of points for each class."""
    rng, labels = np.random.default_rng(4), np.arange(count) % classes
    centres = rng.standard_normal((classes, columns))
    return (centres[labels] + rng.standard_normal((count, columns))).astype("f4"), labels


def write_table(path: Path, count: int, columns: int = 12, classes: int = 3) -> None:
    values, labels = rows_of(count, columns, classes)
    table = pandas.DataFrame(values.round(3)).add_prefix("reading-")
    table["reading-0"] = np.array(["north", "east", "south", "west"])[values[:, :4].argmax(axis=1)]
    table.assign(label=[f"kind-{label}" for label in labels]).to_csv(path, index=False)


def write_images(path: Path, count: int, side: int = 32) -> None:
    values, labels = rows_of(count, 4 * 4 * 3, 3)
    pixels = (128 + 40 * values).clip(0, 255).astype(np.uint8).reshape(-1, 4, 4, 3)
    for number, (small, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder := path / f"kind-{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(small).resize((side, side)).save(folder / f"{number}.jpg")
