"""Settings that name clients: `vouch=clinic+lab` and `sizes=clinic:9000+lab:300`."""

import re

from fedthorn.errors import InputError, printable


def names_in(text: str) -> list[str]:
    """`compare` takes commas to part runs, so a plus sign does as well."""
    return [name for name in re.split(r"[+,\s]+", text) if name]


def sizes_in(text: str) -> dict[str, int]:
    sizes = {}
    for entry in names_in(re.sub(r"\s*:\s*", ":", text)):
        name, _, size = entry.rpartition(":")
        if not (name and size.isdecimal() and len(size) < 16 and int(size)) or name in sizes:
            raise InputError(
                f"Cannot read '{printable(entry)}' in sizes. Give each client once, with its "
                "number of examples, as in sizes=clinic:9000+lab:300."
            )
        sizes[name] = int(size)
    return sizes
