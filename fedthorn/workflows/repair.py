"""Repairing a run's model, measuring the cost, and storing it as one more round of a copy."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedthorn.attacks.attack import MEMORY
from fedthorn.attacks.scenarios import probe_of
from fedthorn.data.examples import Examples
from fedthorn.data.targets.choices import Choices
from fedthorn.detectors.audit.auditing import audit
from fedthorn.detectors.audit.case import Case
from fedthorn.detectors.audit.record import search_record
from fedthorn.detectors.audit.repair import remove_backdoor
from fedthorn.detectors.audit.space import Track, untracked
from fedthorn.errors import InputError, printable
from fedthorn.inference.calibrating import UncheckableError, add_second_opinion, attempt
from fedthorn.inference.predictor import Predictor
from fedthorn.inference.second_opinion import load_check
from fedthorn.models.evaluation import Evaluator
from fedthorn.models.reference import Reference
from fedthorn.reporting.report import write_report
from fedthorn.runs.allowed import code_in
from fedthorn.runs.checkpoints import Checkpoint
from fedthorn.runs.copies import copied_run
from fedthorn.runs.figures import headline
from fedthorn.runs.folder import RunFolder, fresh_path
from fedthorn.runs.formats import Record
from fedthorn.runs.opinions import SECOND_OPINION, has_trusted_reference
from fedthorn.runs.writer import RunWriter
from fedthorn.strategies.arguments import check_arguments
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.verdicts import RoundReport
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.reference_examples import TrustedExamples
from fedthorn.workflows.audit_case import AuditedRun, Request, from_app, from_run
from fedthorn.workflows.audit_examples import (
    Related,
    allowed_config,
    clean_examples,
    server_data,
    split,
)

# Without a test set, one example in so many is kept back to measure the cost on.
MEASURING = 4


@dataclass(frozen=True)
class Consent:
    """
    Attributes:
        force: Whether to change a model in which no backdoor was found.
        max_recall_loss: The share of its recall that a class may lose.
    """

    force: bool = False
    max_recall_loss: float = 0.15

    def __post_init__(self) -> None:
        check_arguments(force=self.force, max_recall_loss=self.max_recall_loss)

    def check(self, repair: Record) -> None:
        for row in repair["classes"]:
            before, after = row["recall"]
            if before - after > self.max_recall_loss * before + 1e-9:
                raise InputError(
                    f"The repair is refused: the recall of {repair['noun']} "
                    f"{printable(row['class'])} would "
                    f"fall from {before:.1%} to {after:.1%} on {row['examples']:,} examples, by "
                    f"more than {self.max_recall_loss:.0%} of it. Give more clean examples, roll "
                    "back, or accept more with --max-recall-loss (in Python, max_recall_loss=)."
                )


def repair_run(
    request: Request, out: Path | None, consent: Consent, track: Track
) -> tuple[Record, Path]:
    """The cost, measured on the run's test set if it is here, and the repaired run's folder."""
    if not request.saved:
        return _repair_app(request.open(), out := out or fresh_path("repair"), consent, track), out
    run = request.load(request.saved)
    examples, test = clean_examples(run, request.given)
    own = test
    if test is None and os.access(run.saved.folder.private, os.X_OK):
        with suppress(InputError):
            own = test = data.test if (data := server_data(run)) else None
    audited, learner = from_run(run, examples, request.given), run.learner
    taught = audited.case
    if not test:
        test, examples = split(run, examples, len(examples) // MEASURING)
        taught = from_run(run, examples).case
    triggered = simulated_attack(run) if own else None
    evaluator = Evaluator(learner, test, triggered, run.saved.config.source_class)

    def measure(model: Model) -> tuple[NDArray[Any], Record]:
        learner.load(model)
        return learner.logits(test), evaluator.measure()

    def check_again(new: RunFolder) -> None:
        if run.saved.config.second_opinion != "off" or SECOND_OPINION in run.saved.folder.summary():
            is_given = "reference" in request.given
            told = attempt(lambda: _second_opinion(new, run, examples, evaluator, is_given))
            new.write_summary(new.summary() | told, "completed")

    out = out or fresh_path("repair")
    choices = run.task.target.choices(test.labels, run.classes)
    return _repair(audited, taught, choices, measure, out, consent, track, check_again), out


def _second_opinion(
    new: RunFolder, run: Predictor, examples: Examples, evaluator: Evaluator, is_given: bool
) -> Record:
    """For the repaired model. It learned its own answers to the examples, but not their labels."""
    old, config = run.saved.folder, allowed_config(run, run.saved.config)
    before = old.summary().get(SECOND_OPINION, {})
    if before.get("private") and not is_given:
        raise InputError("It rested on a site's own examples. Run `fedthorn second-opinion` again.")
    if not (is_given or config.reference):
        raise UncheckableError("The run has no reference examples. reference= gives it some.")
    check = load_check(run.saved, run.task)
    given = TrustedExamples(
        examples,
        is_trusted=is_given or has_trusted_reference(old.summary(), old.settings()),
        groups=examples.group if isinstance(examples, Related) else None,
        unseen=not is_given and before.get("cost") is not None,
    )
    cost = before.get("cost_allowed", config.second_opinion)
    return add_second_opinion(
        new,
        config.model_copy(update={"second_opinion": cost}),
        run.learner,
        given,
        test=evaluator.test,
        probe=evaluator.probe,
        private=before.get("private", False),
        encoder=check.encoder if check else None,
    )


def _repair_app(audited: AuditedRun, out: Path, consent: Consent, track: Track) -> Record:
    case, probe = audited.case, audited.case.probe
    labels = np.asarray(probe.labels)
    is_test = labels.argsort(stable=True).argsort() % MEASURING == 0

    def part(rows: NDArray[np.bool_]) -> tuple[Reference, Choices]:
        inputs = {name: tensor[np.flatnonzero(rows)] for name, tensor in probe.inputs.items()}
        choices = Choices.of_classes(labels[rows], case.choices.names)
        return Reference(probe.learner, inputs, labels[rows]), choices

    (test, wanted), (rest, choices) = part(is_test), part(~is_test)
    taught = replace(case, probe=rest, choices=choices)

    def measure(model: Model) -> tuple[NDArray[Any], Record]:
        return test.logits(model)[test.order.argsort()], {}

    return _repair(audited, taught, wanted, measure, out, consent, track)


def repair_model(
    run: str | os.PathLike[str],
    model: nn.Module,
    inputs: Any,
    labels: Any,
    *,
    out: str | os.PathLike[str],
    classes: Sequence[str] | None = None,
    suspects: Any = None,
    force: bool = Consent.force,
    max_recall_loss: float = Consent.max_recall_loss,
) -> Record:
    """Remove a backdoor from the model of your own Flower app's run.

    Args:
        run, model, inputs, labels, classes, suspects: As for `audit_model`. It finds what that
            does. A quarter of the examples are kept from the unlearning, to measure its cost.
        out: A new folder for the repaired run.
        force: Change the model even if no backdoor is found.
        max_recall_loss: Raise InputError if a class would lose more than this share of its recall.

    Returns:
        The field `repair` of the new run's summary, which holds the cost for each class.

    Example:
        >>> import torch
        >>> from sklearn.datasets import load_iris
        >>> inputs, labels = load_iris(return_X_y=True)
        >>> given = torch.nn.Linear(4, 3), np.float32(inputs), labels
        >>> fedthorn.repair_model("runs/iris", *given, out="runs/repaired")["changed"]
        False
    """
    consent, folder = Consent(force, max_recall_loss), RunFolder(Path(run).expanduser())
    audited = from_app(folder, model, inputs, labels, classes, None, suspects)
    return _repair_app(audited, Path(out).expanduser(), consent, untracked)


def _repair(
    audited: AuditedRun,
    taught: Case,
    test: Choices,
    measure: Callable[[Model], tuple[NDArray[Any], Record]],
    out: Path,
    consent: Consent,
    track: Track,
    check_again: Callable[[RunFolder], None] = lambda _: None,
) -> Record:
    """It searches as an audit does, and unlearns on `taught`, whose examples lack the `test`."""
    started, (folder, case, space) = time.perf_counter(), audited
    with copied_run(folder, out) as new:
        with case.running():
            found = audit(case, space, audited.history(), track)
            before = search_record(found)
        changed = bool(found.findings) or consent.force
        with taught.running():
            model = remove_backdoor(found, taught) if changed else case.model
        with case.running():
            after = [finding.candidate.success(case, model) for finding in found.findings]
        (old_logits, old), (logits, figures) = measure(case.model), measure(model)
        triggers = [
            {key: finding[key] for key in ("source", "target", "trigger", "success")}
            | {"after": now}
            for finding, now in zip(before["findings"], after, strict=True)
        ]
        repair: Record = cost_of(test, old_logits, logits) | {
            "headline": (key := headline(old)) and {key: [old[key], figures[key]]},
            "changed": changed,
            "round": new.summary()["rounds"] + changed,
            "triggers": triggers,
            "blamed": before["blamed"],
            "classes_without_examples": before["searched"]["classes_without_examples"],
            "attack_success": [old.get("attack_success"), figures.get("attack_success")],
        }
        consent.check(repair)
        if changed:
            report = RoundReport(repair["round"], (), updated=True, protected=True)
            seconds = round(time.perf_counter() - started, 3)
            _append(new, report.to_dict() | figures | {"seconds": seconds}, model, repair)
            check_again(new)
        write_report(new.path)
    return repair


def cost_of(test: Choices, *outputs: NDArray[Any]) -> dict[str, Any]:
    """Each figure as it was before, and after."""
    answers = np.stack([test.scores(torch.tensor(own)).argmax(dim=2).numpy() for own in outputs])
    hits = ((answers[..., None] == np.arange(test.options)) & test.truth).sum(axis=1).reshape(2, -1)
    counts = test.truth.sum(axis=0).ravel()
    rows = [
        {"class": name, "examples": int(count), "recall": (own / count).tolist()}
        for name, count, own in zip(test.names, counts, hits.T, strict=True)
        if count
    ]
    accuracy = (hits.sum(axis=1) / counts.sum()).tolist()
    return {"noun": test.noun, "accuracy": accuracy, "examples": len(test.truth), "classes": rows}


def _append(folder: RunFolder, record: Record, model: Model, repair: Record) -> None:
    """The earlier models go, since they hold the backdoor. The next audit needs the history."""
    state = Checkpoint(0, {})
    with suppress(InputError):  # a copy without private/ has none
        state = folder.last_checkpoint() or state
    folder.checkpoints.remove(folder.checkpoints.rounds())
    settings, whole = folder.settings(), folder.model()
    if "rounds" in settings:
        settings["rounds"] = record["round"]
    folder.restart(settings, folder.records(), folder.summary() | {"repair": repair})
    writer = RunWriter(folder, resuming=False)
    checkpoint = Checkpoint(record["round"], {**state.parts, "model": model}, state.memory)
    writer.add(record, checkpoint, {**whole, **model})
    writer.finish()


def simulated_attack(run: Predictor) -> Examples | None:
    """For the record of a simulation, where the true trigger is known. No repair sees it."""
    config, memory = run.saved.folder.config(), None
    has_plugins = any(key != "model" for key, _ in code_in(config.to_dict()))
    if run.saved.folder.summary().get("deployed") or has_plugins:
        return None  # code that a folder names is not run
    config = allowed_config(run, config)
    with suppress(InputError):
        memory = last.parts.get(MEMORY) if (last := run.saved.folder.last_checkpoint()) else None
    return probe_of(config, prepare(config), memory)
