"""What a deployed site decides for itself. The server's run config cannot change any of it."""

from fedthorn.config.schema import Device, Proportion, Settings
from fedthorn.config.specs import CountOrZero


class Site(Settings):
    """Without `data`, a site trains on a share of the run's standard dataset."""

    data: str = ""
    data_dir: str = ""
    text_column: str = "text"
    label_column: str = "label"
    device: Device = "auto"
    plugin_dir: str = ""
    attack: str = "none"
    poison_rate: Proportion = 0.5
    source_class: CountOrZero | None = None
    target_class: CountOrZero | None = None
