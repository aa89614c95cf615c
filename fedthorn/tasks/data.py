"""A run's data: the test set, each client's share, and the server's own examples."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.detectors.responses import make_response
from fedthorn.errors import InputError
from fedthorn.strategies.chains import make_defense
from fedthorn.strategies.core.defense import root_samples
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import load_source, task_of
from fedthorn.tasks.edge_cases import EdgeCases, is_source, rarity_of
from fedthorn.tasks.examples import Examples, Groups, Rows, Source
from fedthorn.tasks.partitions import ODD_SITE, Pool, Shifted, make_partition
from fedthorn.tasks.stored import changed

# By default the server holds a tenth of the data, within these bounds.
FEWEST_REFERENCE, MOST_REFERENCE = 10, 500


@dataclass(frozen=True)
class Split:
    """Row numbers. The server's `root` rows are among the training rows, but no client gets them.

    The `reference` rows are the first of those. So are a defense's own training rows.
    """

    train: Rows
    test: Rows
    root: Rows
    reference: Rows = field(default_factory=lambda: np.arange(0))


@dataclass(frozen=True, eq=False)
class Data:
    """A deployed site has an `only_share`, as client 0. Otherwise the rows are shared out.

    Attributes:
        edge_cases: The rare rows that `trigger=edge-case` keeps from clients and the root set.
        odd_test: The test set as the odd site would see it, if that site's inputs differ.
    """

    config: Config
    everything: Examples
    classes: tuple[str, ...]
    rows: Split
    only_share: Rows | None = None
    edge_cases: EdgeCases | None = None
    odd_test: Examples | None = None
    groups: Groups | None = None
    notes: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()

    @cached_property
    def test(self) -> Examples:
        return self.everything.take(self.rows.test)

    @cached_property
    def root(self) -> Examples:
        return self.everything.take(self._ordinary(self.rows.root[: root_set_size(self.config)]))

    @cached_property
    def reference(self) -> Examples:
        return self.everything.take(self._ordinary(self.rows.reference))

    @cached_property
    def shares(self) -> list[Rows]:
        if self.only_share is not None:
            return [self.only_share]
        config, partition = self.config, make_partition(self.config.partition)
        labels = self.everything.labels[self.rows.train]
        pool = Pool(self.rows.train, labels, self.classes, self.groups)
        # Taking the root set out afterwards gives every defense the same partition.
        shares = [
            self._ordinary(share[~np.isin(share, self.rows.root)])
            for share in partition.split(pool, config.clients, config.seed)
        ]
        limit = config.samples_per_client
        return partition.capped(shares, limit) if limit else shares

    @cached_property
    def active(self) -> list[int]:
        """The clients that have something to train on."""
        return [client for client, share in enumerate(self.shares) if len(share)]

    def share(self, client: int) -> Examples:
        return self.everything.take(self.shares[client])

    def _ordinary(self, rows: Rows) -> Rows:
        if not (rare := self.edge_cases):
            return rows
        return rows[~np.isin(rows, np.concatenate([rare.for_attackers, rare.held_out]))]


@lru_cache(maxsize=1)
def prepare(config: Config, root_size: int | None = None) -> Data:
    """A deployed site is told the `root_size`, since it is not told the defense."""
    source = load_source(config)
    rows = split_rows(config, root_size)
    data = _with_edge_cases(_data(config, source, rows))
    return _with_shift(data) if isinstance(make_partition(config.partition), Shifted) else data


def prepare_test_set(config: Config) -> Data:
    """A deployed server's own file or folder: all of it is for testing, but for a root set."""
    source = load_source(config)
    rows = stratified(np.arange(len(source.labels)), source.labels, stream(config.seed, "root set"))
    root, reference = _held_by_server(config, rows)
    split = Split(rows[:0], rows[len(root) :][: config.test_samples or None], root, reference)
    return _data(config, source, split)


def _data(config: Config, source: Source, rows: Split) -> Data:
    examples = task_of(config).encode(config, source)
    data = Data(config, examples, source.classes, rows)
    return replace(data, groups=source.groups, notes=source.notes, spellings=source.spellings)


