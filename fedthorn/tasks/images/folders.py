"""The user's own images: a folder with one folder for each class."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedthorn.errors import InputError
from fedthorn.tasks import labels
from fedthorn.tasks.cache import cached
from fedthorn.tasks.examples import Source

MAX_BYTES = 8 << 30
_FORMATS = {
    **{".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".gif": "GIF"},
    **{".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP", ".ppm": "PPM", ".pgm": "PPM"},
}
_HELD_OUT = ("test", "val", "valid", "validation")

Listing = list[tuple[str, Path]]


def list_images(folder: Path) -> tuple[Listing, Listing]:
    """Labelled files to train on, and to test on if the folder is split into train and test."""
    inner = {path.name.casefold(): path for path in _subfolders(folder)}
    if "train" in inner and inner.keys() <= {"train", *_HELD_OUT} and _subfolders(inner["train"]):
        held_out = next((_labelled(inner[name]) for name in _HELD_OUT if name in inner), [])
        return _labelled(inner["train"]), held_out
    return _labelled(folder), []


def load(folder: Path, size: int, channels: int) -> Source:
    train, test = list_images(folder)
    files, classes = train + test, labels.in_order(label for label, _ in train + test)
    if len(classes) > labels.MAX_CLASSES or len(files) * size * size * channels > MAX_BYTES:
        raise InputError(
            f"{folder} has {len(files):,} images in {len(classes):,} classes. The limits are "
            f"{labels.MAX_CLASSES:,} classes, and 8 GB of pixels at image-size {size}."
        )

    def decode_all() -> NDArray[Any]:
        pixels = np.empty((len(files), channels, size, size), np.uint8)
        for row, (_, path) in enumerate(files):
            pixels[row] = _decode(path, size, channels)
        return pixels

    versions = ((path, path.stat().st_size, path.stat().st_mtime_ns) for _, path in files)
    numbers = {label: number for number, label in enumerate(classes)}
    inputs = cached([size, channels, *versions], decode_all)
    return Source(inputs, np.array([numbers[label] for label, _ in files]), classes, len(test))


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir() and not _is_stray(path.name)]


def _labelled(folder: Path) -> Listing:
    found = sorted(
        (labels.tidy(inner.name), path)
        for inner in _subfolders(folder)
        for path in inner.rglob("*")
        if path.suffix.lower() in _FORMATS
        and path.is_file()
        and not any(map(_is_stray, path.relative_to(inner).parts))
    )
    if not found:
        raise InputError(
            f"{folder} must hold one folder for each class, with images in it. "
            "For a standard dataset's files, use data-dir."
        )
    return found


def _decode(path: Path, size: int, channels: int) -> NDArray[np.uint8]:
    try:
        with Image.open(path, formats=sorted(set(_FORMATS.values()))) as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # converting would cut 16-bit grey off at 255
            image = Image.fromarray((np.clip(np.asarray(image), 0, 65535) >> 8).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floating-point numbers, whose range is unknown")
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}. Remove or replace it.") from None
    resized = flat.convert("L" if channels == 1 else "RGB").resize((size, size))
    return np.moveaxis(np.asarray(resized).reshape(size, size, channels), -1, 0)
