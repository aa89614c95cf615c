"""Writing report.html, one file that needs no network."""

import logging
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedthorn.errors import InputError
from fedthorn.reporting.audit_page import AUDIT, audit_page
from fedthorn.reporting.comparison import INDEX, Comparison
from fedthorn.reporting.comparison_page import comparison_page
from fedthorn.reporting.comparison_tables import write_tables
from fedthorn.reporting.gauntlet import GAUNTLET, Gauntlet
from fedthorn.reporting.gauntlet_page import gauntlet_page, write_results
from fedthorn.reporting.ranking import Ranking
from fedthorn.reporting.run_page import run_page
from fedthorn.runs.files import write_text
from fedthorn.runs.folder import REPORT, SUMMARY, RunFolder

_TEMPLATES = Environment(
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
        comparison = Comparison.load(folder)
        comparison.write_results()
        for run in comparison.runs:
            if run.summary["status"] == "damaged":
                log.warning("%s", run.summary["error"])
            elif run.folder.holds_run:
                write_report(run.folder.path, verify_checkpoints=verify_checkpoints)
        if (folder / GAUNTLET).is_file():
            gauntlet = Gauntlet.of(comparison)
            write_results(gauntlet, folder)
            page = _TEMPLATES.get_template("gauntlet.html.md").render(gauntlet_page(gauntlet))
        else:
            ranking = Ranking.of(comparison)
            write_tables(comparison, ranking)
            content = comparison_page(comparison, ranking)
            page = _TEMPLATES.get_template("comparison.html.md").render(content)
    elif (one := RunFolder(folder)).holds_run:
        damage = [] if one.is_training else one.damage(checkpoints=verify_checkpoints)
        try:
            content = run_page(one, damage)
        except (KeyError, TypeError) as error:
            raise InputError(f"The records in {folder} are damaged: {error!r}.") from error
        for found in damage:
            log.warning("%s The report's figures do not depend on it.", found)
        page = _TEMPLATES.get_template("run.html.md").render(content)
    elif (folder / AUDIT).is_file():
        content = audit_page(folder)
        page = _TEMPLATES.get_template("audit.html.md").render(content, page=content)
    else:
        raise InputError(
            f"{folder} holds neither a run nor a comparison: {SUMMARY} or {INDEX} is missing."
        )
    write_text(folder / REPORT, page)
    return (folder / REPORT).resolve()
