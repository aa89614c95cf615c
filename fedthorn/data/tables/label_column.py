"""Reading and checking a table's column of labels, and its column of sites."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.data import personal
from fedthorn.data.examples import Sites
from fedthorn.data.personal import FEWEST
from fedthorn.data.readers.labels.cells import is_unknown, number_values
from fedthorn.data.readers.tables.cells import Cells
from fedthorn.data.readers.tables.files import Table
from fedthorn.data.readers.tables.headers import column_key
from fedthorn.data.tables.people import People, is_named, may_be_people
from fedthorn.data.targets import checks, labels
from fedthorn.data.targets.agreement import agreement
from fedthorn.data.targets.target import Labelled, Target
from fedthorn.errors import InputError, printable

Numbers = NDArray[np.int64]

MAX_SITES = 10_000


def check_labels(where: str, cells: Cells, found: labels.Numbered, people: People) -> None:
    """Refuse classes that tell people apart. A site gives no `where`."""
    numbers, classes, uses = found.numbers, found.names, found.uses()
    rows = np.array([*uses.values()])
    is_personal = personal.look_personal(classes)
    by_rows = any(
        2 * rows[key.holders(numbers, len(classes)) == 1].sum() > len(numbers)
        and 2 * len(classes) > key.count
        for key in people.keys
        if is_personal or (key.is_sure and len(classes) >= FEWEST)
    )
    if by_rows or checks.are_names(uses) or personal.names_subject(cells.name):
        raise checks.not_classes(where, checks.PEOPLE)
    if where:  # a site just leaves such a label out
        rare = compress(classes, ~_is_shared(numbers, len(classes), people))
        _check_slips(cells, [label for label in rare if len(label) > 3], people)


def _check_slips(cells: Cells, rare: list[str], people: People) -> None:
    """A name in the wrong cell would be stored as a class."""
    table = cells.table
    for at, name in enumerate(table.names if rare else ()):
        if column_key(name) in people.named or people.tells_apart(name):
            known = pc.is_in(pa.array(rare), pc.unique(Cells(table, at).words))
            for label in compress(rare, known.to_pylist()):
                row = int(pc.equal(cells.words, label).to_numpy()[cells.of_row].argmax())
                raise InputError(
                    f"{table.where}, {table.place(row)} has a label that is also in the column "
                    f"'{printable(name)}', which tells people apart. Correct it. "
                    + labels.AS_WRITTEN
                )


def may_be_told(target: Target[Any], found: Labelled, people: People) -> tuple[str, ...]:
    """What a site says of its labels, less the words that may be one person's."""
    if target.has_classes:
        return tuple(
            compress(target.told(found), _is_shared(found.values, len(found.names), people))
        )
    if found.values.ndim == 2:
        shared = [_is_shared(own.astype(np.int64), 2, people)[1] for own in found.values.T]
        found = found._replace(values=found.values * shared)
    return target.told(found)


def _is_shared(numbers: Numbers, size: int, people: People) -> NDArray[np.bool_]:
    """Which labels have five rows, and more than one person among many."""
    told = np.bincount(numbers, minlength=size) >= FEWEST
    for key in people.keys:
        if key.count >= FEWEST:
            told &= key.holders(numbers, size) > 1
    return told


def sites_in(cells: Cells, numbers: Numbers, classes: Sequence[str], *, as_written: bool) -> Sites:
    """From the column that names each row's client, beside the rows' class `numbers`."""
    if (unnamed := is_unknown(cells, ("",))).any():
        raise cells.refusal(unnamed, "so the row has no client. Fill it in, or remove the row")
    sites, _, names = number_values(cells, "clients", MAX_SITES)
    if not as_written:
        _check_sites_agree(cells.table.where, numbers, classes, sites, names)
    return Sites(sites, _public_names(cells, names))


def _check_sites_agree(
    where: str, numbers: Numbers, classes: Sequence[str], sites: Numbers, names: Sequence[str]
) -> None:
    """One file may join sites that each have their own words for the same classes."""
    held: dict[str, list[str]] = {name: [] for name in names}
    for pair in np.unique(sites * len(classes) + numbers).tolist():
        held[names[pair // len(classes)]].append(classes[pair % len(classes)])
    for doubt in agreement((), held).unclear.values():
        raise InputError(f"{where}: {doubt}")


def _public_names(cells: Cells, names: labels.Labels) -> labels.Labels:
    """Where each client is a person, clients go by their numbers."""
    if personal.words_of(cells.name).startswith("client") and not personal.look_personal(names):
        return names
    if is_named(cells) or (personal.look_personal(names) and may_be_people(cells)):
        return tuple(map(str, range(len(names))))
    return names


def rare_labels(table: Table, numbers: Numbers, classes: Sequence[str]) -> list[str]:
    """They are kept, unless they look like a mistake."""
    if len(classes) > max(20, len(table) / 2):
        raise InputError(
            f"{table.where} has {len(classes)} different labels in {len(table)} rows. "
            f"Is label-column right?{checks.OTHER_TARGETS}"
        )
    rare = [classes[at] for at in np.flatnonzero(np.bincount(numbers) < FEWEST).tolist()]
    for label in rare:
        if (bare := label.strip(".,;:!'\"")) != label and bare in classes:
            place = table.place(int(np.argmax(numbers == classes.index(label))))
            raise InputError(
                f"{table.where}, {place} has the label '{printable(label)}', and other rows have "
                f"'{printable(bare)}'. Write one class in one way."
            )
    told = f"Labels with under {FEWEST} rows, too few to learn: {printable(', '.join(rare))}."
    return [told] if rare else []
