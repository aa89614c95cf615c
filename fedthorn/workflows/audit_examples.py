"""The clean examples with which a run of `fedthorn run` is audited and repaired."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.specs import is_plugin
from fedthorn.data.examples import Examples, Rows
from fedthorn.data.groups import grouping, near_duplicates
from fedthorn.data.lazy_array import taken
from fedthorn.data.splitting import stratified
from fedthorn.data.targets.choices import Choices
from fedthorn.data.targets.labels import tidy
from fedthorn.errors import InputError, printable
from fedthorn.inference.predictor import Predictor
from fedthorn.launch.fingerprints import check_unchanged
from fedthorn.runs.allowed import check_fetched
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks.catalog import AT_SITES, default_data_dir, is_path
from fedthorn.tasks.federated_data import Data, column_settings, prepare, prepare_test_set
from fedthorn.tasks.reference_examples import examples_at, groups_at

MOST_EXAMPLES = 1000
# The data is prepared as for a run without an attack, so that no audit can learn of one.
_BLIND = {"attack": "none", "trigger": "auto", "defense": "fedavg", "on-alarm": "exclude"}


def server_data(run: Predictor) -> Data | None:
    """The test set and the reference examples, as the run's server held them."""
    folder = run.saved.folder
    if (dataset := folder.config().dataset) in AT_SITES:
        return None
    check_fetched({"dataset": dataset}, folder.path)
    check_unchanged(folder, "dataset")
    settings = allowed_config(run, run.saved.config).to_dict() | _BLIND | {"dataset": dataset}
    if is_plugin(settings["partition"].partition("(")[0]):
        settings["partition"] = "iid"
    is_test_set = folder.summary().get("deployed") and is_path(dataset)
    data = (prepare_test_set if is_test_set else prepare)(Config.checked(settings))
    # No digest shows a change of a dataset on the Hub, or of a run of the first release.
    if not is_test_set and [*map(tidy, data.classes)] != [*map(tidy, run.saved.classes)]:
        raise InputError(f"The classes of {printable(dataset, 500)} changed after the run.")
    return data


def allowed_config(run: Predictor, config: Config) -> Config:
    """The run's settings, with only the code and the folders that the user has chosen."""
    built = run.task.config
    source = built if run.saved.needs_own_code else run.saved.config
    own = {"model": source.model, "plugin_dir": built.plugin_dir}
    if not os.path.isdir(config.data_dir):  # noqa: PTH112
        own["data_dir"] = str(default_data_dir())
    return config.model_copy(update=own)


def clean_examples(run: Predictor, given: Mapping[str, str]) -> tuple[Examples, Examples | None]:
    """Those that are `given`, or the run's own. Beside them, what is left of its test set.

    A run without reference examples gives up to half of its test set.
    """
    path = given.get("reference", "")
    if not path and is_path(own := str(run.task.config.reference)):
        check_unchanged(run.saved.folder, "reference")
        path = own
    if path:
        return split(run, given_examples(run, path, given), MOST_EXAMPLES)[0], None
    advice = "Give a few hundred clean, labelled examples as reference=PATH."
    try:
        data = server_data(run)
    except InputError as error:
        raise InputError(f"{error} {advice}") from error
    if data is None:
        raise InputError(f"This run's server held no data. {advice}")
    if len(data.rows.reference):
        return split(run, _at(data, data.rows.reference), MOST_EXAMPLES)[0], data.test
    return split(run, _at(data, data.rows.test), min(500, len(data.test) // 2))


def given_examples(run: Predictor, path: str, given: Mapping[str, str]) -> Examples:
    """The labelled examples at a path, read with the column settings among those `given`."""
    config, path = run.task.config, str(Path(path).expanduser().resolve())
    columns = {key: given.get(key, value) for key, value in column_settings(config).items()}
    examples = examples_at(path, config, run.saved.classes, run.saved.shape, columns)
    return Related.of(examples, groups_at(path, config, run.saved.shape, columns))


@dataclass(frozen=True, eq=False)
class Related(Examples):
    """Examples that know their `group`."""

    group: Rows

    @classmethod
    def of(cls, examples: Examples, group: Rows) -> Examples:
        group = near_duplicates.firsts(group)
        has_relatives = (group != np.arange(len(group))).any()
        return cls(examples.inputs, examples.labels, group) if has_relatives else examples

    def take(self, rows: Rows) -> Self:
        inputs, group = taken(self.inputs, rows), near_duplicates.firsts(self.group[rows])
        return type(self)(inputs, self.labels[rows], group)


def split(run: Predictor, examples: Examples, count: int) -> tuple[Examples, Examples]:
    """So many examples, with the classes in proportion, and the rest but for their relatives."""
    strata = run.task.target.strata(examples.labels)
    rows, rest = stratified(np.arange(len(examples)), strata, stream(0, "audit")), count
    if isinstance(examples, Related):
        rows = grouping.keep_together(rows, examples.group)
        rest = grouping.round_up_to_groups(rows, examples.group, count)
    return examples.take(np.sort(rows[:count])), examples.take(np.sort(rows[rest:]))


def held_out_half(examples: Examples, choices: Choices) -> NDArray[np.bool_] | None:
    """Half of the examples, with no relative in the other half. None if none are related."""
    if isinstance(examples, Related):
        return grouping.second_half(examples.group, choices.strata)
    return None


def _at(data: Data, rows: Rows) -> Examples:
    return Related.of(data.everything.take(rows), data.rows.group[rows])
