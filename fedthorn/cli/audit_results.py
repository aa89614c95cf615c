"""What `fedthorn audit`, `fedthorn repair` and `fedthorn compare --audit` print."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.progress import track as with_bar

from fedthorn.cli.terminal import console, say
from fedthorn.errors import InputError
from fedthorn.inference.saved_model import SavedModel
from fedthorn.reporting.audit_page import audit_sentences, repair_sentences
from fedthorn.reporting.comparison import Comparison
from fedthorn.runs.folder import REPORT, UNAUDITED, RunFolder, fresh_path
from fedthorn.workflows.audit import audit_run
from fedthorn.workflows.audit_case import Request as Request
from fedthorn.workflows.final_audit import audit_finished_run
from fedthorn.workflows.repair import Consent, repair_run


def print_audit(request: Request, out: Path | None, arguments: Sequence[str]) -> str:
    """Gives the verdict."""
    audited, out, model = request.open(), out or fresh_path("audit"), request.model
    code = ["--model", model, "--plugin-dir", str(request.plugin_dir)] if model else []
    record = audit_run(audited, out, track, [*arguments, *code])
    say(*audit_sentences(record), f"Report: {(out / REPORT).resolve()}")
    return str(record["verdict"])


def print_final_audit(folder: RunFolder) -> None:
    say("The model is saved. Auditing it now.")
    audit, summary, path = audit_finished_run(folder, track), folder.summary(), str(folder.path)
    if audit:
        say(*audit_sentences(audit))
    else:
        again = shlex.join(["fedthorn", "audit", path, "reference=PATH"])
        say(f"The model is not audited. {summary[UNAUDITED]}", f"To audit it: {again}")
    if (link := summary.get("superlink")) and not (audit and audit["blamed"]):
        words = ["fedthorn", "rollback", path, "--without", "SITE", "--superlink", link]
        command = shlex.join([*words, "--out", f"{path}-rolled-back"])
        say(f"To train again without a site that you distrust: {command}")


def print_repair(request: Request, out: Path | None, force: bool, max_recall_loss: float) -> None:
    cost, out = repair_run(request, out, Consent(force, max_recall_loss), track)
    say(*repair_sentences(cost), f"Report: {(out / REPORT).resolve()}")


def audit_worst(comparison: Comparison) -> str | None:
    """The true figures choose the run. The audit itself sees none of them."""
    if not (completed := [run for run in comparison.runs if run.completed]):
        return None
    worst = max(completed, key=lambda run: run.summary["attack_success"] or 0)
    path = worst.folder.path
    try:
        audit = audit_run(Request(path, SavedModel.open(path), {}).open(), None, track)
    except InputError as error:
        return f"There is no audit. {error}"
    return f"Audit of the run with {worst.config.defense}: {audit_sentences(audit)[0]}"


def track(items: Iterable[Any], step: str, total: int) -> Iterator[Any]:
    """A bar on a terminal, and a line for each step in a log."""
    if not console.is_terminal:
        console.print(f"{step}...")
    hidden = not console.is_terminal
    yield from with_bar(items, step, total, console=console, transient=True, disable=hidden)
