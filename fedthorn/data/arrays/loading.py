"""A labelled .npz file, read and encoded once for all processes and rounds."""

import json
import math
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data.arrays.summary import agreed_schema, described, summarise
from fedthorn.data.cache import cached, key_of, versions
from fedthorn.data.examples import Embeddings, GroupIds, RawData, Sites
from fedthorn.data.groups.embeddings import project
from fedthorn.data.readers.arrays.files import read_array
from fedthorn.data.readers.arrays.schema import MAX_AXES, MAX_EXAMPLE, ArraySchema, check_numbers
from fedthorn.data.targets.catalog import target_of
from fedthorn.data.targets.target import Target
from fedthorn.errors import InputError, UnusableDataError

# Raise it whenever the same file would be encoded in another way.
_READING = 1
_WIDEST_VECTOR = 4096


class ArrayOptions(NamedTuple):
    """Which file to read, and how. Equal options give equal data, so caches go by them.

    Attributes:
        version: What changes whenever the file does.
        sites: The array that names each example's client.
        schema: Empty, to derive one from the file.
        at_site: What is wrong with the file may be told to a server.
    """

    path: Path
    version: str
    target: Target[Any]
    as_written: bool
    layout: str = "auto"
    sites: str = ""
    schema: str = ""
    at_site: bool = False

    @classmethod
    def of(cls, dataset: str, settings: Config | Site) -> Self:
        path = Path(dataset).absolute()
        return cls(path, versions([path])[0], target_of(settings), settings.labels_as_written)


@lru_cache(maxsize=3)
def load(options: ArrayOptions) -> tuple[RawData, ArraySchema]:
    made = cache(partial(_prepared, options))

    def stored(part: str) -> NDArray[Any]:
        return np.asarray(cached([_READING, options, part], lambda: made()[part], shelf="arrays"))

    def group_ids(setting: str) -> GroupIds | None:
        from fedthorn.data.arrays.columns import group_ids_in

        others = [*options.target.columns, options.sites]
        return group_ids_in(options.path, setting, stored("is_known"), others)

    told = json.loads(stored("about").tobytes())
    raw = RawData(
        inputs := stored("inputs"),
        stored("labels"),
        tuple(told["names"]),
        sites=Sites(stored("sites"), tuple(told["sites"])) if options.sites else None,
        notes=tuple(told["notes"]),
        spellings=tuple(told["spellings"]),
        group_ids=group_ids,
        embed=partial(project, vectors=vectors),
        has_columns=inputs.ndim == 2 and inputs.shape[1] <= _WIDEST_VECTOR,
        version=key_of([_READING, options]),
    )
    made.cache_clear()
    return raw, ArraySchema.parse(told["schema"])


def vectors(inputs: NDArray[Any]) -> Embeddings:
    """Long examples are shortened by adding up neighbours."""
    flat = inputs.reshape(len(inputs), size := math.prod(inputs.shape[1:]))
    if size <= _WIDEST_VECTOR:
        return flat
    return np.add.reduceat(flat, np.arange(0, size, -(-size // _WIDEST_VECTOR)), axis=1)


def inputs_in(path: Path) -> NDArray[Any]:
    where, inputs = f"{path}, array 'inputs',", read_array(path, "inputs")
    if not inputs.ndim or not inputs.size:
        raise InputError(f"{where} has the shape {inputs.shape}, and needs a row for each example.")
    if inputs[0].size > MAX_EXAMPLE or inputs.ndim > MAX_AXES + 1:
        raise InputError(
            f"{where} has examples of shape {inputs.shape[1:]}. The limit is {MAX_EXAMPLE:,} "
            f"values on {MAX_AXES} axes. Cut them into windows, or resample them."
        )
    check_numbers(where, inputs)
    return inputs if inputs.ndim > 1 else inputs[:, None]


def _prepared(options: ArrayOptions) -> dict[str, NDArray[Any]]:
    from fedthorn.data.arrays.columns import labels_in, sites_in

    inputs, path, target = inputs_in(options.path), options.path, options.target
    found = labels_in(path, target, len(inputs))
    if not options.as_written:
        found = target.checked("" if options.at_site else str(path), found)
    inputs, notes = inputs if found.is_known.all() else inputs[found.is_known], list(found.notes)
    if not options.schema:
        schema = agreed_schema([summarise(inputs, options.layout)], options.layout)
        notes += [f"The inputs are read as {described(schema)}. array-layout can change that."]
    elif (schema := ArraySchema.parse(options.schema)).batch(inputs) is None and options.at_site:
        raise UnusableDataError(
            f"its examples have the shape {inputs.shape[1:]}, not {schema.shape}"
        )
    sites = Sites(np.empty(0, np.int64), ())
    if options.sites:
        as_written = options.as_written or not target.has_classes
        sites = sites_in(path, options.sites, found, as_written=as_written)
    about: dict[str, object] = {"names": found.names, "spellings": found.spellings}
    about |= {"sites": sites.names, "notes": notes, "schema": str(schema)}
    return {
        "about": np.frombuffer(json.dumps(about).encode(), np.uint8),
        "inputs": schema.encoded(str(path), inputs),
        "labels": found.values,
        "sites": sites.numbers,
        "is_known": found.is_known,
    }
