"""Showing runs while they train: a bar on a terminal, plain lines in a log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedthorn.cli.terminal import console, say
from fedthorn.errors import printable
from fedthorn.launch.watching import Watch
from fedthorn.runs.figures import FIGURE_NAMES, headline, shown
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.formats import Record
from fedthorn.workflows.training import Runs


def _figures(summary: Record) -> str:
    keys = (headline(summary), "mae", "attack_success")
    found = {key: summary[key] for key in keys if key and summary.get(key) is not None}
    return ", ".join(
        f"{FIGURE_NAMES[key]} {shown(key, value) if key == 'mae' else f'{value:.3f}'}"
        for key, value in found.items()
    )


class _Terminal:
    say = staticmethod(say)

    @contextmanager
    def progress(self, runs: Runs, waiting: Sequence[RunFolder]) -> Iterator[Watch]:
        done = {folder: folder.summary()["rounds"] for folder in waiting}
        totals = {folder: runs[folder][1].rounds for folder in waiting}

        progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
            refresh_per_second=4,
            speed_estimate_period=3600,
        )
        overall = progress.add_task(
            "All runs",
            total=sum(totals.values()),
            completed=sum(done.values()),
            figures="",
            visible=len(waiting) > 1,
        )
        current = progress.add_task("Starting", total=None, figures="")
        begun: set[RunFolder] = set()

        def watch(folder: RunFolder) -> None:
            summary, label, total = folder.summary(), runs[folder][0], totals[folder]
            if (rounds := summary["rounds"]) != done[folder]:
                if folder not in begun:
                    begun.add(folder)
                    progress.reset(
                        current, total=total, completed=rounds, description=label[:40] or "Round"
                    )
                progress.update(current, completed=rounds, figures=_figures(summary))
                if len(runs) == 1 and not console.is_terminal:
                    console.print(f"Round {rounds}/{total}  {_figures(summary)}")
            ended = summary["status"] != "interrupted"
            done[folder] = total if ended else rounds
            progress.update(overall, completed=sum(done.values()))
            if ended and len(runs) > 1:
                result = (
                    f"failed: {printable(summary['error'], 1000)}"
                    if "error" in summary
                    else _figures(summary)
                )
                console.print(f"[{waiting.index(folder) + 1}/{len(waiting)}] {label}: {result}")

        with progress:
            yield watch


display = _Terminal()
