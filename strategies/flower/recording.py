"""The run folder of a user's own Flower app, with whatever metrics that app has."""

import logging
import math
import re
import time
from collections.abc import Mapping
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fedthorn.errors import InputError, printable
from fedthorn.runs.checkpoints import Checkpoint
from fedthorn.runs.folder import RunFolder, fresh_path
from fedthorn.runs.formats import Arrays, Record
from fedthorn.runs.recorder import Recorder
from fedthorn.strategies.core.verdicts import RoundReport

Metrics = Mapping[str, Any] | None

_ACCURACY = re.compile(r"((eval|test|val|central(ized)?)[-_])?acc(uracy)?", re.IGNORECASE)

log = logging.getLogger("flwr")


class AppRecorder(Recorder):
    _since: float

    @classmethod
    def open(
        cls,
        out: str | PathLike[str] | None,
        settings: Mapping[str, str],
        *,
        resume: bool,
        tensorboard: bool,
    ) -> Self:
        """`settings` describe the strategy, and must be the same when the run is resumed."""
        folder = RunFolder(Path(out or fresh_path("run")).expanduser().resolve())
        if folder.holds_run:
            _check_resumable(folder, settings, resume)
        else:
            folder.check_unused()
        folder.begin_with(dict(settings), {"own_app": True})
        log.info("fedthorn: writing to %s", folder.path)
        recorder = cls(folder, tensorboard=tensorboard)
        recorder._since = time.perf_counter()
        return recorder

    def record(
        self,
        report: RoundReport,
        model: Arrays,
        snapshot: Mapping[str, Arrays],
        *,
        train: Metrics = None,
        evaluate: Metrics = None,
        server: Metrics = None,
    ) -> None:
        """A round of someone else's loop. Without a `snapshot`, the run cannot be resumed."""
        started, self._since = self._since, time.perf_counter()
        record = report.to_dict() | metric_fields(train, evaluate, server)
        self.facts["resumable"] = bool(snapshot)
        checkpoint = Checkpoint(report.round, {"model": model, **snapshot})
        self.add(record | {"seconds": round(self._since - started, 3)}, checkpoint, model)

    def finish(self) -> None:
        super().finish()
        self.write_report()

    def write_report(self) -> Path:
        from fedthorn.reporting.report import write_report

        return write_report(self.folder.path, verify_checkpoints=False)


def metric_fields(train: Metrics, evaluate: Metrics, server: Metrics) -> Record:
    """An app's metrics as they are, and as our usual figures where their names say so."""
    given = {"train_metrics": train, "evaluate_metrics": evaluate, "server_metrics": server}
    fields = {key: plain_metrics(metrics) for key, metrics in given.items() if metrics is not None}
    figures: Record = dict.fromkeys(("accuracy", "attack_success", "class_recall", "recalls"))
    for source in ("evaluate_metrics", "server_metrics"):  # the server's own word counts most
        for name, value in fields.get(source, {}).items():
            key = "accuracy" if _ACCURACY.fullmatch(name) else name.replace("-", "_")
            if key in figures and (key == "recalls") == isinstance(value, list):
                shares = value if isinstance(value, list) else [value]
                if all(share is not None and 0 <= share <= 1 for share in shares):
                    figures[key] = value
    return figures | fields


def plain_metrics(metrics: Mapping[str, Any]) -> Record:
    """The numbers and lists of numbers. JSON has null in place of NaN and infinity."""

    def number(value: Any) -> float | None:
        if isinstance(value, Integral):
            return int(value)
        return float(value) if isinstance(value, Real) and math.isfinite(value) else None

    return {
        str(name): list(map(number, value)) if isinstance(value, list) else number(value)
        for name, value in metrics.items()
        if isinstance(value, Real | list)
    }


def _check_resumable(folder: RunFolder, settings: Mapping[str, str], resume: bool) -> None:
    summary, elsewhere = folder.summary(), "Choose another folder for out."
    if not resume:
        raise InputError(
            f"{folder.path} already holds a run. Pass resume=True to continue it, or another out."
        )
    if not summary.get("own_app"):
        raise InputError(f"`fedthorn run` made the run in {folder.path}. {elsewhere}")
    if not summary.get("resumable", True):
        raise InputError(
            f"The run in {folder.path} cannot be resumed: its strategy was inside another, whose "
            f"state is not stored. {elsewhere}"
        )
    before = folder.settings()
    for key in settings.keys() | before.keys():
        if before.get(key) != settings.get(key):
            raise InputError(
                f"The run in {folder.path} has {key}={printable(before.get(key))}, so it cannot "
                f"continue with {key}={settings.get(key)}. {elsewhere}"
            )
    folder.last_checkpoint()
