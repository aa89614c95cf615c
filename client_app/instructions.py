"""What the server tells a client along with the model."""

from typing import Self

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict

from fedthorn import __version__
from fedthorn.config.schema import Config
from fedthorn.strategies.stages.forget import Forget

# The action that asks a simulated attacker for its honest reply, and the start of the names under
# which its partners are then given that reply's records.
REHEARSAL = "rehearsal"
# The kinds of message that ask a site, after the last round, for its own figures: of the federated
# model, and also of one that it trains alone.
OWN_FIGURES, BASELINE = "evaluate.own", "evaluate.baseline"
# The kind that asks roughly how common each class is, where the server has no data to count.
SHARES = "query.shares"
# A site answers only a server of its own version. Raise the protocol's number with any change to
# what a message holds or means.
VERSION = f"{__version__} (protocol 2)"
# The code of the error with which a site declines a request. Flower's own codes are far lower.
REFUSED = 403
# The record by which a site tells that it ran the server's bundle, and not its own fedthorn.
RAN_BUNDLE = "ran-bundle"


def question(config: Config) -> RecordDict:
    """What asks a site to describe its data."""
    asked = {"drop-columns": list(config.dropped_columns()), "target": config.target}
    return RecordDict({"config": ConfigRecord({"version": VERSION, **asked})})


def allowed_seconds(config: Config, kind: str) -> float:
    """For a reply. To train alone, a client does the work of all rounds at once."""
    return config.round_timeout * (config.rounds if kind == BASELINE else 1)


class Instructions(BaseModel):
    """`forget` is a defense's step on the client.

    The fields after it are for deployed sites. Simulated clients work them out.
    """

    model_config = ConfigDict(extra="forbid")

    config: Config
    round: int
    forget: Forget | None = None
    classes: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    share: int = 0
    root_size: int = 0
    sites_evaluate: bool = False

    def record(self) -> ConfigRecord:
        text = self.model_dump_json(by_alias=True)
        return ConfigRecord({"version": VERSION, "order": text, "server-round": self.round})

    @classmethod
    def read(cls, content: RecordDict) -> Self:
        return cls.model_validate_json(str(content.config_records["config"]["order"]))
