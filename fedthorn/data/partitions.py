"""Sharing the training rows among clients."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedthorn.config.specs import Positive, build
from fedthorn.data.examples import Rows, Sites
from fedthorn.data.targets.labels import class_number
from fedthorn.errors import InputError

ODD_SITE = 0


@dataclass(frozen=True)
class Pool:
    """The training rows in random order, and the label of each. `sites` is of all rows."""

    rows: Rows
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    sites: Sites | None = None


@dataclass(frozen=True)
class Partition:
    has_odd_site: ClassVar[bool] = False

    def split(self, pool: Pool, clients: int, seed: int) -> list[Rows]:
        """Disjoint shares that together hold the whole pool. A share may be empty."""
        return np.array_split(pool.rows, clients)

    def capped(self, shares: list[Rows], limit: int) -> list[Rows]:
        return [share[:limit] for share in shares]


@dataclass(frozen=True)
class Iid(Partition):
    """Equal shares of the shuffled data."""


@dataclass(frozen=True)
class Dirichlet(Partition):
    """Each class is spread unevenly over the clients; a smaller alpha is more uneven."""

    alpha: Positive = 0.5

    def split(self, pool: Pool, clients: int, seed: int) -> list[Rows]:
        """The same draws as flwr-datasets makes, without the seconds that it takes to import."""
        rng, alphas = np.random.default_rng(seed), np.full(clients, float(self.alpha))
        by_class = [
            _cut(pool.rows[pool.labels == label], rng.dirichlet(alphas))
            for label in np.unique(pool.labels)
        ]
        return [rng.permutation(np.concatenate(parts)) for parts in zip(*by_class, strict=True)]


@dataclass(frozen=True)
class _Sized(Partition):
    """Random shares that differ in size alone."""

    def proportions(self, clients: int) -> NDArray[np.float64]:
        raise NotImplementedError

    def split(self, pool: Pool, clients: int, seed: int) -> list[Rows]:
        sizes = self.proportions(clients)
        return _cut(pool.rows, sizes / sizes.sum())

    def capped(self, shares: list[Rows], limit: int) -> list[Rows]:
        """All shrink in proportion, since cutting the largest alone would make them equal."""
        largest = max(limit, *map(len, shares))
        return [share[: -(-len(share) * limit // largest)] for share in shares]


@dataclass(frozen=True)
class Dominant(_Sized):
    """Client 0 holds `share` of the rows, and the others split the rest."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.9
    has_odd_site: ClassVar[bool] = True

    def proportions(self, clients: int) -> NDArray[np.float64]:
        return np.array([self.share, *[(1 - self.share) / max(1, clients - 1)] * (clients - 1)])


@dataclass(frozen=True)
class Unequal(_Sized):
    """Sizes fall in equal ratios, from client 0 to the last, which has `ratio` times fewer rows."""

    ratio: Annotated[float, Field(ge=1, le=1e9)] = 30.0

    def proportions(self, clients: int) -> NDArray[np.float64]:
        return np.geomspace(self.ratio, 1, clients, dtype=np.float64)


@dataclass(frozen=True)
class SoleClass(Partition):
    """Client 0 alone holds one class (by default the first), and an equal share of the others."""

    label: str | int | float | bool | None = None
    has_odd_site: ClassVar[bool] = True

    def split(self, pool: Pool, clients: int, seed: int) -> list[Rows]:
        sole = pool.labels == self.class_number(pool.classes)
        shares = np.array_split(pool.rows[~sole], clients)
        shares[ODD_SITE] = pool.rows[sole | np.isin(pool.rows, shares[ODD_SITE])]
        return shares

    def class_number(self, classes: tuple[str, ...]) -> int:
        return 0 if self.label is None else class_number("class", self.label, classes)


@dataclass(frozen=True)
class Shifted(Partition):
    """Equal shares, but client 0 has other equipment: its images fade, or its numbers read high."""

    has_odd_site: ClassVar[bool] = True


@dataclass(frozen=True)
class BySite(Partition):
    """The data says which site each example comes from, and each site is a client."""

    needs: ClassVar[str]

    def split(self, pool: Pool, clients: int, seed: int) -> list[Rows]:
        if pool.sites is None:
            raise InputError(self.needs)
        numbers = pool.sites.numbers[pool.rows]
        ends = np.cumsum(np.bincount(numbers, minlength=clients))
        return np.split(pool.rows[np.argsort(numbers, kind="stable")], ends[:-1])


@dataclass(frozen=True)
class ByColumn(BySite):
    """Each value in a column, such as each hospital, is a client. The model does not see it."""

    name: str | int | float = "site"
    needs: ClassVar[str] = (
        "partition=column fits tables, arrays, text and prompts. For images in SITE/CLASS/, "
        "give partition=folder."
    )


@dataclass(frozen=True)
class ByFolder(BySite):
    """For images in SITE/CLASS/: each site's folder is a client."""

    needs: ClassVar[str] = (
        "partition=folder fits your own images, in folders SITE/CLASS/. For a table or text, "
        "give partition=column(name=...)."
    )


PARTITIONS: dict[str, type[Partition]] = {
    "iid": Iid,
    "dirichlet": Dirichlet,
    "unequal": Unequal,
    "dominant": Dominant,
    "sole-class": SoleClass,
    "shifted": Shifted,
    "column": ByColumn,
    "folder": ByFolder,
}


def make_partition(spec: str) -> Partition:
    partition = build("partition", spec, PARTITIONS)
    if not isinstance(partition, Partition):
        raise InputError(f"The partition must be one of {', '.join(PARTITIONS)}.")
    return partition


def site_column(spec: str) -> str:
    """The column that names each row's client under this partition, if any."""
    partition = make_partition(spec)
    return str(partition.name) if isinstance(partition, ByColumn) else ""


def _cut(rows: Rows, proportions: NDArray[np.float64]) -> list[Rows]:
    return np.split(rows, (np.cumsum(proportions) * len(rows)).astype(int)[:-1])
