"""The note in the server's folder that says which run is the latest, and whom it waits for."""

from dataclasses import asdict, dataclass
from typing import Self

from fedthorn.deploy.federation import Federation
from fedthorn.runs.formats import read_json, reading, write_json

_FILE = "activity.json"


@dataclass(frozen=True)
class Activity:
    """`since` is when the server began to wait, in seconds since 1970."""

    folder: str
    flower_run: int
    awaited: list[str]
    since: float

    @classmethod
    def read(cls, federation: Federation) -> Self | None:
        if not (path := federation.server / _FILE).exists():
            return None
        stored = read_json(path, "activity")
        with reading(path):
            return cls(**{key: value for key, value in stored.items() if key != "format"})

    def write(self, federation: Federation) -> None:
        write_json(federation.server / _FILE, "activity", asdict(self))
