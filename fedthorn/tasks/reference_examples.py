"""The examples that a run's server holds, as the key `reference` names them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data.examples import Examples, Rows, Shape
from fedthorn.data.groups import grouping
from fedthorn.errors import InputError, UnusableDataError
from fedthorn.tasks.catalog import is_path, task_of
from fedthorn.tasks.federated_data import Data, column_settings, load_file, root_set_size
from fedthorn.tasks.site_data import prepare_site


@dataclass(frozen=True, eq=False)
class TrustedExamples:
    """
    Attributes:
        is_trusted: Whether someone vouches for them. Rows of a pooled file may hold poison.
        groups: Rows with one value here, such as a patient's, are related.
        unseen: Whether the federated model never trained on them, for all or for each.
        held_out: Further examples, on which neither model trained.
    """

    examples: Examples
    is_trusted: bool = True
    groups: Rows | None = None
    unseen: bool | NDArray[np.bool_] = False
    held_out: Examples | None = None


def reference_examples(config: Config, data: Data) -> Examples | None:
    path = str(config.reference)
    if not is_path(path):
        return data.reference if len(data.rows.reference) else None
    shape = data.everything.inputs.shape[1:]
    examples = examples_at(path, data.config, data.classes, shape, column_settings(config))
    if len(examples) < 2:
        raise InputError(f"The reference {path} needs at least two examples. A few hundred do.")
    return examples


def trusted_examples(config: Config, data: Data, *, is_trusted: bool) -> TrustedExamples | None:
    """The reference, with what is known of it.

    No client holds these rows, and forgetting reads no labels. So the model is fitted only to
    those that are also a defense's root set, or that the run in `init` may have trained on.
    """
    if not (examples := reference_examples(config, data)):
        return None
    if is_path(path := str(config.reference)):
        shape = examples.inputs.shape[1:]
        groups = groups_at(path, data.config, shape, column_settings(config))
        return TrustedExamples(examples, is_trusted, groups, unseen=True)
    rows = data.ordinary(data.rows.reference)
    unseen = ~np.isin(rows, data.rows.root[: root_set_size(config)]) & (not config.init)
    return TrustedExamples(examples, is_trusted, data.rows.group[rows], unseen)


def groups_at(path: str, config: Config, shape: Shape, columns: Mapping[str, object]) -> Rows:
    """Of the `examples_at` that path, which need not have the run's `group-column`."""

    def by(group_column: str) -> Rows:
        raw = load_file(config, shape, columns, path, group_column)
        if group_column.lower() == "none":
            return grouping.exact_copies(raw)
        strata = task_of(config).target.strata(raw.labels)
        return grouping.groups_in(raw, strata, group_column, config.confirm_groups)

    with suppress(InputError):
        return by(config.group_column)
    return by("auto")


def examples_at(
    path: str, config: Config, classes: Sequence[str], shape: Shape, columns: Mapping[str, object]
) -> Examples:
    site = Site.checked({"data": path, **columns, "group-column": "none"})
    try:
        return prepare_site(config, site, classes, shape, evaluates=False).everything
    except UnusableDataError as error:
        raise InputError(
            f"The reference {path} must be data of the run's own kind and classes ({error})."
        ) from None
