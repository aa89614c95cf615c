"""Writing report.html, one file that needs no network."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedthorn.errors import InputError
from fedthorn.reporting.comparison import INDEX, Comparison
from fedthorn.reporting.comparison_page import comparison_page
from fedthorn.reporting.run_page import run_page
from fedthorn.runs.files import write_text
from fedthorn.runs.folder import RunFolder

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(folder: Path) -> Path:
    """For a comparison, also write results.csv and each run's own report."""
    if (folder / INDEX).is_file():
        comparison = Comparison.load(folder)
        comparison.write_results()
        for run in comparison.runs:
            if run.folder.holds_run:
                write_report(run.folder.path)
        page = _TEMPLATES.get_template("comparison.html.md").render(comparison_page(comparison))
    elif RunFolder(folder).holds_run:
        try:
            content = run_page(RunFolder(folder))
        except (KeyError, TypeError) as error:
            raise InputError(f"The records in {folder} are damaged: {error!r}.") from error
        page = _TEMPLATES.get_template("run.html.md").render(content)
    else:
        raise InputError(f"{folder} holds neither a run (summary.json) nor a comparison ({INDEX}).")
    write_text(folder / "report.html", page)
    return (folder / "report.html").resolve()
