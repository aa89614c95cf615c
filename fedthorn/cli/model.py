"""The commands that use a run's model: predict, export, second-opinion, audit and repair."""

import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedthorn.cli.arguments import Out
from fedthorn.errors import InputError, printable, unknown
from fedthorn.runs.files import check_fillable, filling, replacing

if TYPE_CHECKING:
    from fedthorn.inference.saved_model import SavedModel

Run = Annotated[Path, typer.Argument(metavar="RUN", show_default=False)]
OwnModel = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FACTORY", help="Your own code, if it built the run's model."),
]
PluginDir = Annotated[Path, typer.Option(metavar="DIR", help="Where that module lies.")]
Unchecked = Annotated[
    bool, typer.Option("--unchecked", help="The model's own answers, with no second opinion.")
]
Thresholds = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[CLASS=]P", help="Flag the rare class, or the one named, from this probability on."
    ),
]
_READING = ("device", "encoding", "text-column", "label-column")
_AUDIT_KEYS = ("reference", "suspect", "suspect-column", "suspect-encoding", *_READING)
Given = Annotated[
    list[str] | None, typer.Argument(metavar="[reference=PATH] [suspect=PATH]", show_default=False)
]


def predict(
    run: Run,
    inputs: Annotated[Path, typer.Argument(metavar="INPUT", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Gets a row for each input.")],
    columns: Annotated[
        list[str] | None,
        typer.Argument(metavar="[text-column=NAME] [encoding=NAME]", show_default=False),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace --out if it exists.")] = False,
    unchecked: Unchecked = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each class.")
    ] = False,
    threshold: Thresholds = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "auto",
    model: OwnModel = None,
    plugin_dir: PluginDir = Path(),
) -> None:
    """Use a run's model on new inputs.

    It labels a table, texts or images, or answers prompts.

    Example: fedthorn predict runs/first new.csv --out labels.csv
    """
    saved = open_model(run).with_columns(columns or [])
    if not inputs.exists():
        raise InputError(f"The input {inputs.absolute()} does not exist.")
    if out.exists() and (not out.is_file() or out.samefile(inputs)):
        raise InputError(f"--out must name a new file, which {out} is not.")
    if out.exists() and out.stat().st_size and not force:
        raise InputError(f"{out} exists. Choose another --out, or add --force to replace it.")
    with replacing(out) as scratch:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            scratch.touch()
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
        from fedthorn.inference.outputs import unchecked_line, write_predictions

        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: typer.echo(f"Warning: {text}", err=True)
            count, overruled = write_predictions(
                saved,
                inputs,
                scratch,
                probabilities=probabilities,
                model=model,
                plugin_dir=plugin_dir,
                device=device,
                unchecked=unchecked,
                threshold=_thresholds(threshold),
            )
        if not count:
            raise InputError(f"{inputs} holds no inputs.")
    typer.echo(f"Wrote {count:,} row(s) to {out}")
    if why_not := unchecked_line(saved, asked=unchecked):
        typer.echo(why_not, err=True)
    else:
        from fedthorn.runs.opinions import SECOND_OPINION

        expected = saved.folder.summary()[SECOND_OPINION]["expected_overruled"]
        typer.echo(
            f"The second opinion overruled {overruled:,} of them ({overruled / count:.1%}), where "
            f"about {expected:.1%} is expected."
        )
        if overruled and not columns:
            command = shlex.join(["fedthorn", "audit", str(run), f"suspect={inputs}"])
            typer.echo(f"To look for a backdoor's trigger in those: {printable(command, 1000)}")


def export(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    unchecked: Unchecked = False,
    threshold: Thresholds = None,
    model: OwnModel = None,
    plugin_dir: PluginDir = Path(),
) -> None:
    """Write a run's model for use without fedthorn.

    The result is a Hugging Face folder or a PyTorch program.

    Example: fedthorn export runs/first --out my-model
    """
    saved = open_model(run)
    from fedthorn.runs.copies import is_private

    with filling(out, private=not unchecked and is_private(saved.folder.summary())) as scratch:
        from fedthorn.inference.outputs import write_export

        withheld, cautions = write_export(
            saved, scratch, model, plugin_dir, unchecked=unchecked, threshold=_thresholds(threshold)
        )
    for caution in cautions:
        typer.echo(caution, err=True)
    if withheld:
        typer.echo(
            "Warning: An earlier release stored values that may be people's in the column(s) "
            f"{printable(', '.join(withheld), 600)}. The export withholds them, and answers rows "
            "that hold one as it would a new value. The run's own files still hold them. Train "
            "again for a model without this doubt.",
            err=True,
        )
    typer.echo(f"Exported to {out}. Its README.md shows how to load it.")


def second_opinion(
    run: Run,
    settings: Annotated[
        list[str], typer.Argument(metavar="reference=PATH [held-out=PATH]", show_default=False)
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    model: OwnModel = None,
    plugin_dir: PluginDir = Path(),
) -> None:
    """Make a private copy of a run, checked against your data.

    held-out= names examples that the model never trained on, which usually tighten the check.

    Example: fedthorn second-opinion runs/first reference=ours.csv --out runs/ours
    """
    given = _read(settings, ("reference", "held-out", "second-opinion", "model", *_READING), out)
    if "reference" not in given:
        raise InputError("Give your own clean, labelled examples as reference=PATH.")
    saved = open_model(run)
    from fedthorn.cli.terminal import say
    from fedthorn.reporting.second_opinion import opinion_lines
    from fedthorn.runs.folder import REPORT, RunFolder
    from fedthorn.workflows.own_opinion import check_own_copy

    check_own_copy(saved, given, out, model, plugin_dir)
    lines = opinion_lines(RunFolder(out).summary())
    if "held-out" not in given:
        lines.append("To measure the cost, add held-out=PATH: examples that the model never saw.")
    say(*lines, f"Report: {(out / REPORT).resolve()}")


def open_model(run: Path) -> "SavedModel":
    from fedthorn.inference.saved_model import SavedModel

    saved = SavedModel.open(run)
    if (summary := saved.folder.summary())["status"] != "completed":
        note = f"The run has not completed. This is its model after round {summary['rounds']}."
        typer.echo(note, err=True)
    return saved


def audit(
    run: Run,
    settings: Given = None,
    out: Out = None,
    model: OwnModel = None,
    plugin_dir: PluginDir = Path(),
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 3 unless the verdict is nothing-found.")
    ] = False,
) -> None:
    """Look for a backdoor in a run, and name who taught it.

    reference= gives clean examples in place of the run's own, and suspect= suspicious inputs.
    Of more than eight, it takes some that the second opinion overrules.

    Example: fedthorn audit runs/first --out audit
    """
    given = _read(settings or [], _AUDIT_KEYS, out)
    saved = None if _is_from_an_app(run) else open_model(run)
    from fedthorn.cli.audit_results import Request, print_audit

    verdict = print_audit(Request(run, saved, given, model, plugin_dir), out, settings or [])
    if strict and verdict != "nothing-found":
        raise typer.Exit(3)


def repair(
    run: Run,
    settings: Given = None,
    out: Out = None,
    model: OwnModel = None,
    plugin_dir: PluginDir = Path(),
    force: Annotated[
        bool, typer.Option("--force", help="Change the model even if no backdoor is found.")
    ] = False,
    max_recall_loss: Annotated[
        float, typer.Option(min=0, max=1, help="The share of its recall that a class may lose.")
    ] = 0.15,
) -> None:
    """Remove a backdoor from a copy of a run, and tell the cost.

    A site can give its own data as reference=. Example: fedthorn repair runs/first --out repaired
    """
    given = _read(settings or [], _AUDIT_KEYS, out)
    saved = None if _is_from_an_app(run) else open_model(run)
    from fedthorn.cli.audit_results import Request, print_repair

    request = Request(run, saved, given, model, plugin_dir)
    print_repair(request, out, force, max_recall_loss)


def _read(arguments: Sequence[str], keys: Sequence[str], out: Path | None) -> dict[str, str]:
    """Refuse what can be refused before torch is imported."""
    from fedthorn.config.settings import read_arguments

    if stray := [argument for argument in arguments if "=" not in argument]:
        raise InputError(f"Write reference={printable(stray[0])} to give it as clean examples.")
    given = read_arguments(arguments)[1]
    if others := sorted(given.keys() - {*keys}):
        raise unknown("key", others[0], keys)
    if out:
        check_fillable(out)
    return given


def _thresholds(options: list[str] | None) -> float | dict[str, float] | None:
    named = {}
    for name, _, value in (option.rpartition("=") for option in options or ()):
        try:
            named[name] = float(value)
        except ValueError:
            raise InputError(
                f"A threshold is a probability above 0, such as 0.2, not {printable(value)}."
            ) from None
    if len(named) < len(options or ()) or ("" in named and len(named) > 1):
        raise InputError("Give one threshold, or one for each of several classes, as CLASS=0.2.")
    return named.get("", named or None)


def _is_from_an_app(run: Path) -> bool:
    from fedthorn.runs.folder import RunFolder

    return RunFolder(run).holds_run and bool(RunFolder(run).summary().get("own_app"))
