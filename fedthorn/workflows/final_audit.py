"""The audit with which a run ends."""

from contextlib import suppress

from fedthorn.detectors.audit.space import Track
from fedthorn.errors import InputError, cause
from fedthorn.inference.saved_model import SavedModel
from fedthorn.reporting.report import write_report
from fedthorn.runs.audits import read_audit
from fedthorn.runs.files import exclusively
from fedthorn.runs.folder import UNAUDITED, RunFolder
from fedthorn.runs.formats import Record
from fedthorn.workflows.audit import audit_run
from fedthorn.workflows.audit_case import Request


def audit_finished_run(folder: RunFolder, track: Track) -> Record | None:
    """None if that fails. The run then stays completed, and its summary says why."""
    with exclusively(folder.path):
        audit, summary = _earlier_audit(folder), folder.summary()
        summary.pop(UNAUDITED, None)
        try:
            request = Request(folder.path, SavedModel.open(folder.path), {})
            audit = audit or audit_run(request.open(), None, track)
        except Exception as error:
            summary[UNAUDITED] = str(error) if isinstance(error, InputError) else cause(error)
        if summary != folder.summary():
            folder.write_summary(summary, summary["status"])
            write_report(folder.path, verify_checkpoints=False)
    return audit


def _earlier_audit(folder: RunFolder) -> Record | None:
    """One of the same weights, which may have had better examples. The run may have moved since."""
    with suppress(InputError):
        audit = read_audit(folder.private)
        if audit["run"]["model"] == folder.model_checksums():
            now = {"folder": str(folder.path), "superlink": folder.summary().get("superlink")}
            return audit | {"run": audit["run"] | now}
    return None
