"""The files that `fedthorn predict` and `fedthorn export` write."""

import csv
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedthorn.errors import InputError, escaped, printable
from fedthorn.inference.predictor import Predictor, Threshold
from fedthorn.inference.saved_model import SavedModel
from fedthorn.inference.withholding import without_people
from fedthorn.models.devices import choose_device
from fedthorn.reporting.model_card import model_card
from fedthorn.reporting.run_facts import RunFacts
from fedthorn.runs.formats import file_checksum
from fedthorn.runs.opinions import why_unchecked
from fedthorn.runs.spreadsheet import cell
from fedthorn.tasks.programs import Checker, UntraceableError
from fedthorn.tasks.text.pretrained import repository

_CHECKED = (
    "A second opinion checks the answers of `predict.py`, which are those of `fedthorn predict`. "
    "Its `predict_columns` says which were `overruled`, as `python predict.py INPUT --overruled` "
    "does. About {:.1%} is expected, and far more means an attack or other data."
)
_PROGRAM = (
    "`model.pt2` is checked too: a class that is not allowed scores minus infinity "
    "(only lower than the answer, where a class is rare), and a "
    "number or a label's score stays within what is allowed. "
    "`answers.pt2` gives those scores, and whether each answer was overruled."
)
_PLAIN_FOLDER = (
    "A Hugging Face folder cannot carry the second opinion, so transformers alone gives unchecked "
    "answers. Use the export's predict.py for checked ones."
)
_THRESHOLD = (
    "This export answers by a threshold that was chosen for it. Apart from any table of "
    "thresholds, the figures on this card are those of the default answers."
)
_PRIVATE = (
    "This export is private: its second opinion was fitted on a site's own examples, and can "
    "reveal them. To hand the model on, export the original run."
)


class Exported(NamedTuple):
    """`withheld` are the columns whose values may be people's. Its README has the `cautions`."""

    withheld: Sequence[str]
    cautions: Sequence[str]


def write_export(
    saved: SavedModel,
    folder: Path,
    model: str | None = None,
    plugin_dir: Path = Path(),
    *,
    unchecked: bool = False,
    threshold: Threshold = None,
) -> Exported:
    """The model in a form that needs no fedthorn, and its model card as README.md."""
    saved, withheld = without_people(saved)
    run = Predictor(saved, model, plugin_dir, "cpu", unchecked, threshold)
    saver, example = run.task.saver, run.task.model.trial_inputs(saved.shape)
    export = partial(saver.export, run.learner, example, saved.classes, folder)
    check, why_not = run.check, unchecked_line(saved, asked=unchecked)
    try:
        if check:
            export(Checker(check.trusted, check.slack))
    except UntraceableError as error:
        check, why_not = None, f"The answers are unchecked: it cannot carry the check. {error}"
    try:
        if not check:
            export(None)
    except UntraceableError as error:
        raise InputError(
            f"{error} Load the run's model.safetensors into your own module instead."
        ) from error
    facts, notes, cautions = RunFacts.of(saved.folder), [], [why_not] if why_not else []
    if check:
        opinion, is_program = facts.opinion, (folder / "model.pt2").exists()
        notes = [_CHECKED.format(opinion["expected_overruled"]), *[_PROGRAM] * is_program]
        cautions = [_PLAIN_FOLDER] * (not is_program) + [_PRIVATE] * opinion["private"]
    elif facts.opinion:
        facts = facts.unchecked("This export was made without the run's second opinion.")
    weights = sorted(path for path in folder.iterdir() if path.suffix in (".pt2", ".safetensors"))
    card = model_card(
        facts,
        usage=saver.usage,
        notes=notes,
        cautions=cautions + [_THRESHOLD] * (threshold is not None),
        files={path.name: file_checksum(path) for path in weights},
        base_model=repository(facts.settings["model"]),
    )
    (folder / "README.md").write_text(card, "utf-8")
    return Exported(withheld, cautions)


def unchecked_line(saved: SavedModel, *, asked: bool) -> str | None:
    if why := why_unchecked(saved.folder.summary()):
        return f"The answers are unchecked. {printable(why.reason, 600)}"
    return "The answers are unchecked, as --unchecked asks." if asked else None


def write_predictions(
    saved: SavedModel, inputs: Path, path: Path, *, probabilities: bool, **building: Any
) -> tuple[int, int]:
    """A CSV file with a row for each input. Returns how many there are, and were overruled."""
    predictor = Predictor(saved, **building)
    choose_device(predictor.task.config.device)  # so that a GPU rounds as it did in the run
    count = overruled = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for columns in predictor.stream(
            inputs, encoding=saved.config.encoding, probabilities=probabilities
        ):
            if not count:
                writer.writerow(map(_cell, columns))
            rows = list(zip(*map(_cells, columns, columns.values()), strict=True))
            writer.writerows(rows)
            count += len(rows)
            overruled += sum(mark is True for mark in columns.get("overruled", ()))
    return count, overruled


def _cells(name: str, column: list[Any]) -> Iterable[object]:
    if isinstance(column[0], bool):
        return map(("false", "true").__getitem__, column)
    if isinstance(column[0], float):
        return map(("{:.10g}" if name == "value" else "{:.6g}").format, column)
    return map({value: _cell(value) for value in set(column)}.get, column)  # labels repeat


def _cell(value: object) -> object:
    return cell(escaped(str(value)))
