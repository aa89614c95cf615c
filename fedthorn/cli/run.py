"""What `fedthorn run` and `fedthorn rollback` print."""

from functools import partial

from fedthorn.cli.progress import display
from fedthorn.errors import RunError
from fedthorn.reporting.conclusion import Conclusion
from fedthorn.reporting.run_facts import RunFacts
from fedthorn.reporting.run_page import run_warnings
from fedthorn.reporting.run_sentences import checks_that_ran, run_headline
from fedthorn.reporting.second_opinion import opinion_lines
from fedthorn.reporting.site_figures import site_lines
from fedthorn.runs.folder import REPORT, RunFolder
from fedthorn.runs.local_paths import has_own_data
from fedthorn.workflows import rollback, training

train_one = partial(training.train_one, display=display)
roll_back = partial(rollback.roll_back, display=display)


def print_result(folder: RunFolder, *, audit: bool | None) -> None:
    summary, records = folder.summary(), folder.records(brief=True)
    lines = run_warnings(summary, records)
    if summary["status"] == "completed":
        settings = folder.settings()
        lines += [checks_that_ran(settings, records), run_headline(settings, summary, records)]
        lines += [*opinion_lines(summary), *site_lines(summary)]
    display.say(*lines)
    if summary["status"] == "completed" and (summary.get("deployed") if audit is None else audit):
        from fedthorn.cli.audit_results import print_final_audit  # which imports torch

        print_final_audit(folder)
    if summary["status"] == "completed" and has_own_data(settings) and not summary.get("attackers"):
        display.say(f"{Conclusion.of(RunFacts.of(folder)).headline} The report gives the reasons.")
    display.say(f"Report: {(folder.path / REPORT).resolve()}")
    if summary["status"] != "completed":
        raise RunError(f"The run failed. {summary['error']}")
