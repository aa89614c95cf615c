"""Which settings have any effect on a run."""

from collections.abc import Mapping
from typing import Any

from fedthorn.config.schema import Config, Mark

# The kinds of data that read each key, by `Task.name`. The other keys are for all kinds.
READ_BY = {
    **dict.fromkeys(("drop-columns", "category-columns", "table-schema"), ("tables",)),
    **dict.fromkeys(("image-size", "image-channels", "image-range"), ("images",)),
    **dict.fromkeys(("prompt-column", "response-column", "target-phrase"), ("prompts",)),
    **dict.fromkeys(("array-layout", "array-schema"), ("arrays",)),
    "max-tokens": ("text", "prompts"),
    **dict.fromkeys(
        ("label-column", "target", "target-scale", "class-shares"),
        ("images", "tables", "arrays", "text"),
    ),
}
_OF_THE_MACHINE = Config.keys_marked(Mark.LOCAL) - {"second-opinion"}
# Data that is not a file of the server's is read as it is published, or by each site's settings.
_OF_OWN_FILES = (
    *("encoding", "text-column", "label-column", "labels-as-written", "group-column"),
    *("drop-columns", "category-columns"),
)
_OF_ATTACKERS = ("attack", "malicious-fraction", "poison-rate")
_OF_TRIGGERS = (
    *("trigger", "source-class", "target-class"),
    *("source-label", "target-label", "target-phrase", "target-value"),
)
_OFF_AT_ZERO = ("samples-per-client", "test-samples", "train-layers", "lora", "dropout")


def applicable(settings: Mapping[str, Any], kind: str, *, has_trigger: bool) -> dict[str, Any]:
    """Those of a run on this `kind` of data that shaped its model or its figures."""
    dataset = settings["dataset"]
    at_sites = dataset.startswith("site-")
    is_published = not (at_sites or "/" in dataset or dataset.startswith("hf:"))
    conditions = {
        # A schema comes from the data rather than from the user, and may list its values.
        (*_OF_THE_MACHINE, "table-schema", "array-schema", "save-sketches"): False,
        _OF_OWN_FILES: not (at_sites or is_published),
        ("image-size", "image-channels", "image-range"): not is_published,
        ("partition", "samples-per-client", "test-samples"): not at_sites,
        ("encoding",): kind != "arrays",
        ("text-column",): kind == "text",
        ("class-weight", "labels-as-written"): kind != "prompts" and settings["target"] != "number",
        _OF_ATTACKERS: settings["attack"] != "none",
        _OF_TRIGGERS: has_trigger,
        ("source-class", "target-class"): settings["target"] != "number",
        ("target-value",): settings["target"] == "number",
        ("gate", "on-alarm"): settings["gate"] != "off",
    }
    idle = {key for keys, holds in conditions.items() if not holds for key in keys}
    idle |= {key for key, kinds in READ_BY.items() if kind not in kinds}
    idle |= {key for key in _OFF_AT_ZERO if not settings[key]}
    return {key: value for key, value in settings.items() if key not in idle and value != ""}
