"""Flower's SuperLink and SuperExec as we run them. This rests on Flower's internals throughout."""

import sys
from pathlib import Path

TOKEN_FILE = "control.token"


def command(module: str, *arguments: object) -> list[str | Path]:
    """What starts `link` or `executor`."""
    return [sys.executable, "-P", "-m", f"{__name__}.{module}", *map(str, arguments)]
