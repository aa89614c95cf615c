"""What a deployed site decides for itself. The server's run config cannot change any of it."""

from typing import Annotated

from pydantic import BeforeValidator

from fedthorn.config.schema import (
    Device,
    Encoding,
    Mark,
    Proportion,
    Settings,
    TargetName,
    TargetValue,
)
from fedthorn.config.specs import split_outside_parentheses


def _listed(given: object) -> object:
    return [*filter(None, split_outside_parentheses(given))] if isinstance(given, str) else given


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Site(Settings):
    """Without `data`, a site trains on a share of the run's standard dataset."""

    data: Annotated[str, Mark.PATH] = ""
    data_dir: Annotated[str, Mark.PATH] = ""
    encoding: Encoding = "utf-8-sig"
    text_column: str = "text"
    label_column: Annotated[str, Mark.LIST] = "label"
    target: TargetName = "auto"
    prompt_column: str = ""
    response_column: str = ""
    drop_columns: str = ""
    category_columns: str = ""
    labels_as_written: bool = False
    group_column: str = "auto"
    device: Device = "auto"
    plugin_dir: Annotated[str, Mark.PATH] = ""
    attack: str = "none"
    trigger: str = "auto"
    poison_rate: Proportion = 0.5
    source_class: str | None = None
    target_class: str | None = None
    target_value: TargetValue | None = None


class DeployedSite(Site):
    """With what the site lets a server do, and where it logs that. No app is given these."""

    plugins: Names = ()
    downloads: Names = ()
    server_app: bool = False
    log_dir: Annotated[str, Mark.PATH] = ""
