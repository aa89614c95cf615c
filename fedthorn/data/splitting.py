"""Which rows are for training, which for testing, and which the server holds back."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.client_lists import positions_in
from fedthorn.config.schema import Config
from fedthorn.data.examples import NO_ID, Labels, RawData, Rows
from fedthorn.data.groups import grouping
from fedthorn.errors import InputError
from fedthorn.strategies.numerics.seeds import stream

# By default the server holds a tenth of the data, within these bounds.
FEWEST_REFERENCE, MOST_REFERENCE = 10, 500
# Of a rare class it holds so many rows, but no more than this share of those for training.
RARE_IN_REFERENCE, SPARED_SHARE = 40, 0.15
# A test set is not cut so far that it has fewer of one.
RARE_IN_TEST = 30

_nothing = partial(np.arange, 0)


@dataclass(frozen=True)
class Split:
    """Row numbers. The server's `root` rows are among the training rows, but no client gets them.

    The `reference` rows are among those, and a defense's own training rows are the first of them.
    `group` holds the first row of each row's group of related rows.
    `is_vouched` if there are some, and all are of sites in `vouch`.
    """

    train: Rows
    test: Rows
    root: Rows
    reference: Rows = field(default_factory=_nothing)
    group: Rows = field(default_factory=_nothing)
    notes: tuple[str, ...] = ()
    is_vouched: bool = False


def stratified(rows: Rows, labels: Labels, rng: np.random.Generator) -> Rows:
    """The rows in a random order whose every beginning has the classes in proportion."""
    rows = rng.permutation(rows)
    progress = np.empty(len(rows))
    for label in np.unique(labels[rows]):
        members = labels[rows] == label
        progress[members] = np.arange(members.sum()) / members.sum()
    return rows[np.argsort(progress, kind="stable")]


@dataclass(frozen=True)
class Splitter:
    """Splits one dataset so that related rows, such as one patient's, stay together.

    Attributes:
        strata: Those of the target, which each part holds in proportion.
        is_standard: A standard dataset is split as published, so that figures can be compared.
        read_file: Reads another file of this kind, from its path and its `group-column`.
        rare: The strata of the rare classes.
    """

    config: Config
    raw: RawData
    strata: Labels
    is_standard: bool
    read_file: Callable[[str, str], RawData]
    rare: Sequence[int] = ()

    def for_run(self, root_size: int, *, is_told: bool) -> Split:
        """A deployed site `is_told` how many rows the server holds in all."""
        config = self.config
        group = self._groups(config.group_column)
        train, test, notes = self._train_and_test(group)
        if not len(test):
            raise InputError("The data has too few different examples to set a test set aside.")
        train, test = self._without_reference(group, notes, train, test)
        if config.test_samples:
            test = stratified(test, self.strata, stream(config.seed, "test cap"))
        test = np.sort(self._capped(test, notes))
        ordered, vouched = self._server_order(group, train)
        if is_told:
            root, reference = ordered[:root_size], _nothing()
        else:
            root, reference = self._held_by_server(group, ordered, root_size, vouched)
        if not self.is_standard:
            reference = self._prefer_vouched(reference)
            notes += self._cautions(reference)
        train = stream(config.seed, "shuffle").permutation(train)
        is_vouched = bool(len(reference) and self._is_of(config.vouch, reference).all())
        return Split(train, test, root, reference, group, tuple(notes), is_vouched)

    def for_server(self, root_size: int) -> Split:
        """A deployed server's own file or folder: all of it is for testing, but for a root set."""
        config = self.config
        group, notes = self._groups(config.group_column), list[str]()
        [rows] = self._without_reference(group, notes, np.arange(len(group)))
        ordered, _ = self._server_order(group, rows)
        root, reference = self._held_by_server(group, ordered, root_size, 0)
        test = ordered[~np.isin(ordered, root)]
        if config.test_samples and self._keeps_groups and grouping.grouping_note(group):
            test = stratified(test, self.strata, stream(config.seed, "test cap"))
        test = self._capped(test, notes)
        return Split(rows[:0], test, root, reference, group, (*notes,))

    def for_site(self, group_column: str, *, evaluates: bool) -> Split:
        config, count = self.config, len(self.raw.labels)
        train, test, group = np.arange(count - self.raw.test_rows), _nothing(), _nothing()
        if evaluates:
            train, test, _ = self._train_and_test(group := self._groups(group_column))
        train = stream(config.seed, "shuffle").permutation(train)[
            : config.samples_per_client or None
        ]
        test = stream(config.seed, "test cap").permutation(test)[: config.test_samples or None]
        return Split(train, test, root=train[:0], group=group)

    def _capped(self, test: Rows, notes: list[str]) -> Rows:
        """Precision depends on the classes' shares, so all of them grow with a rare one."""
        asked = count = self.config.test_samples or len(test)
        for stratum in self.rare:
            places = np.flatnonzero(self.strata[test] == stratum)
            count = max(count, int(places[RARE_IN_TEST:].min(initial=len(test))))
        if count > asked:
            notes.append(
                f"The test set has {count:,} examples and not {asked:,}, so that it holds enough "
                "of a rare class."
            )
        return test[:count]

    @property
    def _keeps_groups(self) -> bool:
        return self.config.split == "groups" and not self.is_standard

    def _groups(self, group_column: str) -> Rows:
        raw = self.raw
        if self._keeps_groups and group_column.lower() != "none":
            return grouping.groups_in(raw, self.strata, group_column, self.config.confirm_groups)
        raw.group_ids(group_column)  # which refuses a column that is not there
        return np.arange(len(raw.labels)) if raw.test_rows else grouping.exact_copies(raw)

    def _train_and_test(self, group: Rows) -> tuple[Rows, Rows, list[str]]:
        rows, test_rows = np.arange(len(group)), self.raw.test_rows
        notes = grouping.grouping_note(group) if self._keeps_groups else []
        if test_rows:
            train, test = rows[:-test_rows], rows[-test_rows:]
            seen = group[test] < len(train)
            told = f"{seen.sum():,} of the {len(test):,} test examples have a relative in training"
            if 2 * seen.sum() <= len(test):
                return (
                    train,
                    test[~seen],
                    [*notes, *[f"{told}, and are left out."] * int(seen.any())],
                )
            notes.append(f"{told}, so all examples are split anew.")
        rng = stream(self.config.seed, "test split")
        is_test = grouping.hold_out(group, self.strata, self.config.test_fraction, rng)
        return rows[~is_test], rows[is_test], notes

    def _without_reference(self, group: Rows, notes: list[str], *parts: Rows) -> list[Rows]:
        """The `parts`, less the rows that are related to those in a file that `reference` names."""
        if (
            self.config.split == "rows"
            or not Path(path := str(self.config.reference)).is_absolute()
        ):
            return list(parts)
        try:
            gone = np.isin(group, group[self._overlap(path)])
        except InputError:  # reading the reference itself says what is wrong
            return list(parts)
        if any(2 * gone[part].sum() > len(part) for part in parts):
            raise InputError(
                f"The reference {path} repeats {gone.sum():,} of the data's {len(gone):,} "
                "examples, or their ids. Give it examples of its own, or hold some back with "
                "reference=auto."
            )
        if gone.any():
            notes.append(f"{gone.sum():,} examples are left out, since the reference repeats them.")
        return [part[~gone[part]] for part in parts]

    def _overlap(self, path: str) -> NDArray[np.bool_]:
        reference = self.read_file(path, "none")
        repeated = grouping.repeated_in(reference, self.raw, self.config.confirm_groups)
        with suppress(InputError):  # the reference need not have the column
            own = self.raw.group_ids(self.config.group_column)
            if own and (theirs := self.read_file(path, own.column).group_ids(own.column)):
                repeated = repeated | (np.isin(own.of_row, theirs.of_row) & (own.of_row != NO_ID))
        return repeated

    def _server_order(self, group: Rows, rows: Rows) -> tuple[Rows, int]:
        """The order in which the server takes rows, and how many at its start are of vouched sites.

        Those sites keep half of their rows.
        """
        rng = stream(self.config.seed, "root set")
        ordered = stratified(rows, self.strata, rng)
        if not self._keeps_groups:
            return ordered, 0
        offered = ordered[self._is_of(self.config.reference_sites, ordered)]
        ordered = grouping.draw_groups(ordered, group)
        if (count := len(offered) // 2) < FEWEST_REFERENCE:
            return ordered, 0
        offered = grouping.draw_groups(stratified(offered, self.strata, rng), group)[:count]
        ordered = np.concatenate([offered, ordered[~np.isin(ordered, offered)]])
        return grouping.keep_together(ordered, group), count

    def _held_by_server(
        self, group: Rows, ordered: Rows, root_size: int, vouched: int
    ) -> tuple[Rows, Rows]:
        """The root rows and the reference rows, from the start of `ordered`."""

        def rounded_up(count: int) -> int:
            return (
                grouping.round_up_to_groups(ordered, group, count) if self._keeps_groups else count
            )

        reference = self.config.reference if isinstance(self.config.reference, int) else 0
        if 0 < vouched < reference:
            raise InputError(
                f"The vouched sites can spare {vouched} examples, which is half of theirs. "
                f"Lower reference from {reference}, or vouch for more sites."
            )
        if self.config.reference == "auto" and len(ordered) // 10 >= FEWEST_REFERENCE:
            reference = min(len(ordered) // 10, MOST_REFERENCE, vouched or MOST_REFERENCE)
            reference *= rounded_up(reference) <= len(ordered) / 2
        wanted = {"the defense's root-samples": root_size, "reference": reference}
        for setting, count in wanted.items():
            if (held := max(count, rounded_up(count))) > len(ordered) / 2:
                raise InputError(
                    f"The server's {held} examples would take over half of the {len(ordered)}. "
                    f"Lower {setting}."
                )
        ordered = self._with_rare(group, ordered, reference, vouched or len(ordered))
        return ordered[: rounded_up(max(wanted.values()))], ordered[:reference]

    def _with_rare(self, group: Rows, ordered: Rows, count: int, offered: int) -> Rows:
        """The same order, but that its first `count` rows end with more of the rare classes.

        In proportion they would hold two or three, from which no second opinion can learn.
        """
        if not (self.rare and count):
            return ordered
        is_small = np.bincount(group)[group[ordered]] <= grouping.LARGE_GROUP
        most, places = min(RARE_IN_REFERENCE, count // (3 * len(self.rare))), list[int]()
        for stratum in self.rare:
            own = np.flatnonzero((self.strata[ordered] == stratum) & is_small)
            places += own[own < offered][: min(most, int(SPARED_SHARE * len(own)))].tolist()
        is_added = np.isin(group[ordered], group[ordered[places]])
        is_added &= is_added.cumsum() <= count // 2
        others, cut = ordered[~is_added], count - is_added.sum()
        cut = np.isin(group[others[:cut]], group[others[cut:]], invert=True).sum()
        moved = np.concatenate([others[:cut], ordered[is_added], others[cut:]])
        return grouping.keep_together(moved, group) if self._keeps_groups else moved

    def _prefer_vouched(self, reference: Rows) -> Rows:
        """A resumed run may vouch for other sites, but must draw no row that clients trained on."""
        if self.config.split == "rows":
            return reference
        reference = reference[~self._is_of(self.config.without, reference)]
        vouched = reference[self._is_of(self.config.vouch, reference)]
        return vouched if len(vouched) >= FEWEST_REFERENCE else reference

    def _cautions(self, reference: Rows) -> list[str]:
        cautions = []
        if not self._is_of(self.config.vouch, reference).all():
            advice = "Start a run that names a site in vouch, or give" if self.raw.sites else "Give"
            cautions.append(
                f"The server's {len(reference):,} reference examples are rows that nobody vouches "
                f"for, so any poison in the data may be in them too. {advice} reference=PATH."
            )
        if self.config.split == "rows":
            cautions.append("With split=rows, one person's rows may be in both training and test.")
        return cautions

    def _is_of(self, names: str, rows: Rows) -> NDArray[np.bool_]:
        if not (sites := self.raw.sites):
            return np.zeros(len(rows), bool)
        return np.isin(sites.numbers[rows], positions_in(names, sites.names))
