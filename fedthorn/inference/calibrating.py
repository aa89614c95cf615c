"""Giving a finished run its second opinion: fitting, calibrating and measuring it."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.data.examples import Examples, Rows
from fedthorn.data.targets.target import Scored as ScoredTarget
from fedthorn.data.targets.target import Target
from fedthorn.detectors.second_opinion.folds import Scores
from fedthorn.detectors.second_opinion.rule import Rule
from fedthorn.detectors.second_opinion.rules import rule_for
from fedthorn.detectors.second_opinion.slack import Scored
from fedthorn.errors import InputError, cause
from fedthorn.inference.second_opinion import Check
from fedthorn.models.encoder import Encoder
from fedthorn.models.learner import Learner
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.formats import Record
from fedthorn.runs.opinions import SECOND_OPINION, UNCHECKED, without_opinion
from fedthorn.tasks.reference_examples import TrustedExamples as TrustedExamples
from fedthorn.tasks.trusted_models import UNCHECKABLE, fitted

log = logging.getLogger("flwr")

# As a multiple of the median group of related rows.
_LARGEST_GROUP = 10
_ON_TEST_SET = (
    *("accuracy", "attack_success", "best_attack_success", "overruled"),
    *("balanced_accuracy", "recalls"),
)


class UncheckableError(InputError):
    """Nothing went wrong, but there is nothing to check, or too little to check it with."""


def add_second_opinion(
    folder: RunFolder,
    config: Config,
    learner: Learner,
    given: TrustedExamples | None,
    *,
    test: Examples | None = None,
    probe: Examples | None = None,
    private: bool = False,
    encoder: Encoder | None = None,
) -> Record:
    """Store it in the folder, whose final weights the `learner` holds. Gives the summary's entry.

    Args:
        config: It names the public model, from which an encoder is built unless one is given.
        probe: Triggered inputs, labelled with the backdoor's target.
        private: Whether the examples are a site's own, so that only its owner may read the file.
    """
    started, summary = time.perf_counter(), folder.summary()
    given, cost = _usable(learner, given), float(config.second_opinion)
    examples = given.examples
    logits = learner.logits(examples)
    model = fitted(config, given, logits.shape[1], learner.device, encoder)

    def scored(data: Examples | None) -> Scored | None:
        return Scored(data.labels, learner.logits(data), model.scores(data)) if data else None

    rule, main = model.trusted.rule, learner.target.headline
    held_out = scored(given.held_out)
    found = rule.calibrate(model.trial, logits, cost, unseen=given.unseen, held_out=held_out)
    names = summary.get("classes") or list(map(str, range(logits.shape[1])))
    entry: Record = dict.fromkeys((*_ON_TEST_SET, main, f"trusted_test_{main}", f"worst_{main}"))
    entry |= _figures(rule, found.slack, learner.target, tested := scored(test), scored(probe))
    if tested and learner.target.rare():
        checked = rule.measurable(rule.checked(tested.model, tested.trusted, found.slack))
        entry["thresholds"] = learner.target.threshold_tables(lambda: checked, tested.labels, names)
    if private:
        own = held_out or Scored(examples.labels, logits, model.trial.out_of_fold)
        entry[f"unchecked_{main}"] = _measured(learner.target, own.model, own)[main]
    entry |= {
        "exposure": _shown(learner.target, found.exposure) if given.is_trusted else None,
        "examples": len(examples),
        "trusted": given.is_trusted,
        "open_classes": [names[label] for label in found.open_classes],
        "kind": model.trusted.features.kind,
        "cost_allowed": cost,
        "cost": found.cost,
        "cost_at_most": found.cost_at_most,
        "expected_overruled": found.expected_overruled,
        f"trusted_{main}": found.trusted_accuracy,
        "membership_auc": found.membership_auc,
        "private": private,
        "id": Check(model.trusted, found).store(folder, learner, private=private),
        "seconds": round(time.perf_counter() - started, 3),
    }
    folder.write_summary(without_opinion(summary) | {SECOND_OPINION: entry}, summary["status"])
    return entry


def attempt(add: Callable[[], Record]) -> Record:
    """What the summary gains by `add_second_opinion`. No failure here may cost a trained model."""
    try:
        return {SECOND_OPINION: add()}
    except UncheckableError as why:
        return {UNCHECKED: {"reason": str(why), "failed": False}}
    except Exception as error:
        why_not = str(error) if isinstance(error, InputError) else cause(error)
        log.warning("fedthorn: the second opinion failed, so answers are unchecked. %s", why_not)
        return {UNCHECKED: {"reason": f"The second opinion failed. {why_not}", "failed": True}}


def _usable(learner: Learner, given: TrustedExamples | None) -> TrustedExamples:
    if not (rule := rule_for(learner.target)):
        raise UncheckableError(UNCHECKABLE)
    if given is None:
        raise UncheckableError("The server holds no labelled examples. reference= gives it some.")
    labels = given.examples.labels
    groups = np.arange(len(labels)) if given.groups is None else given.groups
    if not rule.is_enough(labels, groups):
        raise UncheckableError(
            f"A second opinion needs {rule.needs}, not counting related rows. The "
            f"{len(labels):,} reference examples have fewer."
        )
    rows = _thinned(groups)
    unseen = np.broadcast_to(given.unseen, len(labels))[rows]
    return replace(given, examples=given.examples.take(rows), groups=groups[rows], unseen=unseen)


def _thinned(groups: Rows) -> Rows:
    """The rows to keep. One huge group would pass for many examples, and hide the check's cost."""
    order = groups.argsort(kind="stable")
    place = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    usual = np.median(np.unique(groups, return_counts=True)[1])
    return np.sort(order[place < _LARGEST_GROUP * usual])


def _figures(
    rule: Rule, slack: Scores, target: Target[Any], test: Scored | None, probe: Scored | None
) -> Record:
    def checked(outputs: NDArray[Any], rows: Scored) -> NDArray[Any]:
        return rule.measurable(rule.checked(outputs, rows.trusted, slack))

    def success(outputs: NDArray[Any], rows: Scored) -> float:
        given = map(torch.tensor, (checked(outputs, rows), rows.labels))
        return float(cast(ScoredTarget, target).reached(*given).double().mean())

    figures, main = dict[str, Any](), target.headline
    if test:
        answers = rule.checked(test.model, test.trusted, slack)
        measured = _measured(target, rule.measurable(answers), test)
        figures |= {key: measured[key] for key in measured if key in (*_ON_TEST_SET, *rule.figures)}
        figures["overruled"] = float(answers.overruled.double().mean())
        figures[f"trusted_test_{main}"] = _measured(target, test.trusted, test).get(main)
        worst = checked(rule.worst(test, slack), test)
        figures[f"worst_{main}"] = _measured(target, worst, test).get(main)
    if probe:
        figures["attack_success"] = success(probe.model, probe)
        figures["best_attack_success"] = success(rule.insisting(probe), probe)
    return figures


def _measured(target: Target[Any], outputs: NDArray[Any], rows: Scored) -> Record:
    return target.metrics(lambda: outputs, rows.labels, "all")


def _shown(target: Target[Any], exposure: Scores) -> list[list[float | None]]:
    """A distance is given in the user's units, and a share stays as it is."""
    table, zero = torch.tensor(exposure), torch.zeros(exposure.shape)
    rows = (target.in_units(table) - target.in_units(zero)).tolist()
    return [[None if np.isnan(v) else float(f"{v:.4g}") for v in row] for row in rows]
