"""The files of one run: reading them past any damage, and starting or rewinding them.

summary.json is written last in each round, and says how far the other files count. It holds their
checksums. It and the records have a spare copy, so damage to any one file loses nothing.
"""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tomli_w
from safetensors.numpy import load_file

from fedthorn.config.schema import Config, Mark
from fedthorn.config.settings import read_toml
from fedthorn.errors import InputError, RunError, cause, printable
from fedthorn.runs import migrations
from fedthorn.runs.checkpoints import Checkpoint, Checkpoints
from fedthorn.runs.files import (
    OWNER_ONLY,
    PRIVATE,
    exclusively,
    is_held,
    private_folder,
    remove_scratch_files,
    write_text,
)
from fedthorn.runs.formats import (
    FORMATS,
    Arrays,
    DamagedError,
    Record,
    file_checksum,
    json_text,
    read_json,
    reading,
)
from fedthorn.runs.local_paths import LocalPaths, has_own_data
from fedthorn.runs.model_files import check_model_files
from fedthorn.runs.opinions import (
    OPINION,
    SECOND_OPINION,
    UNCHECKED,
    asked_cost,
    read_opinion,
    without_opinion,
)
from fedthorn.runs.records import FILE_NAME, check_records, read_records, record_line
from fedthorn.runs.site_figures import SITES, lacks_baselines, without_site_figures

SUMMARY, RECORDS, CONFIG = "summary.json", FILE_NAME, "config.toml"
MODEL, SAMPLES, REPORT = "model.safetensors", "triggered.json", "report.html"
# These stand in for MODEL until the last round, if most of it never changes.
MODEL_HALVES = FROZEN, TRAINED = "model-frozen.safetensors", "model-trained.safetensors"
MODEL_FILES, SAVED_MODEL = "model-files", "saved_model"  # a folder, and its entry in the summary
LOG, AUDIT = "flower.log", "audit.json"
UNAUDITED = "unaudited"  # in the summary: why the audit at a run's end could not be made
FREE_ON_RESUME = Config.keys_marked(Mark.FREE_ON_RESUME)
_TRAINING_LOCK = ".training.lock"

# Digests of the user's own files: under the key that names them, and all code under "plugins".
Content = Mapping[str, str]
T = TypeVar("T")

log = logging.getLogger("flwr")


def fresh_path(label: str) -> Path:
    """A new, empty folder under runs/, named by the time."""
    Path("runs").mkdir(exist_ok=True)
    stem = time.strftime(f"{label}-%Y%m%d-%H%M%S")
    for path in (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in count(1)):
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def open_log(folder: Path) -> Path:
    """That of a run or a comparison. It is private, since errors quote paths and examples."""
    path = private_folder(folder) / LOG
    if (folder / LOG).is_file() and not path.exists():
        (folder / LOG).rename(path).chmod(OWNER_ONLY)
    path.touch(OWNER_ONLY)
    return path


