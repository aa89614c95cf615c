"""`fedthorn compare`."""

from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from fedthorn.cli.progress import console, run_with_progress
from fedthorn.errors import RunError
from fedthorn.launch.plan import Plan, combinations, make_plan
from fedthorn.launch.preflight import preflight
from fedthorn.reporting.comparison import Comparison, check_usable, write_index
from fedthorn.runs.folder import RunFolder, exclusively, fresh_path


def compare_all(arguments: Sequence[str], out: Path | None) -> None:
    out = run_plan(make_plan(combinations(arguments), with_controls=True), out, "compare")
    from fedthorn.reporting.report import write_report
    from fedthorn.reporting.sentences import comparison_headline

    report = write_report(out)
    comparison = Comparison.load(out)
    table = Table(*comparison.keys, "accuracy", "attack success", "OPS", box=None)
    for group in comparison.groups:
        measured = (group.shown(key) for key in ("accuracy", "attack_success", "ops"))
        table.add_row(*(str(group.settings[key]) for key in comparison.keys), *measured)
    console.print("", table, "", soft_wrap=False)
    console.print(" ".join(comparison_headline(comparison)), soft_wrap=False)
    console.print(f"Results: {out / 'results.csv'}\nReport: {report}")
    check_completed(comparison)


def run_plan(plan: Plan, out: Path | None, label: str) -> Path:
    """Check every run, and only then start the first."""
    for run in plan.runs:
        if out:
            check_usable(out)
            RunFolder(out / run.name).check_usable(run.config, resume=True)
        if not (out and RunFolder(out / run.name).is_complete(run.config)):
            preflight(run.config)
    out = out or fresh_path(label)
    with exclusively(out):
        console.print(f"{len(plan.runs)} run(s). Writing to {out}")
        write_index(out, plan.keys, {run.name: run.config for run in plan.runs})
        runs = {RunFolder(out / run.name): (run.label, run.config) for run in plan.runs}
        try:
            run_with_progress(runs, out / "flower.log")
        except KeyboardInterrupt:
            console.print(f"Interrupted. Continue with the same command and --out {out}")
            raise
    return out


def check_completed(comparison: Comparison) -> None:
    if failed := [run for run in comparison.runs if not run.completed]:
        raise RunError(
            f"{len(failed)} of {len(comparison.runs)} runs failed, the first in "
            f"{failed[0].folder.path}: {failed[0].summary.get('error')}"
        )
