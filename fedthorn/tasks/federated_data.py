"""A run's data: the test set, each client's share, and the server's own examples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data.edge_cases import EdgeCases, rarity_of
from fedthorn.data.examples import Examples, RawData, Rows, Shape, Sites
from fedthorn.data.lazy_array import changed
from fedthorn.data.partitions import ODD_SITE, Pool, Shifted, make_partition
from fedthorn.data.splitting import Split, Splitter
from fedthorn.detectors.gate.responses import make_response
from fedthorn.strategies.chains import make_defense
from fedthorn.strategies.core.pipeline import Pipeline
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import DATASETS, aim_of, load_raw_data, task_of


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
    sites: Sites | None = None
    notes: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()

    @cached_property
    def test(self) -> Examples:
        return self.everything.take(self.rows.test)

    @cached_property
    def root(self) -> Examples:
        return self.everything.take(self.ordinary(self.rows.root[: root_set_size(self.config)]))

    @cached_property
    def reference(self) -> Examples:
        return self.everything.take(self.ordinary(self.rows.reference))

    @cached_property
    def shares(self) -> list[Rows]:
        if self.only_share is not None:
            return [self.only_share]
        config, partition = self.config, make_partition(self.config.partition)
        strata = task_of(config).target.strata(self.everything.labels)[self.rows.train]
        pool = Pool(self.rows.train, strata, self.classes, self.sites)
        # Taking the root set out afterwards gives every defense the same partition.
        shares = [
            self.ordinary(share[~np.isin(share, self.rows.root)])
            for share in partition.split(pool, config.clients, config.seed)
        ]
        limit = config.samples_per_client
        return partition.capped(shares, limit) if limit else shares

    @cached_property
    def active(self) -> list[int]:
        """The clients that have something to train on."""
        return [client for client, share in enumerate(self.shares) if len(share)]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """What users call each simulated client."""
        return self.sites.names if self.sites else tuple(map(str, range(self.config.clients)))

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """What the records and the defense's memory call them."""
        numbers = tuple(map(str, range(self.config.clients)))
        return numbers if self.config.split == "rows" else self.names

    def share(self, client: int) -> Examples:
        return self.everything.take(self.shares[client])

    def ordinary(self, rows: Rows) -> Rows:
        if not (rare := self.edge_cases):
            return rows
        return rows[~np.isin(rows, np.concatenate([rare.for_attackers, rare.held_out]))]


@lru_cache(maxsize=1)
def prepare(config: Config, root_size: int | None = None) -> Data:
    """A deployed site is told the `root_size`, since it is not told the defense."""
    raw = load_raw_data(config)
    rows = split_rows(config, root_size)
    data = _with_edge_cases(_data(config, raw, rows))
    return _with_shift(data) if isinstance(make_partition(config.partition), Shifted) else data


def prepare_test_set(config: Config) -> Data:
    """A deployed server's own file or folder: all of it is for testing, but for a root set."""
    raw = load_raw_data(config)
    return _data(config, raw, splitter(config, raw).for_server(root_set_size(config)))


def _data(config: Config, raw: RawData, rows: Split) -> Data:
    task = task_of(config)
    examples = Examples(task.reader.encode(raw).inputs, task.target.encode(raw.labels))
    notes = (*raw.notes, *rows.notes)
    return Data(
        config, examples, raw.classes, rows, sites=raw.sites, notes=notes, spellings=raw.spellings
    )


def root_set_size(config: Config) -> int:
    defenses = make_defense(config.defense), make_response(config.on_alarm)
    return max(defense.root_samples for defense in defenses if isinstance(defense, Pipeline))


def split_rows(config: Config, root_size: int | None = None) -> Split:
    is_told = root_size is not None
    size = root_set_size(config) if root_size is None else root_size
    return splitter(config, load_raw_data(config)).for_run(size, is_told=is_told)


def splitter(config: Config, raw: RawData) -> Splitter:
    read = partial(load_file, config, raw.inputs.shape[1:], column_settings(config))
    target = task_of(config).target
    strata, is_standard = target.strata(raw.labels), config.dataset in DATASETS
    return Splitter(
        config, raw, strata, is_standard, read, () if is_standard else target.rare_strata()
    )


def load_file(
    config: Config, shape: Shape, columns: Mapping[str, object], path: str, group_column: str
) -> RawData:
    """Other data of the run's kind, such as a reference, which is read as a site's would be."""
    site = Site.checked({**columns, "data": path, "group-column": group_column})
    return task_of(config).reader.load_site(site, shape)


def column_settings(settings: Config | Site) -> dict[str, object]:
    """The keys that say how to read a table, which a run and a site each have."""
    ends = "-column", "-columns", "-as-written", "encoding", "target"
    return {
        k: v for k, v in settings.to_dict().items() if k.endswith(ends) and k in Site.key_names()
    }


def _with_edge_cases(data: Data) -> Data:
    config, everything = data.config, data.everything
    if not (rarity := rarity_of(config.trigger)):
        return data
    task = task_of(config)
    is_source = aim_of(config).is_source(everything.labels)
    found = rarity.find(
        np.flatnonzero(is_source),
        data.rows.test,
        lambda rows: task.inputs.vectors(everything.inputs[rows]),
        stream(config.seed, "edge cases"),
    )
    return replace(data, edge_cases=found)


def _with_shift(data: Data) -> Data:
    shifted, rows = task_of(data.config).inputs.shift, data.shares[ODD_SITE]
    inputs = changed(data.everything.inputs, shifted, rows)
    odd_test = replace(data.test, inputs=changed(data.test.inputs, shifted))
    return replace(data, everything=replace(data.everything, inputs=inputs), odd_test=odd_test)
