"""The user's own images as a dataset, with one scale for all its scans."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedthorn.data.cache import cached, key_of, private_shelf
from fedthorn.data.examples import RawData
from fedthorn.data.groups.embeddings import embed_images
from fedthorn.data.lazy_array import on_demand
from fedthorn.data.readers.images import packed, pixels
from fedthorn.data.readers.images.decoded import Decoded
from fedthorn.data.readers.images.layout import list_images, list_sites
from fedthorn.data.readers.images.listing import Listing
from fedthorn.data.readers.images.metadata import list_described
from fedthorn.data.readers.images.pixels import Range
from fedthorn.data.targets import labels
from fedthorn.data.targets.target import Target
from fedthorn.errors import InputError, printable

# Each process holds the list of them.
MAX_IMAGES = 2_000_000
# Smaller files are decoded sooner than threads can take turns.
_THREADED_BYTES = 16 << 10


def listing_of(
    dataset: str,
    data_dir: str,
    target: Target[Any],
    encoding: str,
    *,
    partial: bool = False,
    by_site: bool = False,
) -> Listing:
    """A folder that is read `by_site` holds one for each site."""
    if dataset.startswith("hf:") or packed.is_packed(Path(dataset)):
        listing = packed.list_rows(dataset, data_dir, target)
    elif not by_site and (described := list_described(Path(dataset), target, encoding)):
        listing = described
    else:
        target.require_classes(
            f"The names of folders are classes. For target={target.name}, give {dataset} a "
            f"metadata.csv with the columns file_name, {printable(', '.join(target.columns))}."
        )
        listing = (
            list_sites(Path(dataset)) if by_site else list_images(Path(dataset), partial=partial)
        )
    images, classes = len(listing.labels), len(listing.found.names)
    if classes > labels.MAX_CLASSES or images > MAX_IMAGES:
        raise InputError(
            f"The data has {images:,} images in {classes:,} classes. The limits are "
            f"{MAX_IMAGES:,} images and {labels.MAX_CLASSES:,} classes."
        )
    return listing


def suited_range(listing: Listing) -> Range | None:
    """None if no image has over 8 bits."""
    ends = cached([listing.version], lambda: pixels.extent(listing.files), shelf="ranges").tolist()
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


def load(listing: Listing, size: int, channels: int, scale: Range) -> RawData:
    shape = (channels, size, size)
    decoded = Decoded(
        private_shelf("prepared") / f"{key_of([shape, scale, listing.version])}.pixels",
        shape,
        lambda row: pixels.decode(listing.file(row), size, channels, scale),
        in_threads=pixels.file_size(listing.file(0)) > _THREADED_BYTES,
    )
    numbered, classes, spellings, _, notes = listing.found
    inputs = on_demand((len(numbered), *shape), np.uint8, decoded.read)
    return RawData(
        inputs,
        numbered,
        classes,
        listing.test_rows,
        sites=listing.sites,
        notes=tuple(notes),
        spellings=spellings,
        group_ids=listing.group_ids,
        embed=embed_images,
        version=key_of([decoded.path.name, *listing.labels, *classes]),
    )
