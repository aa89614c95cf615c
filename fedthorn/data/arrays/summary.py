"""What arrays hold and at which scale, at one site and among several."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.data.readers.arrays.schema import MAX_SCALES, ArraySchema
from fedthorn.data.scales import Scale
from fedthorn.errors import InputError

_SHORTEST_SIGNAL = 16
_ROWS, _VALUES, _VALUES_OF_A_CHANNEL = 2000, 1 << 23, 1 << 17


def summarise(inputs: NDArray[Any], layout: str) -> ArraySchema:
    """From a sample of the examples. A constant channel's spread is 0."""
    count = min(len(inputs), _ROWS, max(8, _VALUES // inputs[0].size))
    rng = np.random.default_rng(0)
    sample = inputs[np.sort(rng.choice(len(inputs), count, replace=False))].astype(np.float64)
    schema = ArraySchema(inputs.shape[1:], _layout_of(sample) if layout == "auto" else layout)
    if schema.layout == "raw":
        return schema
    channels = np.moveaxis(schema.arranged(sample), 1, 0)
    channels = channels.reshape(len(channels) if len(channels) <= MAX_SCALES else 1, -1)
    if channels.shape[1] > _VALUES_OF_A_CHANNEL:
        channels = channels[:, rng.integers(channels.shape[1], size=_VALUES_OF_A_CHANNEL)]
    return _with_scales(schema, [Scale.of(np.sort(channel)) for channel in channels])


def _layout_of(sample: NDArray[np.float64]) -> str:
    if sample.ndim > 2:
        return "channels-last" if sample.shape[-1] < sample.shape[1] else "channels-first"
    return "channels-first" if _are_signals(sample.clip(-1e100, 1e100)) else "features"


def _are_signals(rows: NDArray[np.float64]) -> bool:
    """Whether neighbouring columns have like spreads, and go together as distant ones do not."""
    rows = rows[:, rows.std(axis=0) > 0]
    if (length := rows.shape[1]) < _SHORTEST_SIGNAL:
        return False
    spreads = rows.std(axis=0)
    if np.median(np.abs(np.diff(np.log(spreads)))) > 0.25:
        return False
    rows = (rows - rows.mean(axis=0)) / spreads
    shuffled = rows[:, np.random.default_rng(0).permutation(length)]
    distant = (shuffled[:, 1:] * shuffled[:, :-1]).mean(axis=0)
    near = ((rows[:, lag:] * rows[:, :-lag]).mean(axis=0) for lag in (1, 2))
    return any(
        abs(own.mean() - distant.mean()) > 3.5 * math.sqrt((own.var() + distant.var()) / length)
        for own in near
    )


def described(schema: ArraySchema) -> str:
    first, *rest = schema.encoded_shape
    if schema.layout == "raw":
        return f"unscaled arrays of shape {schema.shape}"
    if not rest:
        return f"rows of {first:,} features"
    if len(rest) == 1:
        return f"signals of {first:,} channel(s) and {rest[0]:,} samples"
    return f"arrays of {first:,} channel(s), each of shape {tuple(rest)}"


def claim_in(text: object) -> ArraySchema | None:
    with suppress(InputError):
        return ArraySchema.parse(str(text))
    return None


def agreed_schema(claims: Sequence[ArraySchema], layout: str) -> ArraySchema:
    """The commonest shape and layout, with the middle scales of the sites that it fits."""
    forms = Counter((claim.shape, claim.layout) for claim in claims)
    alike = Counter(claim.encoded_shape for claim in claims)
    shape, usual = max(
        sorted(forms), key=lambda f: (alike[ArraySchema(*f).encoded_shape], forms[f])
    )
    schema = ArraySchema(shape, usual if layout == "auto" else layout)
    if schema.layout == "raw":
        return schema
    told = [_scales_for(schema, claim) for claim in claims if _fits(schema, claim)]
    return _with_scales(schema, [Scale.agreed(own) for own in zip(*told, strict=True)])


def disagreements(schema: ArraySchema, claims: Mapping[str, ArraySchema]) -> list[str]:
    notes = []
    for site, claim in sorted(claims.items()):
        if not _fits(schema, claim):
            notes.append(f"Site {site} has the shape {claim.shape}, and the run {schema.shape}.")
        elif schema.layout != "raw" and any(
            map(Scale.is_far_from, _scales_for(schema, claim), _scales_for(schema, schema))
        ):
            notes.append(f"Site {site} is far from the others, as if it measured in another unit.")
    return notes


def _fits(schema: ArraySchema, claim: ArraySchema) -> bool:
    return schema.batch(np.empty((0, *claim.shape))) is not None


def _scales_for(schema: ArraySchema, claim: ArraySchema) -> list[Scale]:
    """A site that took other axes for its channels gives one scale for them all."""
    count = schema.encoded_shape[0] if schema.encoded_shape[0] <= MAX_SCALES else 1
    scales = list(map(Scale, claim.centres, claim.spreads))
    if claim.encoded_shape == schema.encoded_shape and len(scales) == count:
        return scales
    spread = math.sqrt(np.mean(np.square(claim.spreads)) + np.var(claim.centres))
    return [Scale(float(np.mean(claim.centres)), spread)] * count


def _with_scales(schema: ArraySchema, scales: Sequence[Scale]) -> ArraySchema:
    centres, spreads = zip(*scales, strict=True)
    return replace(schema, centres=centres, spreads=spreads)
