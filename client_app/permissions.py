"""What a site does for a server: only what is listed here, or in the site's own settings."""

import logging
from shlex import quote

from flwr.app import ConfigRecord, Context, Message, MessageType
from pydantic import ValidationError

from fedthorn.client_app.app import app
from fedthorn.client_app.instructions import (
    BASELINE,
    OWN_FIGURES,
    REFUSED,
    SHARES,
    VERSION,
    Instructions,
)
from fedthorn.config.schema import Config, Mark
from fedthorn.config.site import DeployedSite
from fedthorn.config.specs import canonical
from fedthorn.errors import InputError, printable
from fedthorn.launch.flower_internals import error_reply
from fedthorn.runs.allowed import code_in, is_torchvisions
from fedthorn.tasks.arrays.task import Arrays
from fedthorn.tasks.catalog import AT_SITES, DATASETS, MODELS, kind_of
from fedthorn.tasks.images.task import Images
from fedthorn.tasks.tables.task import Tables

_OUR_APP = "fedthorn/fedthorn"
_KINDS = (MessageType.QUERY, MessageType.TRAIN, MessageType.EVALUATE, OWN_FIGURES, BASELINE, SHARES)
_RECORDS = {"config", "arrays", "start"}
_WITHOUT_DOWNLOAD = {
    "dataset": {*AT_SITES, "digits", *Tables.datasets},
    "model": {*Images.models, *Tables.models, *Arrays.models},
}
# The keys whose text names no code, file or download. A new one is refused until it is listed.
_PLAIN_TEXT = {
    *("encoding", "text-column", "label-column", "prompt-column", "response-column"),
    *("drop-columns", "category-columns", "group-column", "table-schema", "image-range"),
    *("array-layout", "array-schema"),
    *("split", "optimizer", "precision", "target", "target-scale"),
    *("class-weight", "class-shares"),
    *("source-class", "source-label", "target-label", "target-value", "target-phrase"),
}

log = logging.getLogger("flwr")


def answer(message: Message, context: Context, site: DeployedSite, app_name: str) -> Message:
    """The reply of the installed ClientApp, or a refusal. `app_name` is that of the server's."""
    try:
        _check_request(message, site, app_name)
    except InputError as refusal:
        log.warning("This site refused the server: %s", refusal)
        return error_reply(message, REFUSED, str(refusal))
    return app(message, context)


def _check_request(message: Message, site: DeployedSite, app_name: str) -> None:
    if app_name != _OUR_APP:
        raise InputError(
            f"the site runs only its installed fedthorn, and not the app {_shown(app_name)}. "
            "The site's setting server-app=true would allow it"
        )
    _check_version(message.content.config_records.get("config", ConfigRecord()).get("version"))
    if (kind := message.metadata.message_type) not in _KINDS:
        raise _never(f"a message of the kind {_shown(kind)}")
    for name in message.content.keys() - _RECORDS:
        raise _never(f"the record {_shown(name)}")
    if kind == MessageType.QUERY:
        return
    try:
        config = Instructions.read(message.content).config
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"the site's fedthorn cannot read the server's entry {_shown(where)}. "
            "Install the same release on both"
        ) from None
    except KeyError:
        raise _never("a message without instructions") from None
    _check_settings(config, site)


def _check_version(version: object) -> None:
    if version != VERSION:
        theirs = "an earlier release" if version is None else _shown(version)
        raise InputError(
            f"the site has fedthorn {VERSION}, and the server {theirs}. Install the same release "
            "on both, or let the site run the server's code with its setting server-app=true"
        )


def _check_settings(config: Config, site: DeployedSite) -> None:
    settings, defaults = config.to_dict(), Config().to_dict()
    private = Config.keys_marked(Mark.PRIVATE)
    decided = {*_PLAIN_TEXT, *_WITHOUT_DOWNLOAD, *Config.keys_marked(Mark.SPEC)}
    for key, value in settings.items():
        is_open = key not in private and (key in decided or not isinstance(value, str))
        if value != defaults[key] and not is_open:
            raise _never(f"the setting {key}={_shown(value)}")
    # With its options, since a plugin may take a path or anything else for one.
    code = dict(code_in(settings))
    for key, value in code.items():
        if canonical(value) not in map(canonical, site.plugins):
            raise _unless_named(f"the run's {key} is Python code", "plugins", value)
    # Beside a site's own data, a standard dataset only says which kind that must be.
    if not (site.data and config.dataset in DATASETS):
        _check_download("dataset", config.dataset, site)
    if "model" not in code and not is_torchvisions(config.model):
        _check_download("model", config.model, site)
    # Or a model of images would be looked up on the Hub as one of text.
    if not kind_of(config).model_name(config.model, config.dataset):
        raise _never(f"the model {_shown(config.model)} for {kind_of(config).name}")


def _check_download(key: str, name: str, site: DeployedSite) -> None:
    if name in _WITHOUT_DOWNLOAD[key]:
        return
    if not (name in DATASETS | MODELS or name.startswith(("hf:", "torchvision.models:"))):
        raise _never(f"the {key} {_shown(name)}")
    if name not in site.downloads:
        raise _unless_named(f"the run's {key} comes from outside fedthorn", "downloads", name)


def _unless_named(why: str, setting: str, value: str) -> InputError:
    return InputError(f"{why}. The site's setting {setting}={_shown(value)} would allow it")


def _never(what: str) -> InputError:
    return InputError(
        f"the site's fedthorn does not take {what} from a server. "
        "Only a server's own code could, under the site's setting server-app=true"
    )


def _shown(value: object) -> str:
    """An operator may paste it into a command."""
    return quote(printable(value, 120))
