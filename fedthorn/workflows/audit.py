"""Auditing a run, and writing what was found."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torch import nn

from fedthorn.detectors.audit.auditing import audit
from fedthorn.detectors.audit.doubts import Doubt
from fedthorn.detectors.audit.input_kinds import Decode
from fedthorn.detectors.audit.record import search_record, verdict_record
from fedthorn.detectors.audit.space import Track, untracked
from fedthorn.errors import InputError
from fedthorn.reporting.report import write_report
from fedthorn.runs.audits import handed_on, read_audit, write_audit
from fedthorn.runs.files import filling
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.formats import DamagedError, Record
from fedthorn.runs.local_paths import has_own_data
from fedthorn.runs.opinions import has_trusted_reference
from fedthorn.workflows.audit_case import AuditedRun, from_app


def audit_run(
    audited: AuditedRun, out: Path | None, track: Track = untracked, arguments: Sequence[str] = ()
) -> Record:
    """The run keeps the record too, for its report and its model card.

    A repair needs the command's `arguments`, to find the same trigger.
    """
    if out:
        with filling(out) as scratch:
            record = audit_run(audited, None, track, arguments)
            write_audit(record, scratch)
            write_report(scratch)
        return record
    (folder, case, space), past = audited, audited.history()
    run = _facts(folder, arguments)
    run["history"] = past and {"clients": len(past.clients), "first_round": past.spans[0].first}
    with case.running():
        found = audit(case, space, past, track)
        record = verdict_record(found, list(_doubts(folder, run))) | search_record(found)
    record["run"] = run
    with suppress(OSError, InputError):  # the run may be someone else's, or read-only
        if not _says_worse(folder, record):
            write_audit(record, folder.path)
            write_report(folder.path, verify_checkpoints=False)
    return record


def _facts(folder: RunFolder, arguments: Sequence[str]) -> Record:
    summary, settings = folder.summary(), folder.settings()
    is_given = any(word.lower().startswith("reference") for word in arguments)
    is_given |= str(settings.get("reference")).startswith("/")
    is_vouched = is_given or summary.get("own_app") or has_trusted_reference(summary, settings)
    return {
        "folder": str(folder.path.resolve() if folder.path.name in ("", "..") else folder.path),
        "rounds": summary["rounds"],
        "model": folder.model_checksums(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "init": settings.get("init", ""),
        "arguments": list(arguments),
        "own_data": is_given or has_own_data(settings),
        "unvouched": not is_vouched,
        "superlink": summary.get("superlink"),
        **{key: summary.get(key, False) for key in ("deployed", "own_app")},
    }


def _doubts(folder: RunFolder, run: Record) -> Iterator[Doubt]:
    if run["init"]:
        yield Doubt(
            "init",
            "The run began from another model, and a backdoor that was there already would be "
            "missed. Audit that model's run too.",
        )
    partition = str(folder.settings().get("partition", ""))
    if run["unvouched"] and partition.startswith(("column", "folder")):
        yield Doubt(
            "unvouched",
            "Its examples came from all the sites, so an attacker's rows may be among them, and "
            "would make a trigger look real. Give checked examples as reference=PATH.",
        )


def _says_worse(folder: RunFolder, record: Record) -> bool:
    """Whether the run holds a finding about the same weights, which no later audit may undo."""
    with suppress(DamagedError):
        held = read_audit(folder.path)
        is_same = held["run"]["model"] == record["run"]["model"]
        return bool(is_same and held["findings"] and not record["findings"])
    return False


def audit_model(
    run: str | os.PathLike[str],
    model: nn.Module,
    inputs: Any,
    labels: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    decode: Decode | None = None,
    suspects: Any = None,
) -> Record:
    """Audit the run of your own Flower app, and return what audit.json holds.

    Args:
        run: The folder that the strategy was given as `out`.
        model: A torch module of the federation's architecture. It is left as it is.
        inputs: A few hundred clean examples, as the module takes them: images, rows of numbers,
            token ids, or a mapping with `input_ids` and `attention_mask`.
        labels: Each example's class number.
        out: A new folder for audit.json and report.html. Only its private/ shows examples.
        classes: The classes' names.
        decode: Turns a list of token ids into text, as a tokenizer's `decode` does.
        suspects: A batch of up to eight suspicious inputs, in the form of `inputs`.

    Example:
        >>> import torch
        >>> from sklearn.datasets import load_iris
        >>> inputs, labels = load_iris(return_X_y=True)
        >>> model = torch.nn.Linear(4, 3)  # as in the app that wrote runs/iris
        >>> fedthorn.audit_model("runs/iris", model, np.float32(inputs), labels)["verdict"]
        'inconclusive'
    """
    folder = RunFolder(Path(run).expanduser())
    audited = from_app(folder, model, inputs, labels, classes, decode, suspects)
    return handed_on(audit_run(audited, None if out is None else Path(out).expanduser()))
