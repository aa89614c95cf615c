"""The files of one run."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from fedthorn.config.schema import Config
from fedthorn.config.settings import read_toml
from fedthorn.errors import InputError
from fedthorn.runs.files import write_text

FORMAT = 1
# These keys do not change what the finished rounds mean.
FREE_ON_RESUME = frozenset(
    {"rounds", "device", "data-dir", "plugin-dir", "round-timeout", "quorum"}
)

Record = dict[str, Any]


def fresh_path(label: str) -> Path:
    """A new, empty folder under runs/, named by the time."""
    Path("runs").mkdir(exist_ok=True)
    stem = time.strftime(f"{label}-%Y%m%d-%H%M%S")
    try:
        Path("runs", stem).mkdir()
    except FileExistsError:
        return Path(tempfile.mkdtemp(prefix=f"{stem}-", dir="runs"))
    return Path("runs", stem)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.toml"

    @property
    def log_file(self) -> Path:
        return self.path / "flower.log"

    def sketch_file(self, round_: int) -> Path:
        return self.path / "sketches" / f"round-{round_}.safetensors"

    @property
    def holds_run(self) -> bool:
        return (self.path / "summary.json").is_file()

    def config(self) -> Config:
        return Config.checked(read_toml(self.config_file))

    def check_usable(self, config: Config, *, resume: bool, deployed: bool = False) -> None:
        """Refuse to overwrite a run or anyone's files, or to resume with other settings."""
        if not self.holds_run:
            ours = ("config.toml", "rounds.jsonl", "model.safetensors", "report.html")
            if self.path.is_file() or any((self.path / name).exists() for name in ours):
                raise InputError(f"{self.path} holds files that a run would overwrite.")
            return
        if not resume:
            raise InputError(
                f"{self.path} already holds a run. Add --resume to continue it, "
                "or choose another --out."
            )
        before, done = self.config().to_dict(), self.summary()["rounds"]
        if self.summary().get("deployed", deployed) != deployed:
            kind, fix = ("a simulation", "without") if deployed else ("deployed", "with")
            raise InputError(f"The run in {self.path} is {kind}. Resume it {fix} --superlink.")
        for key, value in config.to_dict().items():
            if value != before[key] and key not in FREE_ON_RESUME:
                raise InputError(
                    f"The run in {self.path} has {key}={before[key]}, so it cannot continue "
                    f"with {key}={value}. Choose another --out."
                )
        if config.rounds < done:
            raise InputError(
                f"The run in {self.path} already has {done} rounds, not {config.rounds}."
            )

    def begin(self, config: Config) -> None:
        """A run counts as interrupted until it ends, since a killed process cannot say so."""
        known = self.summary() if self.holds_run else {"format": FORMAT, "rounds": 0}
        known.pop("error", None)
        self.path.mkdir(parents=True, exist_ok=True)
        with self.training():  # a deployed ServerApp can outlive the command that submitted it
            pass
        write_text(self.config_file, tomli_w.dumps(config.to_dict()))
        self.write_summary({"accuracy": None, "attack_success": None} | known, "interrupted")

    def training(self) -> AbstractContextManager[None]:
        return exclusively(self.path, "Flower run", ".training.lock")

    def is_complete(self, config: Config) -> bool:
        summary = self.summary() if self.holds_run else {}
        return summary.get("status") == "completed" and summary["rounds"] == config.rounds

    def summary(self) -> Record:
        path = self.path / "summary.json"
        try:
            summary: Record = json.loads(path.read_text(encoding="utf-8"))
            newer = summary["format"] > FORMAT
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read {path} as a run's summary: {error}") from None
        if newer:
            raise InputError(f"{self.path} was written by a newer fedthorn. Upgrade to open it.")
        return summary

    def write_summary(self, summary: Mapping[str, Any], status: str) -> None:
        text = json.dumps(
            {**summary, "format": FORMAT, "status": status}, indent=2, allow_nan=False
        )
        write_text(self.path / "summary.json", text + "\n")

    def fail(self, reason: str) -> None:
        self.write_summary(self.summary() | {"error": reason}, "failed")

    def records(self) -> list[Record]:
        """Each round's record. A last line that was cut short is left out."""
        path = self.path / "rounds.jsonl"
        *lines, _ = (path.read_bytes() if path.is_file() else b"").split(b"\n")
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def append(self, record: Record) -> None:
        with (self.path / "rounds.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def replace_records(self, records: Sequence[Record]) -> None:
        write_text(self.path / "rounds.jsonl", "".join(json.dumps(r) + "\n" for r in records))


@contextmanager
def exclusively(
    folder: Path, rival: str = "fedthorn command", name: str = ".lock"
) -> Iterator[None]:
    """Hold a folder against other commands. The system frees the lock if this process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / name, timeout=2).acquire()
    except Timeout:
        raise InputError(f"Another {rival} is working in {folder}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    with lock:
        yield
