"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[CONFIG.toml] [key=value ...]", show_default=False)
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new folder under runs/.")]
