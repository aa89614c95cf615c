"""The commands' arguments and exit statuses. A command imports the rest only when it runs."""

import atexit
import gc
import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

import fedthorn
from fedthorn.cli import deploy, detector, model
from fedthorn.cli.arguments import Out, Settings
from fedthorn.errors import InputError, RunError
from fedthorn.launch import environment

app = typer.Typer(
    help=fedthorn.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(detector.app, name="detector")
app.add_typer(deploy.app, name="deploy")

Audit = Annotated[
    bool | None,
    typer.Option(
        "--audit/--no-audit",
        help="Audit the final model. Default: only in a deployment.",
        show_default=False,
    ),
]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedthorn {fedthorn.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    settings: Settings = None,
    out: Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    or_start: Annotated[
        bool, typer.Option("--resume-or-start", help="As --resume, but start if there is no run.")
    ] = False,
    superlink: Annotated[
        str | None, typer.Option(metavar="NAME", help="Train on deployed sites. See `deploy`.")
    ] = None,
    audit: Audit = None,
) -> None:
    """Train one federation, simulated or on deployed sites.

    Example: fedthorn run attack=cba 'defense=feddlad(pardon=3)'
    """
    from fedthorn.cli.run import print_result, train_one

    resume |= or_start
    folder = train_one(settings or [], out, superlink, resume=resume, or_start=or_start)
    print_result(folder, audit=audit)


@app.command()
def compare(
    settings: Settings = None,
    out: Out = None,
    with_audit: Annotated[
        bool, typer.Option("--audit", help="Audit the run in which the attack did best.")
    ] = False,
) -> None:
    """Run every combination of values, and compare the results.

    Finished runs in --out are kept. Example: fedthorn compare attack=cba defense=median,feddlad
    """
    from fedthorn.cli.compare import compare_all

    compare_all(settings or [], out, with_audit=with_audit)


@app.command()
def gauntlet(settings: Settings = None, out: Out = None) -> None:
    """Find a defense's worst case over a fixed or random suite.

    The fixed suite has attacks, and honest federations of unlike sites. With draws=N, so many
    cases are drawn at random, and seed chooses which.

    Finished runs in --out are kept. Example: fedthorn gauntlet defense=thorn,median
    """
    from fedthorn.cli.compare import run_gauntlet

    run_gauntlet(settings or [], out)


app.command()(model.predict)
app.command()(model.export)
app.command()(model.second_opinion)
app.command()(model.audit)
app.command()(model.repair)


@app.command()
def rollback(
    run: model.Run,
    without: Annotated[
        list[str], typer.Option(metavar="CLIENT[,CLIENT]", help="Names as in rounds.jsonl.")
    ],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)
    ] = None,
    to: Annotated[
        int | None, typer.Option(metavar="ROUND", help="Default: before their first update.")
    ] = None,
    out: Out = None,
    superlink: Annotated[
        str | None, typer.Option(metavar="NAME", help="For a deployed run. See `deploy`.")
    ] = None,
    audit: Audit = None,
) -> None:
    """Train a copy of a run again without some clients.

    It goes back to before their influence, and trains on from there.

    Example: fedthorn rollback runs/first --without 3,7 --out second
    """
    from fedthorn.cli.run import print_result, roll_back

    print_result(roll_back(run, without, to, settings or [], out, superlink), audit=audit)


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Rebuild a folder's report.html from its records.

    DIR holds a run, a comparison, a gauntlet or an audit.
    """
    from fedthorn.reporting.report import write_report

    typer.echo(f"Report: {write_report(folder)}")


@app.command("list")
def list_choices() -> None:
    """Show every dataset, model, attack, defense and option."""
    from fedthorn.cli.listing import print_choices

    print_choices()


def _set_up_process() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, signal.default_int_handler)
    # Looking for garbage among torch's objects takes a second, as it is imported and at the exit.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Triton, which torch may load, would report its uncollected objects as leaks, in 26 lines."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    from fedthorn.cli.terminal import text_only

    environment.keep_local()
    with text_only():
        try:
            environment.check_platform()
            _set_up_process()
            app()
        except (InputError, RunError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)
        except Exception:
            traceback.print_exc()
            sys.exit(1)
