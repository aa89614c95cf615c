"""The key `init`: the earlier run or weights file that a run starts from. Quick to import."""

import warnings
from collections.abc import Mapping, Sequence

from fedthorn.config.schema import Config, Mark
from fedthorn.data.targets import labels
from fedthorn.errors import InputError, printable
from fedthorn.inference.saved_model import SavedModel
from fedthorn.inference.withholding import without_people
from fedthorn.models.init_file import weights_file
from fedthorn.runs.allowed import check_fetched
from fedthorn.runs.folder import MODEL, RunFolder
from fedthorn.tasks.catalog import task_of


def inherited(config: Config, given: Mapping[str, object]) -> dict[str, object]:
    """The earlier run's model, as the default of this one's."""
    if not (earlier := _earlier_run(config.init)):
        return {}
    theirs, ours = task_of(earlier.config), task_of(config)
    if theirs.name != ours.name:
        raise InputError(
            f"init={config.init} was trained on {theirs.name}, and this run is on {ours.name}."
        )
    if (asked := str(given.get("target", ""))) and ours.target.name != theirs.target.name:
        raise InputError(
            f"init={config.init} was trained with target={theirs.target.name}, and this run has "
            f"target={asked}."
        )
    earlier, withheld = without_people(earlier)
    if withheld and "table-schema" not in given:
        warnings.warn(
            f"init={config.init} is from a release that stored values that may be people's. This "
            f"run leaves out those of the column(s) {printable(', '.join(withheld), 600)}.",
            stacklevel=2,
        )
    settings = earlier.config.to_dict()
    defaults = {key: settings[key] for key in Config.keys_marked(Mark.MODEL)}
    defaults |= theirs.reader.settings_for_shape(earlier.shape)
    if "model" not in given:
        check_fetched(defaults, earlier.folder.path)
        defaults["plugin-dir"] = earlier.trusted_plugin_dir("model={}")
    return {key: value for key, value in defaults.items() if key not in given and value != ""}


def check_classes(config: Config, classes: Sequence[str]) -> None:
    """Equal shapes would hide that each output means something else."""
    if not (earlier := _earlier_run(config.init)):
        return
    before = list(map(labels.tidy, earlier.classes))
    places = list(map(labels.among(before, classes).get, before))
    if before != list(map(labels.tidy, classes)) and places != list(range(len(classes))):
        theirs, ours = (printable(", ".join(names), 300) for names in (earlier.classes, classes))
        raise InputError(
            f"init={config.init} was trained on the classes {theirs}, and this run has {ours}. "
            "They must be the same, in the same order."
        )


def _earlier_run(init: str) -> SavedModel | None:
    """Of a run in another Flower app, only the weights are known."""
    if not init:
        return None
    file = weights_file(init)
    folder = RunFolder(file.parent)
    if file.name != MODEL or not folder.holds_run:
        return None
    if folder.summary().get("own_app"):
        folder.check_file(MODEL)
        return None
    return SavedModel.open(folder.path)
