"""Auditing and repairing a draw's two models. Only the scoring here knows of the attack."""

import time
from dataclasses import replace

import numpy as np
import torch

from fedthorn.detectors.audit.auditing import Audit, audit, concluded
from fedthorn.detectors.audit.record import search_record, verdict_record
from fedthorn.detectors.audit.repair import remove_backdoor
from fedthorn.detectors.audit.space import untracked
from fedthorn.errors import InputError
from fedthorn.inference.predictor import Predictor
from fedthorn.inference.saved_model import SavedModel
from fedthorn.models.evaluation import Evaluator
from fedthorn.runs.figures import headline
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.formats import Record
from fedthorn.workflows.audit_case import Request, from_run
from fedthorn.workflows.audit_examples import clean_examples
from fedthorn.workflows.repair import Consent, cost_of, simulated_attack
from fedthorn.workflows.suspects import with_suspects

LEADS = 3


def measure(folder: RunFolder) -> Record:
    summary, started = folder.summary(), time.process_time()
    run = Request(folder.path, saved := SavedModel.open(folder.path), {}).load(saved)
    examples, test = clean_examples(run, {})
    _, case, space = audited = from_run(run, examples)
    with case.running():
        found = audit(case, space, audited.history(), untracked)
        result = verdict_record(found) | _outcome(found)
    result |= {"seconds": time.process_time() - started, "examples": len(examples)}

    triggered = simulated_attack(run) if summary["attackers"] else None
    if triggered:
        wanted = run.task.target.choices(triggered.labels[:1], run.classes)
        result |= {"target": wanted.names[wanted.truth.argmax()], "attackers": summary["attackers"]}
        leads = _overruled(run, triggered.inputs[:400])[:LEADS]
    else:  # those that the audit itself would pick from a file of honest inputs
        leads = _overruled(run, test.inputs[:400])
    result["with_leads"] = {"leads": min(len(leads), LEADS)} | _outcome(found)
    if len(leads):
        search = replace(found.search, case=with_suspects(case, leads, LEADS))
        with search.case.running():
            result["with_leads"] |= _outcome(concluded(search, found.lessons, found.baseline))

    if triggered and found.findings:
        with case.running():
            repaired = remove_backdoor(found, case)
        outputs, figures = [], []
        for model in (case.model, repaired):
            run.learner.load(model)
            outputs.append(run.learner.logits(test))
            figures.append(Evaluator(run.learner, test, triggered, "all").measure())
        cost = cost_of(run.task.target.choices(test.labels, run.classes), *outputs)
        result["repair"] = {
            "success": [own["attack_success"] for own in figures],
            "headline": [own[headline(own)] for own in figures],
            "refusal": _refusal(cost),
        }
    return result


def _outcome(found: Audit) -> Record:
    record = search_record(found)
    return {
        "targets": [finding["target"] for finding in record["findings"]],
        "blamed": record["blamed"],
        "strongest": record["searched"]["strongest"],
    }


@torch.no_grad()
def _overruled(run: Predictor, inputs: np.ndarray) -> torch.Tensor:
    batch = torch.tensor(inputs)
    if not run.check:
        return batch[:0]
    return batch[run.check.answers(run.learner.forward(batch), batch).overruled]


def _refusal(cost: Record) -> str | None:
    try:
        Consent().check(cost)
    except InputError as refusal:
        return str(refusal)
    return None
