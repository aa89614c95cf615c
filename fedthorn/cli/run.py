"""`fedthorn run`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedthorn.config.settings import read_arguments, read_toml
from fedthorn.errors import InputError, RunError
from fedthorn.launch.preflight import preflight
from fedthorn.launch.resolve import resolve
from fedthorn.launch.simulation import simulate
from fedthorn.launch.watching import Runner
from fedthorn.runs.folder import RunFolder, exclusively, fresh_path


def run_one(
    arguments: Sequence[str], out: Path | None, superlink: str | None, *, resume: bool
) -> None:
    from_file, typed = read_arguments(arguments)
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    if resume and out and RunFolder(out).holds_run:
        from_file = read_toml(RunFolder(out).config_file) | from_file
    elif resume and not arguments:
        raise InputError(f"{out} holds no run to resume.")
    settings = from_file | typed
    runner: Runner = simulate
    if superlink:
        from fedthorn.deploy.submit import SuperLink

        link = SuperLink.named(superlink)
        settings, runner = {"clients": link.site_count()} | settings, link.run
    config = resolve(settings)
    if out:
        RunFolder(out).check_usable(config, resume=resume, deployed=bool(superlink))
    preflight(config, deployed=bool(superlink))

    from fedthorn.cli.progress import console, run_with_progress
    from fedthorn.reporting.report import write_report
    from fedthorn.reporting.sentences import run_headline

    folder = RunFolder(out or fresh_path("run"))
    with exclusively(folder.path):
        folder.check_usable(config, resume=resume, deployed=bool(superlink))
        who = (
            f"{config.clients} sites"
            if superlink
            else f"{config.clients} clients, attack {config.attack}"
        )
        console.print(f"{config.defense} on {config.dataset}, {who}. Writing to {folder.path}")
        try:
            run_with_progress({folder: ("", config)}, folder.log_file, runner)
        except KeyboardInterrupt:
            again = f"--out {folder.path} --resume" + (
                f" --superlink {superlink}" if superlink else ""
            )
            console.print(f"Interrupted. Continue with: fedthorn run {again}")
            raise
        report = write_report(folder.path)

    summary, records = folder.summary(), folder.records()
    if skipped := summary.get("skipped_clients"):
        console.print(f"{len(skipped)} client(s) held no training examples and were skipped.")
    for note, rounds in Counter(note for record in records for note in record["notes"]).items():
        console.print(f"In {rounds} round(s): {note}")
    if summary["status"] == "completed":
        console.print(run_headline(config, summary, records))
    console.print(f"Report: {report}")
    if summary["status"] != "completed":
        raise RunError(f"The run failed. {summary['error']}")
