"""The user's own images: a folder with one folder for each class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.errors import InputError
from fedthorn.tasks import labels
from fedthorn.tasks.cache import cached, versions
from fedthorn.tasks.examples import Source
from fedthorn.tasks.images import pixels
from fedthorn.tasks.images.layout import Listing
from fedthorn.tasks.images.pixels import Range

MAX_BYTES = 8 << 30


def check_size(listing: Listing, size: int, channels: int) -> None:
    images, classes = len(listing.images), len(listing.classes)
    if classes > labels.MAX_CLASSES or images * size * size * channels > MAX_BYTES:
        raise InputError(
            f"The data has {images:,} images in {classes:,} classes. The limits are "
            f"{labels.MAX_CLASSES:,} classes, and 8 GB of pixels at image-size {size}."
        )


def suited_range(listing: Listing) -> Range | None:
    """None if no image has over 8 bits."""
    paths = listing.paths
    ends = cached(versions(paths), lambda: pixels.extent(paths), shelf="ranges").tolist()
    return Range.covering(*ends) if ends else None


def agreed_range(claims: Sequence[Range]) -> Range:
    """The middle one of the sites' ranges, widened for those that are up to two bits wider."""
    if not claims:
        return Range()
    middle = sorted(claims, key=lambda claim: (claim.white, claim.black))[len(claims) // 2]
    reach = 3 * middle.levels
    near = [
        c for c in claims if middle.black - reach <= c.black and c.white <= middle.white + reach
    ]
    return Range(min(claim.black for claim in near), max(claim.white for claim in near))


def load(listing: Listing, size: int, channels: int, scale: Range) -> Source:
    check_size(listing, size, channels)
    paths, classes = listing.paths, listing.classes

    def decode_all() -> NDArray[Any]:
        decoded = np.empty((len(paths), channels, size, size), np.uint8)
        for row, path in enumerate(paths):
            decoded[row] = pixels.decode(path, size, channels, scale)
        return decoded

    inputs = cached(["pixels", size, channels, scale, *versions(paths)], decode_all)
    numbers = {label: number for number, label in enumerate(classes)}
    numbered = np.array([numbers[label] for label, _ in listing.images])
    return Source(inputs, numbered, classes, listing.test_rows)
