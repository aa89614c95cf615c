"""Writing a run as it trains, in an order that a kill at any moment cannot spoil."""

import hashlib
import json
import os
import platform
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version

from safetensors.numpy import save_file

import fedthorn
from fedthorn.runs.checkpoints import Checkpoint
from fedthorn.runs.figures import Figures
from fedthorn.runs.files import replacing, write_text
from fedthorn.runs.folder import (
    FROZEN,
    MODEL,
    MODEL_HALVES,
    RECORDS,
    SAMPLES,
    TRAINED,
    RunFolder,
)
from fedthorn.runs.formats import Arrays, Record, contiguous, file_checksum
from fedthorn.runs.history import History
from fedthorn.runs.local_paths import LocalPaths
from fedthorn.runs.migrations import upgraded_record
from fedthorn.runs.records import record_line
from fedthorn.runs.tensorboard import TensorBoard


class RunWriter:
    """Takes a folder that has been begun back to its last sound checkpoint, and on from there.

    Attributes:
        checkpoint: Where to go on from, until `start`. None means from the beginning.
        records: Those of the rounds up to there, also until `start`.
        samples: Triggered inputs for the report. A learned trigger's change as the run goes on.
            Those that are marked "private" are kept under private/.
        frozen: The names of the model's arrays that never change. If they are most of it, they
            are written once, in a file of their own, until this is emptied for the last round.
        facts: What the summary holds beside the figures. Changes are written with the next round.
    """

    def __init__(
        self, folder: RunFolder, *, tensorboard: bool = False, resuming: bool = True
    ) -> None:
        """Unless it is `resuming`, it adds to all the records, and needs no checkpoint."""
        self.folder = folder
        self.checkpoint = folder.last_checkpoint() if resuming else None
        done = self.checkpoint.round if self.checkpoint else 0
        self.records = folder.records(as_written=True)[: done if resuming else None]
        self._figures = Figures(map(upgraded_record, self.records))
        self.facts = folder.summary()
        self.facts["versions"] = dict(_versions())
        self._paths = LocalPaths([self.facts.get("settings", {})], folder.path)
        self.clients_history = History.within(folder.private)
        self._checksums: dict[str, str] = {} if resuming else dict(self.facts["checksums"])
        self.frozen: Collection[str] = ()
        self.samples: Sequence[Record] = ()
        self._stored_samples: Sequence[Record] = self.samples
        self._records_digest = hashlib.sha256(b"".join(map(record_line, self.records)))
        self._board = TensorBoard(folder.path / "tensorboard") if tensorboard else None

    @property
    def rounds(self) -> int:
        """How many are finished."""
        return self._figures.rounds

    def start(self, model: Arrays) -> None:
        """Put the folder in step with the checkpoint, whose whole `model` this is."""
        self.folder.rewind(self.records, self._summary())
        self.clients_history.rewind(self.rounds)
        if self._board:
            self._board.restart(self.records)
        self.checkpoint, self.records = None, []  # they are large, and on disk
        self._publish(model)

    def add(self, record: Record, checkpoint: Checkpoint, model: Arrays) -> None:
        """The round counts once the summary is written. Until then, resuming repeats it."""
        line = record_line(record)
        if b"/" in line:  # a client's error may name a file
            line = record_line(record := self._paths.hidden_within(record))
        for path in self.folder.copies(RECORDS):
            with path.open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        self._figures.add(record)
        self.facts["ended"] = datetime.now(UTC).isoformat(timespec="seconds")
        if self.rounds == 1:
            self.facts["started"] = self.facts["ended"]
        self._records_digest.update(line)
        self.folder.checkpoints.save(checkpoint)
        self._publish(model)
        if self._board:
            self._board.add(record)

    def finish(self) -> None:
        if self._board:
            self._board.close()
        self.mark("completed")

    def mark(self, status: str) -> None:
        self.folder.write_summary(self._summary(), status)

    def _publish(self, model: Arrays) -> None:
        if self.samples and self.samples is not self._stored_samples:
            if private := [sample for sample in self.samples if "private" in sample]:
                write_text(self.folder.private / SAMPLES, json.dumps(private), private=True)
            public = [sample for sample in self.samples if "private" not in sample]
            write_text(self.folder.path / SAMPLES, json.dumps(public))
            self._checksums[SAMPLES] = file_checksum(self.folder.path / SAMPLES)
            self._stored_samples = self.samples
        frozen = {name: array for name, array in model.items() if name in self.frozen}
        trained = {name: array for name, array in model.items() if name not in frozen}
        if _size(frozen) > _size(trained):
            if FROZEN not in self._checksums:
                self._save(FROZEN, frozen)
            self._save(TRAINED, trained)
            self._remove(MODEL)
        else:
            self._save(MODEL, model)
            self._remove(*MODEL_HALVES)
        self.mark("interrupted")

    def _save(self, name: str, arrays: Arrays) -> None:
        with replacing(self.folder.path / name) as scratch:
            save_file(contiguous(arrays), scratch, {"format": "pt"})
            self._checksums[name] = file_checksum(scratch)

    def _remove(self, *names: str) -> None:
        for name in names:
            (self.folder.path / name).unlink(missing_ok=True)
            self._checksums.pop(name, None)

    def _summary(self) -> Record:
        checksums = self._checksums | {RECORDS: self._records_digest.hexdigest()}
        figures = self._figures.to_dict()
        return figures | self.facts | figures | {"checksums": checksums}  # figures come first


def _size(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("flwr", "torch", "numpy")}
    return {"fedthorn": fedthorn.__version__, "python": platform.python_version(), **libraries}
