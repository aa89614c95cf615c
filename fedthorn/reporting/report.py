"""Writing report.html, one file that needs no network."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context

from fedthorn.errors import InputError
from fedthorn.reporting.audit_page import audit_page
from fedthorn.reporting.comparison import INDEX, Comparison
from fedthorn.reporting.comparison_page import comparison_page
from fedthorn.reporting.comparison_tables import write_tables
from fedthorn.reporting.gauntlet import GAUNTLET, Gauntlet
from fedthorn.reporting.gauntlet_page import gauntlet_page, write_results
from fedthorn.reporting.ranking import Ranking
from fedthorn.reporting.run_facts import RunFacts
from fedthorn.reporting.run_page import run_page
from fedthorn.runs.audits import handed_on, read_audit
from fedthorn.runs.files import PRIVATE, write_text
from fedthorn.runs.folder import AUDIT, REPORT, SUMMARY, RunFolder
from fedthorn.runs.formats import DamagedError
from fedthorn.runs.local_paths import LocalPaths


@pass_context
def _without_paths(context: Context, value: object) -> object:
    paths = context.get("local_paths")
    return paths.hidden_in(value) if paths and type(value) is str else value


_TEMPLATES = Environment(
    finalize=_without_paths,
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)

log = logging.getLogger("flwr")


def write_report(folder: Path, *, verify_checkpoints: bool = True) -> Path:
    """For a comparison, also write its tables and each run's own report.

    Damage that leaves the figures sound is named in the page and in the log. Other damage raises.
    """
    if (folder / INDEX).is_file():
        page = _comparison(Comparison.load(folder), verify_checkpoints)
    elif RunFolder(folder).holds_run:
        page = _run(RunFolder(folder), verify_checkpoints)
    elif (folder / AUDIT).is_file():
        page = _audit(folder)
    else:
        raise InputError(
            f"{folder} holds neither a run nor a comparison: {SUMMARY} or {INDEX} is missing."
        )
    write_text(folder / REPORT, page)
    return (folder / REPORT).resolve()


def _comparison(comparison: Comparison, verify_checkpoints: bool) -> str:
    comparison.write_results()
    for run in comparison.runs:
        if run.summary["status"] == "damaged":
            log.warning("%s", run.summary["error"])
        elif run.folder.holds_run:
            write_report(run.folder.path, verify_checkpoints=verify_checkpoints)
    if (comparison.path / GAUNTLET).is_file():
        gauntlet = Gauntlet.of(comparison)
        write_results(gauntlet, comparison.path)
        return _render("gauntlet", gauntlet_page(gauntlet), comparison.paths)
    ranking = Ranking.of(comparison)
    write_tables(comparison, ranking)
    return _render("comparison", comparison_page(comparison, ranking), comparison.paths)


def _run(run: RunFolder, verify_checkpoints: bool) -> str:
    damage = [] if run.is_training else run.damage(checkpoints=verify_checkpoints)
    try:
        facts = RunFacts.of(run, damage)
        content = run_page(facts)
    except (KeyError, TypeError) as error:
        raise InputError(f"The records in {run.path} are damaged: {error!r}.") from error
    for found in damage:
        log.warning("%s The report's figures do not depend on it.", found)
    with suppress(DamagedError):
        if samples := run.samples(private=True):
            whole = content | {"samples": samples, "has_private_samples": False}
            write_text(run.private / REPORT, _render("run", whole), private=True)
    return _render("run", content, facts.paths)


def _audit(folder: Path) -> str:
    with suppress(InputError):  # private/ may be closed to this user, or left out of a copy
        whole = audit_page(read_audit(folder / PRIVATE))
        page = _render("audit", whole | {"page": whole})
        write_text(folder / PRIVATE / REPORT, page, private=True)
    content = audit_page(handed_on(read_audit(folder)))
    return _render("audit", content | {"page": content})


def _render(kind: str, content: Mapping[str, Any], paths: LocalPaths | None = None) -> str:
    """Stored errors and notes may name the `paths` anywhere."""
    return _TEMPLATES.get_template(f"{kind}.html.md").render(content, local_paths=paths)
