"""Refusing a setting that is meant for another kind of data, and so would be ignored."""

from collections.abc import Sequence

from fedthorn.config.schema import Config
from fedthorn.errors import InputError
from fedthorn.tasks.catalog import kind_of

# The kinds of data that read each key, by `Task.name`. The other keys are for all kinds.
_READ_BY = {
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


def check_keys_used(configs: Sequence[Config]) -> None:
    """For new runs only, since stored ones may hold such keys.

    In a comparison of several kinds of data, it is enough that one of them reads the key.
    """
    defaults, kinds = Config().to_dict(), {kind_of(config).name for config in configs}
    changed = {k for c in configs for k, value in c.to_dict().items() if value != defaults[k]}
    for key, readers in _READ_BY.items():
        if key in changed and kinds.isdisjoint(readers):
            raise InputError(
                f"{key} is for {' or '.join(readers)}, and this data is "
                f"{' and '.join(sorted(kinds))}. Leave it out."
            )
