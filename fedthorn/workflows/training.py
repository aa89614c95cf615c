"""Training runs to their end: one by itself, or all the runs of a plan."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fedthorn.config.schema import Config
from fedthorn.errors import InputError, printable
from fedthorn.launch.fingerprints import fingerprints
from fedthorn.launch.plan import Plan
from fedthorn.launch.preflight import preflight
from fedthorn.launch.resolve import resolve
from fedthorn.launch.unused_keys import check_keys_used
from fedthorn.launch.watching import Runner, Watch
from fedthorn.reporting.comparison import check_usable, stored_runs, write_index
from fedthorn.reporting.report import write_report
from fedthorn.runs import resuming
from fedthorn.runs.files import exclusively
from fedthorn.runs.folder import RunFolder, fresh_path, open_log
from fedthorn.runs.resuming import read_given, resumed_settings
from fedthorn.server_app.engines.local.engine import Engine
from fedthorn.workflows.simulation import simulator

if TYPE_CHECKING:
    from fedthorn.deploy.submit import SuperLink

# Each run's folder, with its label and its config.
Runs = Mapping[RunFolder, tuple[str, Config]]


class Display(Protocol):
    """Where a workflow tells its user what it is doing."""

    def say(self, *lines: str) -> None: ...

    def progress(self, runs: Runs, waiting: Sequence[RunFolder]) -> AbstractContextManager[Watch]:
        """Gives a function to call whenever one of the `waiting` runs has moved on."""


def find_superlink(name: str | None) -> "SuperLink | None":
    if not name:
        return None
    from fedthorn.deploy.submit import SuperLink  # a simulation need not wait for this

    return SuperLink.named(name)


def train_one(
    arguments: Sequence[str],
    out: Path | None,
    superlink: str | None,
    display: Display,
    *,
    resume: bool,
    or_start: bool = False,
) -> RunFolder:
    """Train a run and write its report. With `or_start`, a folder with no run gets a new one."""
    from_file, typed = read_given(arguments)
    settings = from_file | typed
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    if resume and out and (RunFolder(out).holds_run or not or_start):
        settings = resumed_settings(RunFolder(out), settings)
    if link := find_superlink(superlink):
        settings = {"clients": link.site_count()} | settings
    config = resolve(settings)
    if not (out and RunFolder(out).holds_run):
        check_keys_used([config])
    check_folder = partial(
        resuming.check_usable,
        config=config,
        resume=resume,
        deployed=bool(link),
        content=fingerprints(config),
    )
    if out:
        check_folder(RunFolder(out))
    with ExitStack() as stack:
        runner, trial = Engine(link.run) if link else stack.enter_context(simulator([config]))
        preflight(config, deployed=bool(link), trial=trial)
        folder = RunFolder(out or fresh_path("run"))
        stack.enter_context(exclusively(folder.path))
        check_folder(folder)
        who = "sites" if superlink else "clients"
        who += f", attack {config.attack}" * (config.attack != "none" and not superlink)
        display.say(
            f"{config.defense} on {config.dataset}, {config.clients} {who}. "
            f"Writing to {folder.path}"
        )
        again = f"--out {folder.path} --resume" + (f" --superlink {superlink}" if superlink else "")
        advice = f"Continue with: fedthorn run {again}"
        train({folder: ("", config)}, folder.path, runner, display, advice)
        if superlink:  # for the commands that an audit or the report suggests
            summary = folder.summary()
            folder.write_summary(summary | {"superlink": superlink}, summary["status"])
        write_report(folder.path)
    return folder


def train_plan(plan: Plan, out: Path | None, label: str, display: Display) -> Path:
    """Check every run, and only then start the first."""
    if not (out and stored_runs(out)):
        check_keys_used([run.config for run in plan.runs])
    if out:
        check_usable(out)
        for run in plan.runs:
            resuming.check_usable(
                RunFolder(out / run.name), run.config, resume=True, content=run.content
            )
    waiting = [r for r in plan.runs if not (out and RunFolder(out / r.name).is_complete(r.config))]
    with simulator([run.config for run in waiting]) as (runner, trial):
        for run in waiting:
            preflight(run.config, trial=trial)
        out = out or fresh_path(label)
        with exclusively(out):
            display.say(f"{len(plan.runs)} run(s). Writing to {out}")
            if stale := sum(bool(run.supersedes) for run in waiting):
                display.say(
                    f"The data, model, plugins or detector of {stale} stored run(s) have changed "
                    "since. Those runs are made again, and their old folders are left out."
                )
            configs = {run.name: run.config for run in plan.runs}
            write_index(out, plan.keys, configs, {run.name: run.content for run in plan.runs})
            runs = {RunFolder(out / r.name): (printable(r.label), r.config) for r in plan.runs}
            train(runs, out, runner, display, f"Continue with the same command and --out {out}")
    return out


def train(runs: Runs, out: Path, runner: Runner, display: Display, how_to_resume: str) -> None:
    """Finished runs are left alone."""
    log = open_log(out)
    waiting = [folder for folder, (_, config) in runs.items() if not folder.is_complete(config)]
    if len(waiting) < len(runs):
        display.say(f"Keeping {len(runs) - len(waiting)} finished run(s) of {len(runs)}.")
    try:
        for folder in waiting:
            folder.begin(runs[folder][1], fingerprints(runs[folder][1]))
        with display.progress(runs, waiting) as watch:
            runner(waiting, log, watch)
    except KeyboardInterrupt:
        display.say(f"Interrupted. {how_to_resume}")
        raise
