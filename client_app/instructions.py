"""What the server tells a client along with the model."""

from typing import Self

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel

from fedthorn.config.schema import Config
from fedthorn.strategies.stages.forget import Forget

# The action that asks a simulated attacker for its honest reply, and the start of the names under
# which its partners are then given that reply's records.
REHEARSAL = "rehearsal"


class Instructions(BaseModel):
    """`forget` is a defense's step on the client.

    The fields after it are for deployed sites. Simulated clients work them out.
    """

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
        return ConfigRecord({"order": text, "server-round": self.round})

    @classmethod
    def read(cls, content: RecordDict) -> Self:
        return cls.model_validate_json(str(content.config_records["config"]["order"]))
