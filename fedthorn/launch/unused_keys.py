"""Refusing a setting that is meant for another kind of data, and so would be ignored."""

from collections.abc import Sequence

from fedthorn.config.applicable import READ_BY
from fedthorn.config.schema import Config
from fedthorn.errors import InputError
from fedthorn.tasks.catalog import kind_of


def check_keys_used(configs: Sequence[Config]) -> None:
    """For new runs only, since stored ones may hold such keys.

    In a comparison of several kinds of data, it is enough that one of them reads the key.
    """
    defaults, kinds = Config().to_dict(), {kind_of(config).name for config in configs}
    changed = {k for c in configs for k, value in c.to_dict().items() if value != defaults[k]}
    for key, readers in READ_BY.items():
        if key in changed and kinds.isdisjoint(readers):
            raise InputError(
                f"{key} is for {' or '.join(readers)}, and this data is "
                f"{' and '.join(sorted(kinds))}. Leave it out."
            )