def files_of_model(path: Path) -> list[Path]:
    """A weights file itself, or the two that stand in for an unfinished run's."""
    halves = [path.with_name(name) for name in MODEL_HALVES]
    is_split = path.name == MODEL and not path.exists() and any(map(Path.exists, halves))
    return halves if is_split else [path]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / CONFIG

    @property
    def model_files(self) -> Path:
        return self.path / MODEL_FILES

    @property
    def private(self) -> Path:
        """For its owner only: secrets, and whatever tells of single clients or examples."""
        return self.path / PRIVATE

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints", self.private / "checkpoints")

    def sketch_file(self, round_: int) -> Path:
        return migrations.sketch_folder(self.path, self.private) / f"round-{round_}.safetensors"

    def copies(self, name: str) -> tuple[Path, Path]:
        return self.path / name, self.private / f"spare-{name}"

    @property
    def holds_run(self) -> bool:
        with suppress(PermissionError):  # private/ of another user's run
            return any(path.is_file() for path in self.copies(SUMMARY))
        return False

    def summary(self) -> Record:
        return self._first_sound(SUMMARY, _read_summary)

    def summary_version(self) -> object:
        """What changes whenever the summary is written."""
        with suppress(OSError):
            found = (self.path / SUMMARY).stat()
            return found.st_ino, found.st_size, found.st_mtime_ns
        return object()

    def records(self, *, brief: bool = False, as_written: bool = False) -> list[Record]:
        """The record of each round that the summary counts.

        If `brief`, all but the latest `WHOLE_VERDICTS` hold only a client and a status.
        Records that go back into this folder must be `as_written`, so that their checksum holds
        wherever the writing stops.
        """
        read = partial(read_records, self.summary(), brief=brief, as_written=as_written)
        return self._first_sound(RECORDS, read)

    def settings(self) -> Record:
        """What the run was made with. Its config.toml may be edited where resuming allows it."""
        summary = self.summary()
        try:
            return self._read_settings(summary)
        except DamagedError:
            if "settings" not in summary:
                raise
            return _upgrade_settings(summary, summary["settings"])

    def config(self) -> Config:
        if self.summary().get("own_app"):
            raise InputError(f"A strategy in another Flower app wrote {self.path}. Run that app.")
        return Config.checked(self.settings())

    def samples(self, *, private: bool = False) -> list[Record]:
        """A few triggered inputs, each as its "text" or its "png" in base64.

        Of a user's own data, the real ones are `private`, and the others are "made_up".
        """
        if private:
            return _read_samples(self.private / SAMPLES)
        self.check_file(SAMPLES)
        found = _read_samples(self.path / SAMPLES)
        return [] if _are_private(found, self.settings()) else found

    def model(self) -> Arrays:
        """The latest whole model."""
        arrays: dict[str, Any] = {}
        for path in files_of_model(self.path / MODEL):
            with reading(path):
                arrays |= load_file(path)
        return arrays

    def check_file(self, name: str) -> None:
        """Refuse the model or the samples unless they are what the run wrote."""
        summary = self.summary()
        if self.checkpoints.file(summary["rounds"] + 1).exists():
            return  # stopped between this file and the summary of that round
        for path in files_of_model(self.path / name):
            written = summary["checksums"].get(path.name)
            with reading(path):
                if written and written != file_checksum(path):
                    raise DamagedError(path, "its checksum does not match")

    def model_checksums(self) -> list[str]:
        written = self.summary()["checksums"]
        return [written.get(p.name) or file_checksum(p) for p in files_of_model(self.path / MODEL)]

    def opinion(self) -> tuple[Arrays, Record]:
        """The stored second opinion, of a run whose summary has one."""
        with reading(self.path / OPINION):
            return read_opinion(self.path, self.summary(), self.model_checksums())

    def check_model_files(self) -> None:
        if entry := self.summary().get(SAVED_MODEL):
            check_model_files(self.model_files, entry["files"])

    def last_checkpoint(self) -> Checkpoint | None:
        """The latest sound one. None means that the run starts from its beginning."""
        done, faults = len(self._resumable_records()), []
        saved = [number for number in self.checkpoints.rounds() if number < done]
        for number in [done, *reversed(saved)] if done else []:
            try:
                return self._read_checkpoint(number)
            except DamagedError as error:
                faults.append(str(error))
        if done > 1:
            raise InputError(f"{' '.join(faults)} No sound checkpoint is left. Start a new run.")
        return None

    def damage(self, *, checkpoints: bool = True) -> list[DamagedError]:
        """Every file that is not as the run left it."""
        summary = self.summary()
        # private/ may be closed to this user, or left out of a copy that was handed on.
        has_private = os.access(self.private, os.X_OK)
        copies = 2 if has_private else 1
        checks: list[Callable[[], object]] = [
            *(partial(_read_summary, path) for path in self.copies(SUMMARY)[:copies]),
            *(partial(check_records, summary, path) for path in self.copies(RECORDS)[:copies]),
            partial(self._read_settings, summary),
            self.samples,
            partial(self._check_model, summary),
            self.check_model_files,
        ]
        if summary.get(SECOND_OPINION):
            checks.append(self.opinion)
        if checkpoints and summary["rounds"] and (has_private or "settings" not in summary):
            kept = {summary["rounds"], *self.checkpoints.rounds()}
            counted = sorted(number for number in kept if number <= summary["rounds"])
            checks += [partial(self._read_checkpoint, number) for number in counted]
        found = []
        for check in checks:
            try:
                check()
            except DamagedError as error:
                found.append(error)
        return found

    def is_complete(self, config: Config) -> bool:
        """Whether there is nothing to train, and nothing that resuming would mend."""
        summary = self.summary() if self.holds_run else {}
        if summary.get("status") != "completed" or summary["rounds"] != config.rounds:
            return False
        if asked_cost(summary) != config.second_opinion or summary.get(UNCHECKED, {}).get("failed"):
            return False
        if config.site_baselines and lacks_baselines(summary):
            return False
        return not (self.checkpoints.rounds() and self.damage(checkpoints=False))

    def check_links(self) -> None:
        """In a folder that was handed over, one could make us copy or overwrite any file."""
        ours = [SUMMARY, RECORDS, CONFIG, MODEL, *MODEL_HALVES, SAMPLES, MODEL_FILES, OPINION, LOG]
        ours += (AUDIT, PRIVATE, "checkpoints", "sketches", "tensorboard")
        inside = self.path.resolve()
        for part in (self.path / name for name in ours):
            for path in (part, *part.rglob("*")):
                if os.path.islink(path) and not Path(os.path.realpath(path)).is_relative_to(inside):  # noqa: PTH114
                    raise InputError(
                        f"{printable(path, 500)} is a link that leads out of its folder. "
                        "Put the file itself there."
                    )

    def check_unused(self) -> None:
        if self.checkpoints.rounds():
            raise DamagedError(self.path / SUMMARY, "it is missing", "Start a new run elsewhere.")
        ours = (CONFIG, RECORDS, MODEL, *MODEL_HALVES, MODEL_FILES, OPINION, REPORT, SAMPLES)
        if self.path.is_file() or any((self.path / name).exists() for name in ours):
            raise InputError(f"{self.path} holds files that a run would overwrite.")

    def begin(self, config: Config, content: Content | None = None) -> None:
        self.begin_with(config.to_dict(), {"content": content} if content else {})

    def begin_with(self, settings: Record, facts: Record) -> None:
        """A run counts as interrupted until it ends, since a killed process cannot say so."""
        self.check_links()
        # A deployed ServerApp can outlive the command that submitted it.
        with exclusively(self.path, "Flower run", _TRAINING_LOCK):
            for folder in (self.path, self.checkpoints.public, *self.private.glob("**/")):
                remove_scratch_files(folder)
        known: Record = {"rounds": 0, "accuracy": None, "attack_success": None, "checksums": {}}
        known |= {"first_format": FORMATS["run"], "content": {}}
        records = []
        if self.holds_run:
            for error in self.damage():
                log.warning("%s The run goes on from what is sound.", error)
            known, records = self.summary(), self._resumable_records()
            known.pop("error", None)
        self.restart(settings, records, known | facts)

    def restart(self, settings: Record, records: Sequence[Record], summary: Record) -> None:
        private_folder(self.path)
        with suppress(DamagedError):
            if _are_private(_read_samples(self.path / SAMPLES), settings):
                (self.path / SAMPLES).replace(self.private / SAMPLES).chmod(OWNER_ONLY)
                checksums = {k: v for k, v in summary["checksums"].items() if k != SAMPLES}
                summary = summary | {"checksums": checksums}
        self.rewind(records, summary | {"settings": settings})
        write_text(self.config_file, tomli_w.dumps(settings))

    def rewind(self, records: Sequence[Record], summary: Record) -> None:
        """Count only the first rounds, given by their records, and mend both copies of those.

        The model may change from here on, so its second opinion and its sites' figures go.
        """
        text = b"".join(map(record_line, records))
        checksums = summary["checksums"] | {RECORDS: hashlib.sha256(text).hexdigest()}
        summary = without_site_figures(without_opinion(summary))
        summary.pop(UNAUDITED, None)
        self.write_summary(
            summary | {"rounds": len(records), "checksums": checksums}, "interrupted"
        )
        (self.path / OPINION).unlink(missing_ok=True)
        for path in self.copies(RECORDS):
            write_text(path, text.decode(), private=path.parent == self.private)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Hold the folder while a loop writes to it, and record the error that ends it."""
        with exclusively(self.path, "Flower run", _TRAINING_LOCK):
            try:
                yield
            except Exception as error:
                self.fail(str(error) if isinstance(error, InputError | RunError) else cause(error))
                raise

    @property
    def is_training(self) -> bool:
        """Whether a loop is writing here, so that the files may change between two reads."""
        return is_held(self.path, _TRAINING_LOCK)

    def write_summary(self, summary: Record, status: str) -> None:
        keys = ("error", "data_notes", UNCHECKED, UNAUDITED, SITES)
        texts: Record = {key: summary[key] for key in keys if summary.get(key)}
        if texts:
            texts = LocalPaths([summary.get("settings", {})], self.path).hidden_within(texts)
        text = json_text("run", summary | texts | {"status": status})
        for path in reversed(self.copies(SUMMARY)):
            write_text(path, text, private=path.parent == self.private)

    def fail(self, reason: str) -> None:
        self.write_summary(self.summary() | {"error": reason}, "failed")

    def _first_sound(self, name: str, read: Callable[[Path], T]) -> T:
        main, spare = self.copies(name)
        try:
            return read(main)
        except DamagedError:
            with suppress(InputError):
                return read(spare)
            raise

    def _resumable_records(self) -> list[Record]:
        """Where there is no spare copy, the checkpoint before the last makes up for one record."""
        try:
            return self.records(as_written=True)
        except DamagedError:
            summary = self.summary()
            with suppress(DamagedError):
                fewer = summary | {"rounds": summary["rounds"] - 1}
                return read_records(fewer, self.path / RECORDS)
            raise

    def _read_settings(self, summary: Record) -> Record:
        try:
            written = read_toml(self.config_file)
        except InputError:
            raise DamagedError(self.config_file, "it is missing, or is not TOML") from None
        made: Record = summary.get("settings", {})
        if not (made.keys() <= written.keys() if made else migrations.is_stored(written)):
            raise DamagedError(self.config_file, "settings are missing from it")
        for key in made:
            if written[key] != made[key] and key not in {*FREE_ON_RESUME, *summary["content"]}:
                problem = f"it has {key}={printable(written[key])}, but the run was made with "
                raise DamagedError(self.config_file, f"{problem}{printable(made[key])}")
        return _upgrade_settings(summary, written)

    def _check_model(self, summary: Record) -> None:
        if files_of_model(self.path / MODEL)[0].name in summary["checksums"]:
            self.check_file(MODEL)
        elif summary["rounds"] and "rollback" not in summary:  # which leaves it to the next start
            self.model()

    def _read_checkpoint(self, number: int) -> Checkpoint:
        checkpoint = self.checkpoints.load(number)
        if checkpoint.format != 1:
            return checkpoint
        # With no checksum, the published model is all that can confirm the last checkpoint.
        published: Arrays = {}
        if number == self.summary()["rounds"] == self.checkpoints.rounds()[-1]:
            with suppress(DamagedError):
                published = self.model()
        model = checkpoint.parts["model"]
        if not all(np.array_equal(model[k], published[k]) for k in model.keys() & published.keys()):
            problem = f"it disagrees with {MODEL}, unless that is the damaged one"
            raise DamagedError(self.checkpoints.file(number), problem)
        return checkpoint


def _read_summary(path: Path) -> Record:
    summary = migrations.upgraded_summary(read_json(path, "run"))
    if not {"rounds", "status"} <= summary.keys():
        raise DamagedError(path, "it is not a run's summary")
    return summary


def _read_samples(path: Path) -> list[Record]:
    with reading(path):
        return list(map(dict, json.loads(path.read_bytes()))) if os.path.isfile(path) else []  # noqa: PTH113


def _are_private(samples: Sequence[Record], settings: Record) -> bool:
    return has_own_data(settings) and not all("made_up" in sample for sample in samples)


def _upgrade_settings(summary: Record, settings: Mapping[str, Any]) -> Record:
    return dict(settings) if summary.get("own_app") else migrations.stored_settings(settings)
