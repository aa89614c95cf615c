"""A run's records as TensorBoard scalars."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedthorn.runs.formats import Record


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer: Any = None

    def restart(self, records: Sequence[Record]) -> None:
        """The records are the truth: a resumed run may repeat a round, or be the first to log."""
        for old in self.folder.glob("events.out.tfevents.*"):
            old.unlink()
        for record in records:
            self._write(record)
        self.close()

    def add(self, record: Record) -> None:
        self._write(record)
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def _write(self, record: Record) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        if self._writer is None:  # SummaryWriter would queue the events, and a kill lose them
            self.folder.mkdir(exist_ok=True)
            # Files are named by the second, and one second can see several.
            self._writer = EventsWriter(
                str(self.folder.resolve() / "events"), f".{record['round']}"
            )
        tally = Counter(client["status"] for client in record["clients"])
        tally["excluded"] = tally["rejected"] + tally["invalid"] + tally["no-reply"]
        shown = {key: record[key] for key in record.keys() - {"round", "attackers"}}
        for tag, value in _scalars("", shown | {"clients": tally}):
            event = Event(summary=scalar(tag, value), step=record["round"], wall_time=time.time())
            self._writer.write_event(event)


def _scalars(tag: str, value: object) -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        yield tag, float(value)
    elif isinstance(value, Mapping | list):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _scalars(f"{tag}/{key}" if tag else str(key), inner)