def root_set_size(config: Config) -> int:
    return max(map(root_samples, (make_defense(config.defense), make_response(config.on_alarm))))


def split_rows(config: Config, root_size: int | None = None) -> Split:
    source = load_source(config)
    rows, labels = np.arange(len(source.labels)), source.labels
    if source.test_rows:
        train, test = rows[: -source.test_rows], rows[-source.test_rows :]
    else:
        train, test = hold_out(source, config.test_fraction, stream(config.seed, "test split"))
    if not len(test):
        raise InputError("The data has too few different examples to set a test set aside.")
    if config.test_samples:
        test = stratified(test, labels, stream(config.seed, "test cap"))[: config.test_samples]
    ordered = stratified(train, labels, stream(config.seed, "root set"))
    held = _held_by_server(config, ordered) if root_size is None else (ordered[:root_size],)
    return Split(stream(config.seed, "shuffle").permutation(train), np.sort(test), *held)


def _with_edge_cases(data: Data) -> Data:
    config, everything = data.config, data.everything
    if not (rarity := rarity_of(config.trigger)):
        return data
    found = rarity.find(
        np.flatnonzero(is_source(everything.labels, config.source_class, config.target_class)),
        data.rows.test,
        lambda rows: task_of(config).vectors(config, everything.inputs[rows]),
        stream(config.seed, "edge cases"),
    )
    return replace(data, edge_cases=found)


def _with_shift(data: Data) -> Data:
    shifted, rows = partial(task_of(data.config).shifted, data.config), data.shares[ODD_SITE]
    inputs = changed(data.everything.inputs, shifted, rows)
    odd_test = replace(data.test, inputs=changed(data.test.inputs, shifted))
    return replace(data, everything=replace(data.everything, inputs=inputs), odd_test=odd_test)


def _held_by_server(config: Config, ordered: Rows) -> tuple[Rows, Rows]:
    """The root rows and the reference rows, from the start of `ordered`."""
    reference = config.reference if isinstance(config.reference, int) else 0
    if config.reference == "auto" and len(ordered) // 10 >= FEWEST_REFERENCE:
        reference = min(len(ordered) // 10, MOST_REFERENCE)
    wanted = {"the defense's root-samples": root_set_size(config), "reference": reference}
    for setting, count in wanted.items():
        if count > len(ordered) / 2:
            raise InputError(
                f"The server's {count} examples would take over half of the {len(ordered)}. "
                f"Lower {setting}."
            )
    return ordered[: max(wanted.values())], ordered[:reference]


def hold_out(source: Source, fraction: float, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """A stratified split that keeps all copies of an example on one side."""
    originals = _originals(source) if source.originals is None else source.originals
    distinct, held = np.flatnonzero(originals == np.arange(len(originals))), []
    for label in range(len(source.classes)):
        members = rng.permutation(distinct[source.labels[distinct] == label])
        held.append(members[: min(max(1, round(fraction * len(members))), len(members) - 1)])
    in_test = np.isin(originals, np.concatenate(held))
    return np.flatnonzero(~in_test), np.flatnonzero(in_test)


def _originals(source: Source) -> Rows:
    first_copy: dict[object, int] = {}
    keys = (
        " ".join(item.casefold().split())
        if isinstance(item, str)
        else hashlib.blake2b(item.tobytes(), digest_size=16).digest()
        for item in source.inputs
    )
    return np.array([first_copy.setdefault(key, row) for row, key in enumerate(keys)])


def stratified(rows: Rows, labels: NDArray[np.int64], rng: np.random.Generator) -> Rows:
    """The rows in a random order whose every beginning has the classes in proportion."""
    rows = rng.permutation(rows)
    progress = np.empty(len(rows))
    for label in np.unique(labels[rows]):
        members = labels[rows] == label
        progress[members] = np.arange(members.sum()) / members.sum()
    return rows[np.argsort(progress, kind="stable")]
