"""Which code a run folder may make us import. The folder may come from anyone, so it has no say."""

import hashlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from fedthorn.config.schema import Config
from fedthorn.errors import InputError, printable
from fedthorn.tasks.catalog import task_of


def is_own_code(config: Config) -> bool:
    """Whatever is not known to be ours, the Hub's or in torchvision's list."""
    task, name = task_of(config), config.model.partition("(")[0]
    if name.startswith("hf:"):
        return not task.model_name(config.model, config.dataset)
    module, _, factory = name.partition(":")
    if module == "torchvision.models":  # any function at all can be reached through its attributes
        from torchvision.models import list_models

        return factory not in list_models()
    return config.model not in task.models


def remember(config: Config) -> None:
    """This user has asked for this model's code, from this folder."""
    with suppress(OSError):  # then they are asked again
        _note(config).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _note(config).touch()


def allowed_plugin_dir(config: Config, run: Path, how_to_allow: str) -> str:
    """Where the code of a run's model may be looked for. It is "" if the model needs none."""
    if not is_own_code(config):
        return ""
    if not _note(config).is_file():
        name = printable(config.model)
        raise InputError(
            f"The model of {run} is built by the Python code {name}, which a run folder cannot "
            f"ask for. If you have that code and trust it, name it: {how_to_allow.format(name)}."
        )
    return config.plugin_dir


def _note(config: Config) -> Path:
    code = ascii((config.model, config.plugin_dir)).encode()
    return user_cache_path("fedthorn") / "own-models" / hashlib.sha256(code).hexdigest()
