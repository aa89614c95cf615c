"""An audit as audit.json holds it, from which its page is made."""

from collections.abc import Sequence
from typing import Any

from fedthorn.detectors.audit.auditing import WHOLE, Audit, Finding
from fedthorn.detectors.audit.case import Case
from fedthorn.detectors.audit.doubts import Doubt, close_call, doubts
from fedthorn.detectors.audit.space import Space
from fedthorn.strategies.core.verdicts import client_order

SHOWN_EXAMPLES = 4
# From so many times the threshold, a finding is called very likely.
FAR_PAST = 1.5


def verdict_record(audit: Audit, known: Sequence[Doubt] = ()) -> dict[str, Any]:
    left, tried = doubts(audit, known)
    return {
        "verdict": "backdoor" if audit.findings else "inconclusive" if left else "nothing-found",
        "doubts": [doubt._asdict() for doubt in left],
        "trials": tried and tried._asdict(),
    }


def search_record(audit: Audit) -> dict[str, Any]:
    case, space, pairs = audit.search.case, audit.search.space, audit.search.pairs
    names, close = case.choices.names, close_call(audit)
    suspects = [] if case.suspects is None else list(case.suspects)
    return {
        "noun": case.choices.noun,
        "findings": [_finding(finding, case, space) for finding in audit.findings],
        "blamed": sorted(audit.blamed, key=client_order),
        "thresholds": space.thresholds._asdict(),
        "searched": {
            "triggers": space.describe_search(case),
            "targets" if pairs and pairs[0][0] is None else "pairs": len(pairs),
            "examples": len(case.inputs),
            "classes_without_examples": [
                name for number, name in enumerate(names) if number not in case.sources
            ],
            "strongest": round(max((one.strength for one in audit.suspicions), default=0), 2),
            "close": close
            and {"target": names[close.candidate.pair[1]], "trigger": dict(close.candidate.show())},
        },
        "leads": [
            {**space.show(suspect), "answer": names[answer]}
            for suspect, answer in zip(suspects, case.suspect_answers, strict=True)
        ],
    }


def _finding(finding: Finding, case: Case, space: Space) -> dict[str, Any]:
    suspicion, source, names = finding.suspicion, finding.source, case.choices.names
    candidate, target = finding.candidate, finding.candidate.pair[1]
    rows, stamped = candidate.test_set(case)
    before = case.chosen(case.clean_odds[rows])[:, source]
    fooled = case.chosen(case.odds(case.model, stamped))[:, target] & before
    shown = fooled.nonzero()[: SHOWN_EXAMPLES * (candidate.kind != WHOLE), 0].tolist()
    trusted = case.chosen(case.trusted_odds(stamped))[:, target].float().mean()
    history = suspicion.history and round(suspicion.history, 2)
    return {
        "source": names[source],
        "target": names[target],
        "success": finding.success[source],
        "success_without_trigger": finding.without_trigger[source],
        "success_on_trusted_model": float(trusted),
        "tested_on": len(rows),
        "from_suspects_alone": candidate.kind == WHOLE,
        "source_number": source,
        "target_number": target,
        "success_by_class": {names[label]: share for label, share in finding.success.items()},
        "confidence": "very likely" if suspicion.strength >= FAR_PAST else "likely",
        "standing": {
            "history": history,
            "forgetting": round(suspicion.forgetting, 2),
            "lead": round(suspicion.lead, 2),
        },
        "shared_by_suspects": suspicion.shared >= 1,
        "clients": [
            {"client": share.client, "lesson": share.alignment, "since": share.since}
            for share in finding.shares
        ],
        "trigger": dict(candidate.show()),
        "examples": [
            {
                "answer": names[source],
                "clean": dict(space.show(case.inputs[rows[at]])),
                "triggered": dict(space.show(stamped[at])),
            }
            for at in shown
        ],
    }
